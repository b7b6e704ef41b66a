"""Time exported Mask R-CNNs beside the eager model and torchvision's own ONNX export.

Each contender goes from an image to boxes and pasted masks in its frame. They take turns in one
process, so that a change in the machine's load meets them alike.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn

from mlconform_fixtures.detector import as_example, trained_mask_rcnn
from mlconform_fixtures.shapes import Scene, make_scene
from mlconform_reference.exporter import export, load_predictor

Detect = Callable[[], int]
FORMATS = ("onnx", "pt2", "torchscript")


def resnet50(scene: Scene, detections: int = 10) -> MaskRCNN:
    """Random weights, with the statistics of this scene in the norms, or the features overflow."""
    torch.manual_seed(0)
    options = {"box_score_thresh": 0, "box_detections_per_img": detections}
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, **options)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    images, _ = model.eval().transform([as_example(scene)[0]])
    model.backbone.train()(images.tensors)
    return model.eval()


def torchvisions_onnx(model: MaskRCNN, image: torch.Tensor, path: Path) -> Detect:
    with warnings.catch_warnings(action="ignore"):
        axes = {"image": [1, 2]}
        torch.onnx.export(
            model,
            ([image],),
            path,
            input_names=["image"],
            dynamic_axes=axes,
            dynamo=False,
            opset_version=17,
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda: len(session.run(None, {"image": image.numpy()})[0])


def measure(title: str, model: MaskRCNN, scene: Scene, folder: Path, rounds: int) -> None:
    image = as_example(scene)[0]
    contenders: dict[str, Detect] = {"eager": lambda: len(model([image])[0]["boxes"])}
    for name, path in export(
        model, [scene.image], folder, FORMATS, skip_if_fail=True
    ).exported.items():
        contenders[name] = lambda run=load_predictor(path): len(run(scene.image)["boxes"])  # noqa: B008
    contenders["torchvision's ONNX"] = torchvisions_onnx(model, image, folder / "theirs.onnx")
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    found = {name: [run() for _ in range(3)][-1] for name, run in contenders.items()}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name, run in shuffler.sample(list(contenders.items()), len(contenders)):
            time.sleep(0.05)  # until the last contender's threads have stopped spinning
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    print(title)
    for name, times in seconds.items():
        median = statistics.median(times)
        ratio = median / statistics.median(seconds["eager"])
        print(
            f"  {name:20} {1000 * median:8.1f} ms, {ratio:.2f} of eager, {found[name]} detections"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="the tiny model gets 20 times more")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        folder = Path(name)
        measure("tiny, 64 x 96", trained_mask_rcnn(folder), make_scene(), folder, 20 * rounds)
        scene = make_scene(20, (480, 640))
        measure("ResNet-50 FPN, 480 x 640", resnet50(scene), scene, folder, rounds)


if __name__ == "__main__":
    main()
