"""Reading videos from TFRecords, and the train-then-evaluate scenario."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlconform.checking import (
    Array,
    Device,
    Violation,
    arrange,
    assert_close,
    case,
    each,
    refuses,
    requirement,
)
from mlconform.contracts.trainer.harness.metric_comparisons import picked
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.oracles.video_model import MAX_FRAMES, dequantized
from mlconform.contracts.trainer.video import Decoded, Sampling, VideoJob, VideoModel
from mlconform_fixtures.tfrecords import Damage, write_damaged, write_videos
from mlconform_fixtures.videos import CLASSES, FEATURES, Video, make_videos

# float32 near 2. One step of the quantisation is 0.016.
TOLERANCE = 1e-5
SAMPLES = 20
SCENARIO = VideoModel(
    features=sum(FEATURES.values()),
    classes=CLASSES,
    cluster_size=16,
    hidden_size=16,
    cluster_gate=True,
    input_gate=True,
    output_gate=True,
)


def written(trainer: Trainer, videos: Sequence[Video]) -> str:
    return str(arrange(write_videos, trainer.folder() / "videos.tfrecord", videos))


def read_back(trainer: Trainer, videos: Sequence[Video], sampling: Sampling) -> list[Decoded]:
    decoded = trainer.read_records(written(trainer, videos), sampling)
    if len(decoded) != len(videos):
        raise Violation(f"videos read: got {len(decoded)}, expected {len(videos)}")
    return decoded


def frames_of(video: Video) -> Array:
    return dequantized(np.concatenate(list(video.features.values()), axis=1)[:MAX_FRAMES])


def assert_refuses_damage(trainer: Trainer, damage: Damage) -> None:
    videos = make_videos(frames=4)
    path = arrange(write_damaged, trainer.folder() / "videos.tfrecord", videos, damage, index=5)
    # A reader that decodes only the frames that it samples takes another path.
    for sampling in (Sampling(), Sampling(2)):
        trainer.once(sampling, functools.partial(read_back, trainer, videos, sampling))
        if not refuses(lambda: trainer.read_records(str(path), sampling)):  # noqa: B023
            how = "sampled" if sampling.frames else "padded"
            raise Violation(
                f"with {damage!r} in the sixth record, {how} videos are read to the end without an "
                "error"
            )


@requirement("TRN-29", *each("damage", ["truncated", "corrupt", "not-an-example"]), seconds=2)
def test_fails_on_a_damaged_record(trainer: Trainer, damage: Damage) -> None:
    assert_refuses_damage(trainer, damage)


@requirement(
    "TRN-30",
    *each("damage", ["missing-feature", "wrong-width", "label-too-high", "label-negative"]),
    seconds=2,
)
def test_fails_on_a_wrong_record(trainer: Trainer, damage: Damage) -> None:
    assert_refuses_damage(trainer, damage)


@requirement("TRN-30", case("no-match"))
def test_fails_on_a_pattern_without_a_match(trainer: Trainer) -> None:
    folder = Path(written(trainer, make_videos(frames=4))).parent
    trainer.read_records(str(folder / "vid*.tfrecord"), Sampling())
    if not refuses(lambda: trainer.read_records(str(folder / "film*.tfrecord"), Sampling())):
        raise Violation("a pattern that matches no file is read without an error")


@requirement("TRN-37", case("padded"))
def test_decodes_and_pads(trainer: Trainer) -> None:
    videos = make_videos(4, frames=[1, MAX_FRAMES - 1, MAX_FRAMES, MAX_FRAMES + 1])
    videos[0] = dataclasses.replace(videos[0], labels=(0, CLASSES - 1))
    videos[0].features["rgb"][0, :256] = np.arange(256)
    for video, got in zip(videos, read_back(trainer, videos, Sampling()), strict=True):
        frames = frames_of(video)
        assert_close(
            got={"features": got.features, "length": np.array(got.length), "labels": got.labels},
            expected={
                "length": np.array(len(frames)),
                "features": np.pad(frames, [(0, MAX_FRAMES - len(frames)), (0, 0)]),
                "labels": np.isin(np.arange(CLASSES), video.labels).astype(float),
            },
            tolerance=TOLERANCE,
            when=f"of a video of {len(video.features['rgb'])} frame(s)",
        )


def frame_numbers(video: Video, got: Decoded) -> Array:
    frames = frames_of(video)
    when = f"sampled from the first {len(frames)} of {len(video.features['rgb'])} frames"
    numbers = np.zeros(SAMPLES, int)
    if got.features.shape == frames[numbers].shape:
        numbers = np.array([np.abs(frames - row).sum(axis=1).argmin() for row in got.features])
    nearest = {"features": frames[numbers]}
    assert_close(got={"features": got.features}, expected=nearest, tolerance=TOLERANCE, when=when)
    return numbers


@requirement(
    "TRN-37",
    case("random-frames", consecutive=False),
    case("random-run", consecutive=True),
    seconds=2,
)
def test_samples_frames(trainer: Trainer, consecutive: bool) -> None:
    # By chance, all of 24 runs lie in one half of their videos once in millions.
    videos = make_videos(24, frames=[120, 120, 2 * MAX_FRAMES])
    decoded = read_back(trainer, videos, Sampling(SAMPLES, consecutive))

    drawn = [frame_numbers(video, got) for video, got in zip(videos, decoded, strict=True)]

    for numbers in drawn:
        if bool((np.diff(numbers) == 1).all()) != consecutive:
            due = "consecutive frames" if consecutive else "random frames"
            raise Violation(f"frames sampled: got {numbers.tolist()}, expected {due}")
    places = [numbers.mean() / len(frames_of(v)) for v, numbers in zip(videos, drawn, strict=True)]
    if len({tuple(numbers) for numbers in drawn}) < 4 or not min(places) < 0.5 < max(places):
        raise Violation(f"the samples are not spread over the videos: {drawn[0].tolist()}, ...")


def scenario(trainer: Trainer, device: Device, *, warm_up: bool) -> VideoJob:
    path = written(trainer, make_videos())
    return VideoJob(
        path=path, model=SCENARIO, steps=1, batch_size=4, warm_up=warm_up, device=device
    )


@requirement("TRN-37", case("scenario"), seconds=4)
def test_trains_then_evaluates(trainer: Trainer, device: Device) -> None:
    job, folder = scenario(trainer, device, warm_up=True), trainer.folder()

    saved = trainer.train_videos(job, folder)
    if max(saved, default=0) != 1:
        raise Violation(f"checkpoints after one step: got {list(saved)}, expected one of step 1")
    metrics = trainer.evaluate_videos(job, folder)

    for name, value in {**picked(metrics, ["loss"]), **metrics}.items():
        if not math.isfinite(value):
            raise Violation(f"{name} of the evaluation after one step: got {value}")


@requirement("TRN-37", case("scenario-without-warm-up"), seconds=3)
def test_the_scenario_moves_the_weights(trainer: Trainer, device: Device) -> None:
    job, folder = scenario(trainer, device, warm_up=False), trainer.folder()
    # The output gate holds nearly all of the weights, and the other scenario has it.
    job = dataclasses.replace(job, model=dataclasses.replace(SCENARIO, output_gate=False))
    kernels = []
    for steps in (1, 2):
        saved = trainer.train_videos(dataclasses.replace(job, steps=steps), folder)
        if steps not in saved:
            raise Violation(f"checkpoints after {steps} step(s): got {list(saved)}")
        kernels.append(saved[steps]["cluster.kernel"])

    moved = float(np.abs(kernels[1] - kernels[0]).max())

    # Adam moves a weight by about its rate, which is 2e-4. A new initialisation moves it far more.
    if not 2e-5 < moved < 2e-3:
        raise Violation(
            f"cluster.kernel moved by the second update: got {moved:.2g}, expected 2e-4"
        )
