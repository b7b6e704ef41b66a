"""Which rank gets which rows, and which random numbers."""

from collections import Counter
from typing import Any

from mlconform.checking import Device, Violation, case, requirement
from mlconform.contracts.distributed.harness import problems
from mlconform.contracts.distributed.harness.distributed import Distributed
from mlconform.contracts.distributed.harness.observer import Plan
from mlconform.contracts.distributed.harness.records import Run
from mlconform.contracts.distributed.job import Layout

_UNREAD = Plan(reads_weights=False)


def epochs_of(run: Run) -> list[list[int]]:
    """The rows of each epoch, one share of the data after the other."""
    job = run.job
    epochs: list[list[int]] = [[] for _ in range(job.epochs)]
    for rank in range(0, job.ranks, job.tensor_ranks):
        batches = run.batches(rank)
        if len(batches) % job.epochs or not batches:
            raise Violation(
                f"the batches of rank {rank} in {job.epochs} epochs: got {len(batches)}, expected "
                "the same number in each"
            )
        for position, batch in enumerate(batches):
            epochs[position * job.epochs // len(batches)] += batch.rows
    return epochs


@requirement(
    "DIST-11",
    case("table", ranks=2, rows=8, settings={}),
    case("uneven", ranks=3, rows=11, settings={}),
    case("shuffled", needs=["shuffle"], ranks=3, rows=11, settings={"shuffle_seed": 5}),
    case(
        "rank-seeds", needs=["shuffle"], ranks=2, rows=12, settings={"shuffle_seed": 5, "seed": 5}
    ),
    case(
        "unseeded",
        needs=["shuffle"],
        ranks=2,
        rows=24,
        settings={"shuffle_seed": 5, "is_seeded": False},
    ),
    case("workers", needs=["loader_workers"], ranks=2, rows=12, settings={"loader_workers": 2}),
    case("stream", needs=["stream"], ranks=2, rows=12, settings={"stream": True}),
    case(
        "stream-workers",
        needs=["stream", "loader_workers"],
        ranks=2,
        rows=16,
        settings={"stream": True, "loader_workers": 2},
    ),
)
def test_deals_each_row_once(
    distributed: Distributed, device: Device, ranks: int, rows: int, settings: dict[str, Any]
) -> None:
    layout = distributed.outer_layouts[0]
    job = distributed.job(layout, ranks, train=problems.rows(rows), epochs=2, **settings)
    seeds = {rank: {"seed": job.seed + rank // job.tensor_ranks} for rank in range(job.ranks)}
    own = seeds if "seed" in settings else {}
    run = distributed.train(job, plan=Plan(reads_weights=False, own_settings=own))
    whole, remainder = job.batch_size * job.data_ranks, distributed.conventions.remainder
    for epoch, taken in enumerate(epochs_of(run), 1):
        counts = Counter(taken)
        repeated = sorted((counts - Counter(counts.keys())).elements())
        missing = [row for row in range(rows) if row not in counts]
        for found, what, most in (
            (repeated, "came again", -rows % whole if remainder == "padded" else 0),
            (missing, "never came", rows % whole if remainder == "dropped" else 0),
        ):
            if len(found) > most:
                raise Violation(
                    f"of {rows} rows on {job.ranks} ranks, those that {what} in epoch {epoch}: got "
                    f"{found}, expected {f'at most {most}' if most else 'none'} "
                    f"(conventions.remainder is {remainder!r})"
                )


def order(distributed: Distributed, seed: int, epochs: int) -> list[list[int]]:
    settings = {"seed": seed, "shuffle_seed": seed, "epochs": epochs, "batches": 4}
    job = distributed.job(distributed.outer_layouts[0], **settings)
    return epochs_of(distributed.train(job, plan=_UNREAD))


@requirement("DIST-12", case("epoch", needs=["shuffle"]))
def test_shuffles_each_epoch_anew(distributed: Distributed, device: Device) -> None:
    epochs = order(distributed, seed=1, epochs=3)
    for number, rows in enumerate(epochs):
        if (first := epochs.index(rows)) < number:
            raise Violation(
                f"the order of epoch {number + 1}: got that of epoch {first + 1}, {rows}"
            )


@requirement("DIST-12", case("seed", needs=["shuffle"]))
def test_shuffles_by_the_seed(distributed: Distributed, device: Device) -> None:
    if (rows := order(distributed, seed=1, epochs=1)) == order(distributed, seed=20, epochs=1):
        raise Violation(f"the order with the seed 20: got that of the seed 1, {rows[0]}")


@requirement("DIST-12", case("dropout"))
def test_ranks_draw_their_own_masks(distributed: Distributed, device: Device) -> None:
    def check(layout: Layout) -> None:
        run = distributed.train(job := distributed.job(layout, batches=2), plan=_UNREAD)
        draws = [[batch.draw for batch in run.batches(rank)] for rank in range(job.ranks)]
        for rank, own in enumerate(draws):
            first, due = draws.index(own), rank - rank % job.tensor_ranks
            if first != due:
                got = f"those of rank {first}" if first < rank else "its own"
                expected = (
                    f"those of rank {due}, whose batch it shares" if due < rank else "its own"
                )
                raise Violation(
                    f"the random numbers in the forward passes of rank {rank}: got {got}, expected "
                    f"{expected}"
                )

    split = [each for each in distributed.plain_layouts if each == "tensor_parallel"]
    distributed.on_each(dict.fromkeys([distributed.outer_layouts[0], *split]), check)
