"""The runtime of a toy language model. It reads its file at the first call, and pads nothing."""

import numpy as np


def forward(table, inputs):
    logits = np.cumsum(table[inputs["tokens"]] * inputs["mask"][..., None], 1)
    return {"logits": logits, "next": logits[:, -1].argmax(1)}


def load(name, path, device):
    return lambda inputs: forward(np.load(path), inputs)
