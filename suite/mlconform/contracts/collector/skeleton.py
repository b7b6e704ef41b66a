"""An adapter for the collector contract. Fill in each method, then: mlconform run FILE:MyAdapter

It translates the suite's calls, and repairs nothing that the framework lacks. Each capability that
you declare turns on more checks, and the run then names the methods that it needs.
"""

from collections.abc import Collection, Sequence
from typing import Any

from mlconform.contracts.collector import (
    Collector,
    CollectorAdapter,
    Config,
    Corpus,
    Job,
    Round,
    Trajectory,
)


class MyCollector(Collector):
    def __init__(self, job: Job, corpus: Corpus, config: Config) -> None:
        # An item is the content of corpus.path(name), for each of corpus.names.
        raise NotImplementedError("Start config.workers workers, and wait until they are ready.")

    def collect(self, policy: bytes) -> Any:
        raise NotImplementedError("Run job(item, policy=policy) per item. Return your own result.")

    def read(self, collected: Any) -> Round:
        return Round([self._trajectory(each) for each in collected])

    def _trajectory(self, yours: Any) -> Trajectory:
        raise NotImplementedError("Translate one episode of that result: actions, observations.")

    def close(self) -> None:
        raise NotImplementedError("End the workers in your framework's way.")


class MyAdapter(CollectorAdapter):
    packages: Sequence[str] = ()  # Your distribution first: its version goes into the report.
    capabilities: Collection[str] = ()  # Such as "processes", "deadline" and "stats".

    def open(self, job: Job, corpus: Corpus, config: Config) -> MyCollector:
        return MyCollector(job, corpus, config)
