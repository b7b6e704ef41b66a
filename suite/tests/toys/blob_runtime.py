"""The runtime of a toy framework in NumPy, whose detector finds bright blobs in a row."""

import json

import numpy as np

CLASSES, SIDE, CAP, HEIGHT = 3, 4, 5, 32
MANIFEST, WEIGHTS = "predictor_info.json", "weights.npz"
MARGIN = np.array([-2, -2, 2, 2])
ORDER = {
    "torchvision": ["boxes", "classes", "masks", "scores", "size"],
    "caffe2": ["boxes", "scores", "classes", "masks"],
}


def resized(planes, height, width):
    rows, columns = (
        (np.arange(new) + 0.5) * old // new
        for new, old in zip((height, width), planes.shape[-2:], strict=True)
    )
    return planes[..., rows.astype(int)[:, None], columns.astype(int)]


class Detector:
    """The operators, which the eager model and an artifact share."""

    cap = CAP

    def __init__(self, weights):
        self.weights = weights

    def validate(self, image):
        if image.dtype != np.float32 or image.ndim != 3 or len(image) != 3:
            raise ValueError(f"not an image: {image.dtype} {image.shape}")
        return image

    def propose(self, image):
        lit = image.max(0) > 0.5
        edges = np.flatnonzero(np.diff(lit.any(0), prepend=False, append=False)).reshape(-1, 2)
        rows = [np.flatnonzero(lit[:, left:right].any(1)) for left, right in edges]
        boxes = [(x1, y[0], x2, y[-1] + 1) for (x1, x2), y in zip(edges, rows, strict=True)]
        return np.array(boxes, int).reshape(-1, 4)

    def detect(self, image, size):
        boxes = self.propose(image)
        patches = [resized(image[:, y1:y2, x1:x2], SIDE, SIDE) for x1, y1, x2, y2 in boxes]
        centred = np.reshape(patches, (-1, 3, SIDE, SIDE)) - self.weights["mean"][:, None, None]
        masks = 1 / (1 + np.exp(-np.einsum("kc,nchw->nkhw", self.weights["head"], centred)))
        scores = masks.mean((2, 3))
        best = np.argsort(-scores.max(1))[: self.cap]
        return {
            "boxes": (boxes + MARGIN).clip(0, [*size[::-1]] * 2)[best].astype(np.float32),
            "classes": scores.argmax(1)[best],
            "scores": scores.max(1)[best].astype(np.float32),
            "masks": masks[best].astype(np.float32),
        }

    def own_masks(self, found):
        return found["masks"][np.arange(len(found["masks"])), found["classes"]]

    def input_size(self, height, width):
        return HEIGHT, round(width * HEIGHT / height)

    def to_frame(self, boxes, size, frame):
        return (boxes * np.tile(np.divide(frame, size)[::-1], 2)).astype(np.float32)

    def paste(self, masks, boxes, frame):
        pasted = np.zeros((len(masks), *frame), np.float32)
        for canvas, mask, (x1, y1, x2, y2) in zip(pasted, masks, boxes.astype(int), strict=True):
            window = canvas[y1:y2, x1:x2]
            window[:] = resized(mask, *window.shape)
        return pasted

    def __call__(self, inputs):
        image = self.validate(inputs["image"])
        size, frame = self.input_size(*image.shape[1:]), image.shape[1:]
        found = self.detect(resized(image, *size), size)
        boxes = self.to_frame(found["boxes"], size, frame)
        return found | {"boxes": boxes, "masks": self.paste(self.own_masks(found), boxes, frame)}


class Artifact(Detector):
    def __init__(self, path, device="cpu"):
        self.device = device
        self.info = self.read_info(path)
        stored = self.read_weights(path)
        super().__init__(stored | {"head": stored["head"] * self.info["step"]})

    def read_info(self, path):
        return json.loads((path / MANIFEST).read_text())

    def read_weights(self, path):
        with (path / WEIGHTS).open("rb") as file:
            return dict(np.load(file))

    def torchvision(self, image):
        found = self.detect(image, image.shape[1:])
        return found | {"masks": self.own_masks(found)[:, None], "size": np.array(image.shape[1:])}

    def caffe2(self, data, info):
        found = self.detect(data[0], info[0, :2])
        return found | {"classes": found["classes"].astype(np.float32)}

    def raw(self, arrays):
        named = getattr(self, self.info["style"])(*arrays)
        return [named[name] for name in ORDER[self.info["style"]]]


def load(name, path, device):
    return Artifact(path, device)
