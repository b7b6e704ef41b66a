"""An adapter for the trainer contract. Fill in each method, then: mlconform run FILE:MyAdapter

It translates the suite's calls, and repairs nothing that the framework lacks. Each capability that
you declare turns on more checks, and the run then names the methods that it needs.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from mlconform.contracts.trainer import Job, Trained, TrainerAdapter


class MyAdapter(TrainerAdapter):
    packages: Sequence[str] = ()  # Your distribution first: its version goes into the report.
    capabilities: Collection[str] = ()  # Such as "checkpoint", "evaluate" and "shuffle".

    def train(self, job: Job, folder: Path) -> Trained:
        # The model is inputs @ kernel + bias, from job.weights, with a sigmoid cross-entropy.
        # Train it on job.train in batches of job.batch_size, with SGD at job.rate, in your loop.
        raise NotImplementedError("Train for job.steps updates, and return a Trained.")
