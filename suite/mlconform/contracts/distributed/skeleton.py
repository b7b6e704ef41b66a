"""An adapter for the distributed contract. Fill in train(), then: mlconform run FILE:MyAdapter

It translates the suite's calls, and repairs nothing that the framework lacks. Each capability that
you declare turns on more checks. Import your framework up here, so that ranks start quickly.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from mlconform.contracts.distributed import DistributedAdapter, Job, Observer, Trained


# For a framework on PyTorch, subclass TorchAdapter from mlconform.contracts.distributed.pytorch.
# That module also has the model, the data and the optimiser.
class MyAdapter(DistributedAdapter):
    packages: Sequence[str] = ()  # Your distribution first: its version goes into the report.
    capabilities: Collection[str] = ("replicated",)  # Its layouts, and such as "checkpoint".

    def train(self, job: Job, folder: Path, observer: Observer) -> Trained:
        # This runs in each rank, with torchrun's environment. Join the others as a script would.
        # Train pytorch.Probe(job, observer) on job.train for job.epochs, in your loop.
        # After each update, call observer.updated(lambda: pytorch.weights(model)).
        raise NotImplementedError("Train the probe, and return pytorch.trained(model).")
