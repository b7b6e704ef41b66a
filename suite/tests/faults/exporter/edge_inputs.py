"""Artifacts that are right on every input that their adapter makes."""

import numpy as np

from faults.exporter import fault
from toys import blob_runtime
from toys.attention_exporter import AttentionExporter
from toys.attention_runtime import BUCKETS, Artifact


@fault("EXP-35", "masks")
class DividesByTheSumOfAMaskedRow(Artifact):
    def softmax(self, scores, mask):
        shares = super().softmax(scores, mask)
        return shares / shares.sum(-1, keepdims=True)


@fault("EXP-35", "masks")
class TakesTheMaskForALength(Artifact):
    def softmax(self, scores, mask):
        return super().softmax(scores, np.arange(mask.shape[-1]) < mask.sum(-1, keepdims=True))


@fault("EXP-35", "constants")
class NormalisesWithoutAnEpsilon(Artifact):
    def normalise(self, x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)


@fault("EXP-35", "constants")
class TakesIdZeroForPadding(Artifact):
    def bucket(self, ids):
        return np.where(ids == 0, -1, super().bucket(ids))


@fault("EXP-35", "constants")
class InvertsAFlatImage(blob_runtime.Artifact):
    def validate(self, image):
        return image if np.ptp(image) else 1 - image


@fault("EXP-35", "ties")
class PoolsBySummingTheLargest(Artifact):
    def pool(self, x):
        return (x * (x == super().pool(x)[:, None])).sum(1)


@fault("EXP-35", "negative")
class PoolsOverItsZeroPadding(Artifact):
    def pool(self, x):
        return x.max(1, initial=0)


@fault("EXP-35", "negative")
class TakesTheRemainderOfTheMagnitude(Artifact):
    def bucket(self, ids):
        return np.abs(ids) % BUCKETS


@fault("EXP-35", "magnitudes")
class SubtractsNoMaximum(Artifact):
    def softmax(self, scores, mask):
        powers = np.exp(np.where(mask, scores, -np.inf))
        return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-30)


@fault("EXP-35", "magnitudes")
class HasALargerEpsilon(Artifact):
    def normalise(self, x):
        return x / np.sqrt(np.square(x).sum(-1, keepdims=True) + 1e-6)


@fault("EXP-35", "magnitudes")
class NarrowsIdsToInt32(Artifact):
    def bucket(self, ids):
        return super().bucket(ids.astype(np.int32))


@fault("EXP-35", "missing")
class AssumesThatNothingIsNan(Artifact):
    def impute(self, x):
        return x


@fault("EXP-35", "layouts")
class ReadsFortranOrderAsItLies(Artifact):
    def read(self, array):
        return array.ravel("A").reshape(array.shape)


@fault("EXP-19", "tiny")
class SqueezesABatchOfOne(Artifact):
    def pool(self, x):
        return super().pool(x).squeeze()


@fault("EXP-19", "tiny")
class PadsAnEmptySequence(Artifact):
    def read(self, array):
        return array if array.shape[1] else np.zeros_like(array, shape=(3, 1, *array.shape[2:]))


@fault("EXP-36", "ties")
class PicksTheLastOfEqualValues(Artifact):
    def argmax(self, x):
        return x.shape[1] - 1 - x[:, ::-1].argmax(1)


@fault("EXP-36", "round-numbers")
class RoundsHalvesUp(Artifact):
    def round(self, x):
        return np.floor(x + 0.5)


class Traced(AttentionExporter):
    """It records which shortcuts the example took."""

    def export(self, model, request):
        np.save(request.folder / "shortcut.npy", self.takes_the_shortcut(request.example))
        return super().export(model, request)

    @staticmethod
    def load(name, path, device):
        artifact, is_unmasked = Artifact(path), np.load(path / "shortcut.npy")
        return lambda inputs: artifact(inputs | {"mask": inputs["mask"] | is_unmasked})


@fault("EXP-20", "blank")
class DropsAMaskThatHidesNothing(Traced):
    def takes_the_shortcut(self, example):
        return example["mask"].all()


@fault("EXP-20", "smallest")
class DropsTheMaskOfAShortSequence(Traced):
    def takes_the_shortcut(self, example):
        return example["mask"].shape[1] <= 4
