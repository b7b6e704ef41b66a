"""Exported Mask R-CNNs, against torchvision's own forward."""

import json
import shutil
import subprocess

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from torch import nn
from torch.export.passes import move_to_device_pass
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d, box_iou

from collector_jobs import start_python
from exporter_models import STORED, weights_cache
from mlconform_fixtures.detector import as_example, tiny_mask_rcnn, trained_mask_rcnn
from mlconform_fixtures.shapes import make_scene
from mlconform_reference.exporter import FORMATS, ArtifactError, ExportError, export, load_predictor
from mlconform_reference.exporter.mask_rcnn.styles import Caffe2Style, TorchvisionStyle

FLOAT_FORMATS = [name for name in FORMATS if name != "onnx_int8"]
ONE_CAPTURE = ["pt2@c2_ops", "torchscript@c2_ops", "onnx"]
"""Each runtime, in the styles and the order in which they share one run of torch.export."""
EXAMPLES = [make_scene(seed=seed).image for seed in range(4)]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return weights_cache(tmp_path_factory)


@pytest.fixture(scope="module")
def model(cache):
    return trained_mask_rcnn(cache, min_size=128)


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    examples = [make_scene(6, (128, 160), seed=seed).image for seed in range(4)]
    return export(model, examples, tmp_path_factory.mktemp("exported"), FORMATS).exported


@pytest.fixture(scope="module")
def predictors(folders):
    return {name: load_predictor(folder) for name, folder in folders.items()}


def eager(model, scene):
    with torch.no_grad():
        (found,) = model([as_example(scene)[0]])
    parts = found["boxes"], found["labels"] - 1, found["scores"], found["masks"][:, 0]
    return dict(
        zip(
            ("boxes", "classes", "scores", "masks"),
            map(np.array, (p.numpy() for p in parts)),
            strict=True,
        )
    )


def assert_same(got, expected):
    assert {n: (a.dtype, a.shape) for n, a in got.items()} == {
        n: (a.dtype, a.shape) for n, a in expected.items()
    }
    # By place, since two scores may be nearly tied.
    ours, theirs = (np.argsort(each["boxes"] @ [1, 2.718, 0, 0]) for each in (got, expected))
    for name, tolerance in {"boxes": 1e-2, "classes": 0, "scores": 1e-4, "masks": 1e-3}.items():
        np.testing.assert_allclose(got[name][ours], expected[name][theirs], rtol=0, atol=tolerance)


def test_the_fixture_finds_each_shape_of_the_dataset(mask_rcnn, coco_shapes):
    coco = COCO(coco_shapes)
    mask_rcnn.transform.min_size = (224,)

    assert len(coco.imgs) == 5
    for number, entry in coco.imgs.items():
        scene, annotations = make_scene(4, (224, 224), seed=number - 1), coco.imgToAnns[number]
        assert (
            np.array(Image.open(coco_shapes.parent / "images" / entry["file_name"])) == scene.image
        ).all()
        assert (np.array([coco.annToMask(each) for each in annotations]) == scene.masks).all()
        found = eager(mask_rcnn, scene)
        overlaps, nearest = box_iou(*map(torch.tensor, (scene.boxes, found["boxes"]))).max(1)
        assert overlaps.min() > 0.5
        assert list(found["classes"][nearest] + 1) == [each["category_id"] for each in annotations]


@pytest.mark.parametrize("name", FLOAT_FORMATS)
@pytest.mark.parametrize(("shapes", "detections"), [(0, 0), (1, 1), (8, 8), (16, 12)])
def test_it_matches_from_no_detection_to_the_cap(model, predictors, name, shapes, detections):
    scene = make_scene(shapes, (128, 250), seed=9)

    got = predictors[name](scene.image)

    assert len(got["boxes"]) == detections
    assert_same(got, eager(model, scene))


@pytest.mark.parametrize("name", FLOAT_FORMATS)
@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(height=st.integers(100, 170), width=st.integers(100, 330))
def test_it_matches_in_the_frame_of_any_image(model, predictors, name, height, width):
    scene = make_scene(4, (height, width), seed=5)

    expected = eager(model, scene)

    assert len(expected["boxes"])
    assert_same(predictors[name](scene.image), expected)


@pytest.mark.parametrize("name", ["pt2", "onnx", "torchscript"])
def test_the_styles_agree_whatever_the_padding_holds(predictors, name):
    image = as_example(make_scene(3, (70, 101), seed=2))[0].numpy()
    data = np.ones((1, 3, 96, 128), np.float32)
    data[0, :, :70, :101] = image

    plain = predictors[name].run(image)
    caffe2 = predictors[f"{name}@c2_ops"].run(data, np.array([[70, 101, 1]], np.float32))

    assert list(plain) == ["boxes", "classes", "masks", "scores", "image_size"]
    assert list(caffe2) == ["boxes", "scores", "classes", "masks"]
    assert (sorted(plain["classes"]), list(plain["image_size"])) == ([0, 1, 2], [70, 101])
    caffe2["masks"] = caffe2["masks"][range(3), plain["classes"]][:, None]
    for output in caffe2:
        np.testing.assert_allclose(caffe2[output], plain[output], atol=1e-4)


