"""The runtime of a toy sequence model in NumPy, with an operator for each kind of edge input."""

import numpy as np

WIDTH, BUCKETS, WEIGHTS = 8, 37, "weights.npy"


class Attention:
    """The operators, which the eager model and an artifact share."""

    def __init__(self, weights):
        self.weights = weights

    def read(self, array):
        return array

    def bucket(self, ids):
        return ids % BUCKETS

    def impute(self, x):
        return np.nan_to_num(x)

    def normalise(self, x):
        return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)

    def softmax(self, scores, mask):
        scores = np.where(mask, scores, -np.inf)
        powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-3e38))
        return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-30)

    def pool(self, x):
        return x.max(1, initial=-3e38)

    def argmax(self, x):
        return x.argmax(1) if x.shape[1] else np.zeros((len(x), WIDTH), int)

    def best(self, scores):
        return np.argsort(-scores, kind="stable")[..., :3]

    def round(self, x):
        return np.rint(x)

    def __call__(self, inputs):
        x, ids, mask = (self.read(inputs[name]) for name in ("x", "ids", "mask"))
        x = self.impute(x)
        hidden = x @ self.weights[:WIDTH] + self.weights[self.bucket(ids)]
        shares = self.softmax(hidden @ hidden.swapaxes(1, 2) / WIDTH, mask[:, None])
        return {
            "mixed": shares @ hidden,
            "directions": self.normalise(x),
            "peaks": self.pool(x),
            "places": self.argmax(x),
            "best": self.best(np.maximum(x, 0).sum(1)),
            "levels": self.round(x),
        }


class Artifact(Attention):
    def __init__(self, path):
        super().__init__(np.load(path / WEIGHTS))


def load(name, path, device):
    return Artifact(path)
