import numpy as np

from faults.exporter import fault
from toys.blob_exporter import BlobExporter
from toys.blob_runtime import HEIGHT, Artifact


@fault("EXP-15")
class RoundsAConstant(Artifact):
    def read_weights(self, path):
        weights = super().read_weights(path)
        return weights | {"mean": np.round(weights["mean"], 2)}


@fault("EXP-15")
class DropsTheMasks(Artifact):
    def __call__(self, inputs):
        return {name: each for name, each in super().__call__(inputs).items() if name != "masks"}


@fault("EXP-16", "lengths")
class FiltersTheScoresAlone(Artifact):
    def __call__(self, inputs):
        found = super().__call__(inputs)
        return found | {"scores": found["scores"][:3]}


@fault("EXP-16", "aligned")
class LeavesTheMasksUnsorted(Artifact):
    def __call__(self, inputs):
        found = super().__call__(inputs)
        return found | {"masks": found["masks"][np.argsort(found["boxes"][:, 0])]}


@fault("EXP-16", "aligned")
class SortsTheClassesByThemselves(Artifact):
    def __call__(self, inputs):
        found = super().__call__(inputs)
        return found | {"classes": np.sort(found["classes"])}


@fault("EXP-17")
class ReturnsFlatEmptyArrays(Artifact):
    def __call__(self, inputs):
        found = super().__call__(inputs)
        return found if len(found["scores"]) else {name: np.array([]) for name in found}


@fault("EXP-17")
@fault("EXP-18", "none", "no-proposals")
class KeepsItsPlaceholderBox(Artifact):
    def propose(self, image):
        return boxes if len(boxes := super().propose(image)) else np.array([[0, 0, 4, 4]])


@fault("EXP-18", "one")
class SqueezesTheMasks(Artifact):
    def paste(self, masks, boxes, frame):
        return super().paste(masks, boxes, frame).squeeze()


@fault("EXP-18", "more", "cap")
class UnrollsTheExamplesCount(Artifact):
    cap = 3


@fault("EXP-18", "one", "several")
class PadsToTheExamplesCount(Artifact):
    def propose(self, image):
        boxes = super().propose(image)
        return np.resize(boxes, (max(len(boxes), 3), 4))


@fault("EXP-18", "cap")
class CapsBeforeItSorts(Artifact):
    def propose(self, image):
        return super().propose(image)[: self.cap]


@fault("EXP-19", "sweep")
class RoundsTheWidthDown(Artifact):
    def input_size(self, height, width):
        return HEIGHT, width * HEIGHT // height


@fault("EXP-19", "outside")
class CropsToItsLargestSize(Artifact):
    def validate(self, image):
        return super().validate(image)[:, :64, :128]


@fault("EXP-21")
class CentresOverTheBatch(BlobExporter):
    def run_batch(self, predictor, rows):
        shift = np.mean([row["image"] for row in rows])
        return [predictor({"image": row["image"] - row["image"].mean() + shift}) for row in rows]


@fault("EXP-21")
class UnrollsTheBatch(BlobExporter):
    def run_batch(self, predictor, rows):
        return super().run_batch(predictor, rows[:1])


@fault("EXP-22", "repeats")
class UpdatesItsRunningMean(Artifact):
    def validate(self, image):
        self.weights["mean"] += 0.1 * (image.mean((1, 2)) - self.weights["mean"])
        return super().validate(image)


@fault("EXP-22", "inputs")
class ClipsInPlace(Artifact):
    def validate(self, image):
        return np.clip(image, 0.01, 1, out=image)


@fault("EXP-23", "dtype")
class CastsAnything(Artifact):
    def validate(self, image):
        return super().validate(image.astype(np.float32))


@fault("EXP-23", "rank")
class ReshapesAnything(Artifact):
    def validate(self, image):
        return super().validate(image.reshape(-1, *image.shape[-2:]))


@fault("EXP-23", "channels")
class TakesTheFirstThreeChannels(Artifact):
    def validate(self, image):
        return super().validate(image[:3])


@fault("EXP-24", "boxes")
class LeavesBoxesInTheResizedFrame(Artifact):
    def to_frame(self, boxes, size, frame):
        return boxes


@fault("EXP-24", "masks")
class LeavesMasksInTheResizedFrame(Artifact):
    def paste(self, masks, boxes, frame):
        return super().paste(masks, boxes * HEIGHT / frame[0], self.input_size(*frame))


@fault("EXP-24", "masks")
class PastesAtTheResizedBoxes(Artifact):
    def paste(self, masks, boxes, frame):
        return super().paste(masks, boxes * HEIGHT / frame[0], frame)


@fault("EXP-25")
class GivesWidthAndHeight(Artifact):
    def torchvision(self, image):
        return super().torchvision(image) | {"size": np.array(image.shape[:0:-1])}


@fault("EXP-25")
class CountsTheBackground(Artifact):
    def torchvision(self, image):
        found = super().torchvision(image)
        return found | {"classes": found["classes"] + 1}


@fault("EXP-25")
@fault("EXP-26", "signature")
class GivesLogitsForMasks(Artifact):
    def detect(self, image, size):
        found = super().detect(image, size)
        return found | {"masks": np.log(found["masks"] / (1 - found["masks"]))}


@fault("EXP-26", "signature")
class GivesIntegerClasses(Artifact):
    def caffe2(self, data, info):
        return self.detect(data[0], info[0, :2])


@fault("EXP-26", "clipping")
class ClipsToTheTensor(Artifact):
    def caffe2(self, data, info):
        return super().caffe2(data, np.array([data.shape[2:]]))


@fault("EXP-27")
@fault("EXP-33")
class TakesTheFirstDetectionsChannel(Artifact):
    def torchvision(self, image):
        found = self.detect(image, image.shape[1:])
        return super().torchvision(image) | {"masks": found["masks"][:, found["classes"][:1]]}


@fault("EXP-25")
class BakesTheSizeIn(Artifact):
    def torchvision(self, image):
        return super().torchvision(image) | {"size": np.array([32, 96])}


@fault("EXP-22", "repeats")
class KeepsItsLargestBuffer(Artifact):
    tallest = 0

    def input_size(self, height, width):
        self.tallest = max(self.tallest, height)
        return super().input_size(self.tallest, width)


@fault("EXP-19", "sweep")
@fault("EXP-29", "quality")
class HasNoMasksInInt8(Artifact):
    def paste(self, masks, boxes, frame):
        return super().paste(masks, boxes, frame if self.info["step"] == 1 else (0, 0))
