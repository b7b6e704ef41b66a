"""Check the form of what an adapter returns, and copy it. No value is judged here."""

import operator
from collections.abc import Mapping
from typing import Any, TypeVar

from mlconform.checking import Arrays, ProtocolError, device_names, received
from mlconform.contracts.trainer.job import Job
from mlconform.contracts.trainer.protocol import Evaluated, Metrics, Trained
from mlconform.contracts.trainer.video import Classified, Decoded

_Kind = TypeVar("_Kind")


def instance(value: object, kind: type[_Kind], source: str) -> _Kind:
    if not isinstance(value, kind):
        raise ProtocolError(f"{source} is a {type(value).__name__}. Make it a {kind.__name__}.")
    return value


def count(value: Any, source: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ProtocolError(f"{source} is {value!r}. Make it an int.") from None


def number(value: Any, source: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ProtocolError(f"{source} is {value!r}. Make it a float.") from None


def by_step(value: object, source: str) -> dict[int, Any]:
    if not isinstance(value, Mapping):
        raise ProtocolError(f"{source} is a {type(value).__name__}. Make it a dict by step.")
    steps = {count(step, f"A step in {source}"): item for step, item in value.items()}
    return dict(sorted(steps.items()))


def weights(value: object, job: Job, source: str) -> Arrays:
    arrays = received(value, source)
    if not job.weights.keys() <= arrays.keys():
        raise ProtocolError(f"{source} has the names {list(arrays)}. Use {list(job.weights)}.")
    has_oblong_kernel = job.model == "linear" and job.features != job.classes
    if has_oblong_kernel and arrays["kernel"].shape == (job.classes, job.features):
        raise ProtocolError(f"`kernel` in {source} is transposed. Make it [features, classes].")
    return {name: arrays[name] for name in job.weights}


def metrics(value: object, source: str) -> Metrics:
    if not isinstance(value, Mapping):
        raise ProtocolError(f"{source} is a {type(value).__name__}. Make it a dict of floats.")
    return {name: number(item, f"{name!r} in {source}") for name, item in value.items()}


def trained(value: object, job: Job) -> Trained:
    result = instance(value, Trained, "What training returned")
    losses = by_step(result.losses, "Trained.losses")
    evaluations = by_step(result.evaluations, "Trained.evaluations")
    return Trained(
        step=count(result.step, "Trained.step"),
        weights=weights(result.weights, job, "Trained.weights"),
        losses={step: number(loss, "A loss in Trained.losses") for step, loss in losses.items()},
        devices=device_names(result.devices, "Trained.devices"),
        evaluations={
            step: metrics(each, "An entry of Trained.evaluations")
            for step, each in evaluations.items()
        },
        replicas=_replicas(result.replicas, job),
    )


def evaluated(value: object, job: Job, times: int) -> Evaluated:
    result = instance(value, Evaluated, "What evaluate() returned")
    if not isinstance(result.results, list | tuple) or len(result.results) != times:
        raise ProtocolError(f"Evaluated.results is {result.results!r}. Give a list of {times}.")
    return Evaluated(
        results=[metrics(each, "An entry of Evaluated.results") for each in result.results],
        weights=weights(result.weights, job, "Evaluated.weights"),
        devices=device_names(result.devices, "Evaluated.devices"),
        replicas=_replicas(result.replicas, job),
    )


def classified(value: object) -> Classified:
    result = instance(value, Classified, "What classify() returned")
    return Classified(
        **received({"probabilities": result.probabilities}, "Classified"),
        loss=number(result.loss, "Classified.loss"),
        weights=received(result.weights, "Classified.weights"),
        devices=device_names(result.devices, "Classified.devices"),
    )


def decoded(value: object) -> Decoded:
    result = instance(value, Decoded, "An item of read_records()")
    arrays = received({"features": result.features, "labels": result.labels}, "Decoded")
    return Decoded(length=count(result.length, "Decoded.length"), **arrays)


def video_checkpoints(value: object) -> dict[int, Arrays]:
    source = "What train_videos() returned"
    saved = {step: received(each, source) for step, each in by_step(value, source).items()}
    if not all("cluster.kernel" in each for each in saved.values()):
        raise ProtocolError(f"{source} lacks 'cluster.kernel'. Give it for each checkpoint.")
    return dict(saved)


def _replicas(ran: int, job: Job) -> int:
    if ran != job.replicas:
        raise ProtocolError(
            f"The job asked for {job.replicas} replica(s), and the result's `replicas` is {ran!r}."
        )
    return ran
