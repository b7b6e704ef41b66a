"""Config files and overrides."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlconform.checking import Device, Raised, Violation, assert_close, case, requirement
from mlconform.contracts.trainer.harness.declarations import declared_keys
from mlconform.contracts.trainer.harness.problems import probe
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.job import Job, Sgd
from mlconform.contracts.trainer.oracles import training as oracle
from mlconform.contracts.trainer.protocol import Settings, Trained

Layer = Mapping[str, float]

DEFAULTS = {"steps": 3, "rate": 0.5, "momentum": 0.4}


def job_with(device: Device, settings: Layer) -> Job:
    optimizer = Sgd(settings["momentum"])
    return probe(device, steps=settings["steps"], rate=settings["rate"], optimizer=optimizer)


def train_with(
    trainer: Trainer, job: Job, folder: Path, files: Sequence[Settings], overrides: Settings
) -> Trained:
    keys = declared_keys(trainer.adapter)
    *native, last = ({keys.get(n, n): v for n, v in each.items()} for each in [*files, overrides])
    return trainer.train_configured(job, folder, native, last)


def refusal(trainer: Trainer, device: Device, settings: Settings, place: str) -> Raised:
    def attempt(given: Settings, folder: Path) -> None:
        train_with(trainer, job, folder, *(([given], {}) if place == "file" else ([], given)))

    saves = trainer.has("checkpoint")
    job = dataclasses.replace(job_with(device, DEFAULTS), save_every=1 if saves else None)
    trainer.once(("valid", place, device), lambda: attempt({"steps": 2}, trainer.folder()))
    folder = trainer.folder()
    try:
        attempt(settings, folder)
    except Raised as error:
        if saves and any(step > 0 for step in trainer.checkpoints(job, folder)):
            raise Violation(f"{settings} in the {place} is refused only after training") from None
        return error
    raise Violation(f"{settings} in the {place} is accepted")


@requirement(
    "TRN-32", case("unknown-in-file", place="file"), case("unknown-override", place="override")
)
def test_names_an_unknown_key(trainer: Trainer, device: Device, place: str) -> None:
    key = declared_keys(trainer.adapter)["steps"] + "zz"

    cause = refusal(trainer, device, {key: 2}, place).__cause__

    if key.rpartition(".")[2] not in str(cause):
        raise Violation(f"the error for {key} in the {place} does not name it: {cause!r}")


@requirement(
    "TRN-32",
    case("fraction-of-steps", settings={"steps": 2.5}),
    case("text-as-rate", settings={"rate": "fast"}),
    case("negative-rate", settings={"rate": -0.5}),
)
def test_refuses_a_bad_value(trainer: Trainer, device: Device, settings: Settings) -> None:
    for place in ("file", "override"):
        refusal(trainer, device, settings, place)


@requirement(
    "TRN-33",
    case(
        "order",
        files=[{"steps": 5, "rate": 0.2, "momentum": 0.7}, {"steps": 6, "rate": 0.3}],
        overrides={"steps": 8},
    ),
    case("defaults-stay", files=[{"rate": 0.2}], overrides={}),
    case("zero-override", files=[{"momentum": 0.7}], overrides={"momentum": 0.0}),
)
def test_later_settings_win(
    trainer: Trainer, device: Device, files: list[Layer], overrides: Layer
) -> None:
    due = {key: value for layer in [DEFAULTS, *files, overrides] for key, value in layer.items()}

    trained = train_with(trainer, job_with(device, DEFAULTS), trainer.folder(), files, overrides)

    when = f"with the files {files} and the overrides {overrides}, compared with a run with {due}"
    trainer.assert_same_run(got=trained.weights, expected=job_with(device, due), when=when)


@requirement("TRN-33", case("recorded"))
def test_the_record_repeats_the_run(trainer: Trainer, device: Device) -> None:
    job, folder = job_with(device, DEFAULTS), trainer.folder()
    first = train_with(trainer, job, folder, [{"rate": 0.2}], {"steps": 6})
    other_defaults = job_with(device, {"steps": 2, "rate": 0.9, "momentum": 0.1})

    again = trainer.train_recorded(other_defaults, folder)

    when = "of a run from the recorded config, compared with the run that recorded it"
    assert_close(
        got=again.weights, expected=first.weights, tolerance=oracle.tolerance(job), when=when
    )
