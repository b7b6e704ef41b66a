"""Sample and load the next round while this one runs."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from random import Random
from typing import NamedTuple

from mlconform_reference.collector.corpus import Corpus, LoadedModule
from mlconform_reference.collector.errors import CollectorError
from mlconform_reference.collector.sampling import Sampler


class Sampled(NamedTuple):
    name: str
    seed: int
    loaded: LoadedModule | Exception


class Prefetcher:
    def __init__(self, corpus: Corpus, sampler: Sampler, count: int, seed: int | None) -> None:
        self._corpus = corpus
        self._sampler = sampler
        self._count = count
        self._random = Random(seed)
        self._names = {module.name for module in corpus.modules}
        self._next = self._start()

    def take(self, seconds: float) -> list[Sampled]:
        """A sampler's exception is raised in the round that it belongs to."""
        if wait([self._next], min(seconds, threading.TIMEOUT_MAX)).not_done:
            raise CollectorError(
                f"The deadline passed while modules were read from {self._corpus.folder}."
            )
        ready, self._next = self._next, self._start()
        # What could not be read a round ago may be there now.
        return [
            self._load(each.name, each.seed) if isinstance(each.loaded, Exception) else each
            for each in ready.result()
        ]

    def _start(self) -> Future[list[Sampled]]:
        future: Future[list[Sampled]] = Future()

        def fetch() -> None:
            try:
                names = self._sample()
                future.set_result([self._load(n, self._random.getrandbits(32)) for n in names])
            except BaseException as error:
                future.set_exception(error)

        # A daemon, so that a stalled file system cannot keep the program from ending.
        threading.Thread(target=fetch, name="prefetch", daemon=True).start()
        return future

    def _sample(self) -> Sequence[str]:
        sample = self._sampler(self._corpus.modules, self._count, self._random)
        names = [getattr(module, "name", "") for module in sample]
        if not names or len(self._names.intersection(names)) < len(names):
            raise CollectorError(
                "The sampler must return one or more of the modules that it is given, none twice. "
                f"It returned {sample!r:.200}."
            )
        return names

    def _load(self, name: str, seed: int) -> Sampled:
        try:
            return Sampled(name, seed, self._corpus.load(name))
        except Exception as error:
            return Sampled(name, seed, error)
