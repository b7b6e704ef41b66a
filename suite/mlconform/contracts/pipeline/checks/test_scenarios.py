"""Features in combination, over several epochs, with and without a restore."""

import functools

from mlconform.checking import (
    ForAll,
    NotApplicable,
    Raised,
    Scenario,
    Violation,
    case,
    holds,
    requirement,
)
from mlconform.contracts.pipeline.harness.delivered_items import (
    Item,
    assert_fresh,
    assert_groups,
    draws_of,
    groups_of,
)
from mlconform.contracts.pipeline.harness.epoch_judge import EpochJudge
from mlconform.contracts.pipeline.harness.pipelines import Built, Pipelines
from mlconform.contracts.pipeline.harness.restored_runs import (
    Resuming,
    SaveRefused,
    restores_streams,
)
from mlconform.contracts.pipeline.harness.scenario_setups import (
    CONFLICTS,
    Setup,
    all_features,
    single_stages,
)
from mlconform.contracts.pipeline.recipe import Shuffle


def train(pipelines: Pipelines, built: Built, scenario: Scenario) -> list[list[Item]]:
    """One rank's epochs. An exception before the first item is a refusal."""
    one_iterator = pipelines.has("epochs") and "new-iterators" not in scenario
    epochs = 3 if one_iterator or built.recipe.workers == 1 else 2
    per_iterator = epochs if one_iterator else 1
    try:
        iteration = built.iterate(per_iterator)
        first = iteration.read()
    except Raised as error:
        raise NotApplicable(f"It refuses this pipeline. {error}") from None
    if "closed" in scenario or "left-open" in scenario:
        scenario.step(
            f"Read one item, and {'close' if 'closed' in scenario else 'keep'} that iterator."
        )
        if "closed" in scenario:
            iteration.close()
        iteration = built.iterate(per_iterator)
        first = iteration.read()
    scenario.step(f"Read {epochs} epochs, on one iterator{'' if one_iterator else ' each'}.")
    delivered = [iteration.epoch(into=[first]) if first else []]
    return delivered + [
        (iteration if one_iterator else built.iterate()).epoch() for _ in range(epochs - 1)
    ]


def assert_delivers(pipelines: Pipelines, setup: Setup, scenario: Scenario) -> None:
    ranks = []
    for rank in range(setup.shards or 1):
        scenario.step(f"Build {setup}{f', as rank {rank}' if setup.shards else ''}.")
        try:
            built = setup.build(pipelines, rank)
        except Raised as error:
            raise NotApplicable(f"It refuses this pipeline. {error}") from None
        with built:
            ranks.append(epochs := train(pipelines, built, scenario))
        judge = EpochJudge(pipelines, setup, built.recipe)
        for epoch, items in enumerate(epochs):
            judge.assert_rank(items, f"in epoch {epoch}")
            if not built.recipe.find(Shuffle):
                when = f"in epoch {epoch}, compared with epoch 0"
                assert_groups(got=groups_of(items), expected=groups_of(epochs[0]), when=when)
        if "random-map" in scenario and "new-iterators" not in scenario and not pipelines.replays:
            assert_fresh([draw for items in epochs for draw in draws_of(items)], "in all epochs")
    for epoch, shards in enumerate(zip(*ranks, strict=True)):
        judge.assert_together(list(shards), f"in epoch {epoch}")


CASES = case("scenarios", alone=False), case("single-stages", alone=True)


@requirement("PIPE-34", *CASES, seconds=8)
def test_features_work_together(pipelines: Pipelines, for_all: ForAll, alone: bool) -> None:
    def run(scenario: Scenario) -> None:
        assert_delivers(pipelines, Setup.of(pipelines, scenario), scenario)

    features = (single_stages if alone else all_features)(pipelines, pipelines.has("stream"))
    if not alone:
        features += [["new-iterators"] if pipelines.has("epochs") else [], ["closed", "left-open"]]
    for_all.scenarios(run, features, CONFLICTS)


def restore_points(scenario: Scenario, lengths: list[int]) -> list[int]:
    """The numbers of reads before each restore. The end of an epoch takes one read."""
    epoch = int("later-epoch" in scenario)
    start, items = sum(lengths[:epoch]) + epoch, lengths[epoch]
    ends = {"last-item": max(items - 1, 0), "epoch-end": items, "after-end": items + 1}
    # Odd and even, since either worker may be next.
    middle = min(scenario.pick("items", [1, 2, items // 2 or 1, items // 2 + 1]), items)
    first = next((reads for name, reads in ends.items() if name in scenario), middle)
    # The second restore avoids the place that is "after-end", so that one fault has one name.
    seconds = {"twice": first + 2 + (first + 2 == items + 1), "twice-across-epochs": items + 3}
    return [start + first, *(start + reads for name, reads in seconds.items() if name in scenario)]


@requirement("PIPE-31", *CASES, seconds=10)
def test_resumes_with_any_features(pipelines: Pipelines, for_all: ForAll, alone: bool) -> None:
    # Shrinking tries the same pipeline many times.
    resuming_of = functools.cache(functools.partial(Resuming, pipelines, pause=0.005))
    is_right: dict[Setup, bool] = {}

    def run(scenario: Scenario) -> None:
        setup = Setup.of(pipelines, scenario)
        crosses = "after-end" in scenario or "twice-across-epochs" in scenario
        resuming = resuming_of(setup, 2 + ("later-epoch" in scenario) + crosses)
        scenario.step(f"Build {setup}{', as the last rank' if setup.shards else ''}.")
        scenario.step(f"Read {resuming.epochs} epochs without a break.")
        try:
            lengths = resuming.lengths()
        except (Raised, Violation) as error:
            raise NotApplicable(f"Even an uninterrupted run fails. {error}") from None
        points = restore_points(scenario, lengths)
        scenario.step(f"Read them again, but {resuming.described(points)}.")
        try:
            resuming.assert_resumes(points)
        except SaveRefused as error:
            raise NotApplicable(f"It refuses to save this pipeline. {error}") from None
        except Violation:
            if setup not in is_right:
                unbroken = Scenario(scenario.features, scenario.seed, scenario.picks)
                is_right[setup] = holds(lambda: assert_delivers(pipelines, setup, unbroken))
            if not is_right[setup]:
                raise NotApplicable("The uninterrupted run is wrong too: see PIPE-34.") from None
            raise

    features = (single_stages if alone else all_features)(pipelines, restores_streams(pipelines))
    if not alone:
        places = ["last-item", "epoch-end", "after-end"]
        features += ["later-epoch", places, ["twice", "twice-across-epochs"]]
    for_all.scenarios(run, features, CONFLICTS)
