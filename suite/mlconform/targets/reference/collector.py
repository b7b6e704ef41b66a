"""The reference collector, on local processes."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any

from mlconform.contracts.collector import (
    Best,
    Collector,
    CollectorAdapter,
    Config,
    Corpus,
    Job,
    Monitor,
    Round,
    Stat,
    Table,
    Trajectory,
)
from mlconform_reference import collector as reference


def _run(job: Job, task: reference.Task) -> dict[str, reference.Trajectory]:
    stats = {key: Stat(*stat) for key, stat in (task.stats or {}).items()}
    episodes = job(task.module.bitcode, task.policy, stats=stats, run=reference.run_child)
    return {
        key: reference.Trajectory(each.cost, each.actions, {"observation": each.observations})
        for key, each in episodes.items()
    }


def _sampler(choice: str | tuple[str, ...]) -> reference.Sampler:
    def fixed(
        modules: Sequence[reference.Module], count: int, random: Random
    ) -> list[reference.Module]:
        return [module for module in modules if module.name in choice]

    if isinstance(choice, tuple):
        return fixed
    return reference.WithoutReplacement() if choice == "epoch" else reference.stratified


def _trajectory(example: bytes) -> Trajectory:
    _, steps = reference.parse_example(example)
    actions, observations, rewards = (
        [value for (value,) in steps[name]] for name in ("action", "observation", "reward")
    )
    return Trajectory(actions, observations, rewards)


def _best(table: reference.BestTrajectories) -> Table[Best]:
    return {
        name: {key: Best(each.cost, list(map(int, each.actions))) for key, each in entries.items()}
        for name, entries in table.items()
    }


class Opened(Collector):
    def __init__(
        self,
        job: Job,
        corpus: Corpus,
        config: Config,
        backend: reference.Backend,
        after_close: Callable[[], object] = lambda: None,
    ) -> None:
        self._after_close = after_close
        saved = config.resume_from
        self._collector = reference.Collector(
            reference.Corpus(corpus.folder),
            functools.partial(_run, job),
            round_size=config.round_size,
            backend=backend,
            sampler=_sampler(config.sampler),
            seed=config.seed,
            early_exit=reference.EarlyExit(config.deadline, config.thresholds),
            job_timeout=config.job_timeout,
            decay=config.decay,
            stats=reference.RewardStats.load(saved / "stats.json") if saved else None,
            best=reference.BestTrajectories.load(saved / "best.json") if saved else None,
        )

    def collect(self, policy: bytes) -> reference.Round[Any]:
        return self._collector.collect(policy)

    def read(self, collected: reference.Round[Any]) -> Round:
        figures = collected.monitor
        monitor = Monitor(
            successes=int(figures["default"]["success_modules"]),
            steps=int(figures["default"]["total_trajectory_length"]),
            unsuccessful=int(sum(figures["failures"].values())),
            mean_reward=figures["reward_distribution"].get("mean"),
        )
        failures = list(map(str, collected.failures))
        return Round(list(map(_trajectory, collected.data)), failures, monitor)

    def close(self) -> None:
        self._collector.close()
        self._after_close()

    def stats(self) -> Table[Stat]:
        table = self._collector.stats
        return {name: {key: Stat(*each) for key, each in table[name].items()} for name in table}

    def best(self) -> Table[Best]:
        return _best(self._collector.best)

    def save_best(self, path: Path) -> None:
        self._collector.best.save(path)

    def save_state(self, folder: Path) -> None:
        self._collector.stats.save(folder / "stats.json")
        self.save_best(folder / "best.json")


class ReferenceCollector(CollectorAdapter):
    packages: Sequence[str] = ("mlconform",)
    capabilities = (
        *("best", "cancel", "children", "corpus", "deadline", "epoch", "monitor", "processes"),
        *("quorum", "resume", "sampler", "stats", "timed_quorum", "timeout"),
    )

    def open(self, job: Job, corpus: Corpus, config: Config) -> Collector:
        return Opened(job, corpus, config, reference.LocalBackend(config.workers))

    def load_best(self, paths: Sequence[Path]) -> Table[Best]:
        first, *others = map(reference.BestTrajectories.load, paths)
        for other in others:
            first.merge(other)
        return _best(first)