@pytest.mark.parametrize("name", ["onnx", "onnx@c2_ops"])
def test_an_onnx_file_is_valid_and_declares_what_its_manifest_does(folders, predictors, name):
    model, manifest = onnx.load(folders[name] / "model.onnx"), predictors[name].manifest

    onnx.checker.check_model(model, full_check=True)
    values = [*model.graph.input, *model.graph.output]
    for value, info in zip(values, [*manifest.inputs, *manifest.outputs], strict=True):
        tensor = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        assert (value.name, dtype.name) == (info.name, info.dtype)
        fixed = [size if isinstance(size, int) else 0 for size in info.shape]
        assert [axis.dim_value for axis in tensor.shape.dim] == fixed


def test_without_proposals(cache, tmp_path):
    model = trained_mask_rcnn(cache, rpn_score_thresh=0.5)
    blank, scene = make_scene(0), make_scene(3, seed=7)
    images, _ = model.transform([as_example(blank)[0]])
    assert not len(model.rpn(images, {"0": model.backbone(images.tensors)})[0][0])

    report = export(model, [blank.image, scene.image], tmp_path, ONE_CAPTURE)

    for predictor in map(load_predictor, report.exported.values()):
        assert_same(predictor(blank.image), eager(model, blank))
        assert_same(predictor(scene.image), eager(model, scene))


def test_proposals_that_all_score_1_keep_their_order(cache, tmp_path):
    model = trained_mask_rcnn(cache, rpn_post_nms_top_n_test=8)
    model.rpn.head.cls_logits.bias.data += 100
    scene = make_scene(3, seed=7)

    report = export(model, EXAMPLES, tmp_path, ONE_CAPTURE)

    assert len(eager(model, scene)["scores"])
    for predictor in map(load_predictor, report.exported.values()):
        assert_same(predictor(scene.image), eager(model, scene))


def test_examples_without_a_detection_are_refused(mask_rcnn, tmp_path):
    with pytest.raises(ExportError, match="finds nothing in the examples"):
        export(mask_rcnn, [make_scene(0).image], tmp_path / "out", FORMATS, skip_if_fail=True)

    assert not (tmp_path / "out").exists()


class DimsWideImages(nn.Module):
    def forward(self, features):
        return features / 2 if features.shape[3] > 100 else features


def test_a_backbone_that_branches_on_the_size(mask_rcnn, tmp_path):
    mask_rcnn.backbone.append(DimsWideImages())

    predictor = load_predictor(
        export(mask_rcnn, EXAMPLES, tmp_path, ["torchscript"]).exported["torchscript"]
    )

    assert len(predictor.run(np.zeros((3, 64, 384), np.float32))["boxes"]) == 0
    with pytest.raises(ValueError, match=r"image.shape\[2\] is 385\. The model branches"):
        predictor.run(np.zeros((3, 64, 385), np.float32))


def test_a_feature_pyramid(tmp_path):
    torch.manual_seed(0)
    halving = (nn.Conv2d(8, 8, 3, stride=2, padding=1) for _ in range(2))
    body = nn.Sequential(nn.Conv2d(3, 8, 7, stride=4, padding=3), FrozenBatchNorm2d(8), *halving)
    backbone = BackboneWithFPN(body, {"1": "0", "2": "1", "3": "2"}, [8] * 3, 8)
    anchors = AnchorGenerator([[64], [128], [200], [300]], [[0.5, 1.0, 2.0]] * 4)
    options = {"box_detections_per_img": 8, "box_score_thresh": 0}
    options |= {"rpn_pre_nms_top_n_test": 20, "rpn_post_nms_top_n_test": 40}
    model = MaskRCNN(backbone, 4, 288, 400, rpn_anchor_generator=anchors, **options).eval()
    scene, pooler = make_scene(9, (150, 173)), model.roi_heads.box_roi_pool
    # So that proposals of all sizes, and so of all levels, are among the best.
    nn.init.normal_(model.rpn.head.bbox_pred.weight, std=0.1)
    proposals = []
    with pooler.register_forward_pre_hook(lambda _, inputs: proposals.extend(inputs[1])):
        expected = eager(model, scene)
    assert set(pooler.map_levels(proposals).tolist()) == {0, 1, 2}

    report = export(model, [EXAMPLES[0]], tmp_path, ONE_CAPTURE)

    predictors = {name: load_predictor(folder) for name, folder in report.exported.items()}
    for predictor in predictors.values():
        assert_same(predictor(scene.image), expected)
    # The coarsest level has one row here, and a single cell for 32 x 32.
    strip = np.random.default_rng(0).random((3, 32, 200), np.float32)
    np.testing.assert_allclose(
        predictors["pt2@c2_ops"].run(strip[None], np.float32([[32, 200, 1]]))["scores"],
        predictors["onnx"].run(strip)["scores"],
        atol=1e-4,
    )
    with pytest.raises(ValueError, match=r"holds only where .* image.shape\[1\] is 32"):
        predictors["onnx"].run(strip[..., :32])


