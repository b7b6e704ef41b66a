"""A loader that works wherever the model's class can be imported."""

import pickle


def load(name, path, device):
    return pickle.loads((path / "model.pickle").read_bytes())
