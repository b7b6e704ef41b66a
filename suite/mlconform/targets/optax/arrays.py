"""JAX on the CPU, and its arrays as the suite takes them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mlconform.checking import Arrays

# JAX would take an accelerator by itself. This starts no back end, so a fork stays safe.
jax.config.update("jax_platforms", "cpu")


def to_numpy(arrays: Mapping[str, Any]) -> Arrays:
    return {
        name: np.array(each, np.float32 if each.dtype.name == "bfloat16" else None)
        for name, each in arrays.items()
    }


def devices_of(arrays: Mapping[str, Any]) -> set[str]:
    return {device.platform for each in arrays.values() for device in each.devices()}