@pytest.mark.parametrize(("growth", "name"), [(0, "onnx"), (20, "torchscript")])
def test_many_candidates_give_the_same_detections(tmp_path, growth, name):
    """Where the likeliest class's boxes all fill the image, the best few do not fill the cap."""
    torch.manual_seed(0)
    options = {"box_score_thresh": 0, "box_detections_per_img": 2}
    model = tiny_mask_rcnn(rpn_nms_thresh=1.0, rpn_post_nms_top_n_test=300, **options).eval()
    model.roi_heads.box_predictor.cls_score.bias.data[1] = 3
    model.roi_heads.box_predictor.bbox_pred.bias.data[6:8] = growth
    scene = make_scene()

    report = export(model, EXAMPLES, tmp_path, [name])

    expected = eager(model, scene)
    assert len(expected["scores"]) == 2
    assert_same(load_predictor(report.exported[name])(scene.image), expected)


def test_int8_has_small_weights_and_finds_the_same_shapes(model, predictors, folders):
    weights = onnx.load(folders["onnx_int8"] / "model.onnx").graph.initializer
    small = sum(np.prod(each.dims) for each in weights if each.data_type == onnx.TensorProto.INT8)
    assert small > 0.9 * sum(each.numel() for each in model.parameters())
    for seed in range(20, 25):
        scene = make_scene(5, (128, 160), seed=seed)
        got, expected = predictors["onnx_int8"](scene.image), eager(model, scene)
        overlaps, nearest = box_iou(*map(torch.tensor, (expected["boxes"], got["boxes"]))).max(1)
        assert overlaps.min() > 0.5
        assert (got["classes"][nearest] == expected["classes"]).all()


@pytest.mark.parametrize(("name", "hidden"), [("onnx", "torch"), ("pt2", "mlconform_fixtures")])
def test_a_moved_folder_loads_in_a_fresh_process(folders, tmp_path, name, hidden):
    shutil.copytree(folders[name], tmp_path / "moved é")
    Image.fromarray(make_scene(3, (128, 128)).image).save(tmp_path / "scene.png")
    code = (
        f"import sys; sys.modules[{hidden!r}] = None\n"
        "from mlconform_reference.exporter import load_predictor\n"
        "print(*sorted(load_predictor('moved é')('scene.png')['classes']))"
    )

    assert (
        start_python("-c", code, cwd=tmp_path, stdout=subprocess.PIPE).communicate()[0] == "0 1 2\n"
    )


def test_the_manifest_describes_the_artifact(folders):
    manifest = json.loads((folders["pt2@c2_ops"] / "predictor_info.json").read_text())

    assert manifest["format"] == 2
    assert manifest["outputs"][3] == {
        "name": "masks",
        "dtype": "float32",
        "shape": ["N", 3, 14, 14],
    }
    assert manifest["conventions"]["resize"] == {
        "min_size": 128,
        "max_size": 256,
        "fixed_size": None,
    }
    assert (list(manifest["runtime"]), list(manifest["files"])) == (
        ["torch", "torchvision"],
        ["model.pt2"],
    )


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.onnx", None, "Cannot read .*model.onnx"),
        ("model.onnx", lambda content: content[:-1], "model.onnx is damaged"),
        ("predictor_info.json", None, "Cannot read .*predictor_info.json"),
        ("predictor_info.json", lambda content: content[:-9], "predictor_info.json is damaged"),
        (
            "predictor_info.json",
            lambda c: c.replace(b'"format": 2', b'"format": 3'),
            "has format 3",
        ),
    ],
)
def test_a_damaged_artifact_is_named(folders, tmp_path, file, damage, message):
    path = shutil.copytree(folders["onnx"], tmp_path / "copy") / file
    content = path.read_bytes()
    path.unlink()
    if damage:
        path.write_bytes(damage(content))

    with pytest.raises(ArtifactError, match=message):
        load_predictor(path.parent)


def test_a_manifest_of_format_1_still_says_how_to_detect(cache, folders, predictors, tmp_path):
    """Its own model is too large to keep, and differs from this one only in the manifest."""
    document = json.loads((STORED / "detector/predictor_info.json").read_text())
    document["files"] = predictors["onnx"].manifest.files
    (tmp_path / "predictor_info.json").write_text(json.dumps(document))
    shutil.copy(folders["onnx"] / "model.onnx", tmp_path)
    scene = make_scene(3, (80, 120))

    found = load_predictor(tmp_path)(scene.image)

    assert (document["format"], len(found["boxes"])) == (1, 3)
    assert_same(found, eager(trained_mask_rcnn(cache), scene))


def test_images_in_other_forms(predictors):
    predictor, image = predictors["onnx"], make_scene(3, (128, 128)).image
    turned = Image.fromarray(np.rot90(image))
    turned.getexif()[0x0112] = 6  # A camera's note to turn it back.

    for form in (
        image / 255,
        image.astype(np.uint16) * 257,
        Image.fromarray(image).convert("RGBA"),
        turned,
    ):
        assert_same(predictor(form), predictor(image))
    assert predictor(image[..., 0])["masks"].shape[1:] == (128, 128)
    with pytest.raises(ValueError, match="floats from 0 to 1"):
        predictor(image.astype(np.float32))
    with pytest.raises(ValueError, match=r"the shape \(3, 128, 128\)"):
        predictor(image.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("name", "style"), [("torchscript", TorchvisionStyle), ("torchscript@c2_ops", Caffe2Style)]
)
def test_a_wrong_export_pass_is_not_published(mask_rcnn, tmp_path, monkeypatch, name, style):
    forward = style.forward
    monkeypatch.setattr(
        style, "forward", lambda *given: (forward(*given)[0] + 1, *forward(*given)[1:])
    )

    with pytest.raises(ExportError, match=r"0 of its \d+ detections match"):
        export(mask_rcnn, EXAMPLES, tmp_path, [name])

    assert [path.name for path in tmp_path.iterdir()] == [".lock"]


@pytest.mark.parametrize(
    ("name", "device", "message"),
    [("onnx", "cuda", "For cuda, export pt2"), ("pt2", "cuda:99", "Cannot use the device")],
)
def test_a_device_that_cannot_be_had_is_refused(folders, name, device, message):
    with pytest.raises(ExportError, match=message):
        load_predictor(folders[name], device=device)


@pytest.mark.parametrize("name", ["pt2", "pt2@c2_ops"])
def test_moving_pt2_leaves_nothing_on_the_cpu(folders, name):
    """The meta device stands in for a GPU. It cannot run the graph."""
    program = move_to_device_pass(torch.export.load(folders[name] / "model.pt2"), "meta")

    tensors = [*program.state_dict.values(), *program.constants.values()]
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    assert "cpu" not in program.module().code


def mirrors_its_input(model):
    model.transform.register_forward_pre_hook(lambda _, inputs: ([inputs[0][0].flip(2)], None))


def squares_its_scores(model):
    model.register_forward_hook(
        lambda _, __, found: [{**each, "scores": each["scores"] ** 2} for each in found]
    )


def rounds_its_masks(model):
    model.register_forward_hook(
        lambda _, __, found: [{**each, "masks": each["masks"].round()} for each in found]
    )


def renames_a_class_that_no_example_has(model):
    model.roi_heads.box_predictor.cls_score.bias.data[3] = -30
    model.roi_heads.detections_per_img = 100
    model.register_forward_hook(
        lambda _, __, found: [{**each, "labels": each["labels"].clamp(max=2)} for each in found]
    )


def has_oblong_masks(model):
    model.roi_heads.mask_roi_pool.output_size = (7, 5)


def has_no_mask_head(model):
    model.roi_heads.mask_roi_pool = None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (mirrors_its_input, "hooks"),
        (squares_its_scores, "hooks"),
        (rounds_its_masks, "hooks"),
        (renames_a_class_that_no_example_has, "hooks"),
        (has_oblong_masks, "not square"),
        (has_no_mask_head, "mask head"),
    ],
)
def test_a_detector_that_is_not_torchvisions_is_refused(mask_rcnn, tmp_path, change, message):
    change(mask_rcnn)

    with pytest.raises(ExportError, match=message):
        export(mask_rcnn, EXAMPLES, tmp_path)


def test_a_float_tiff_keeps_its_values(predictors):
    gray = make_scene(3, (128, 128)).image.max(2).astype(np.float32) / 255

    assert_same(predictors["onnx"](Image.fromarray(gray)), predictors["onnx"](gray))
    with pytest.raises(ValueError, match="int32 values"):
        predictors["onnx"](Image.fromarray(np.int32(1000 * gray)))
