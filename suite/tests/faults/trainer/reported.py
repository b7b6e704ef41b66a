"""Faults that real frameworks have shipped."""

import numpy as np

from faults.trainer import fault
from toys.trainer import Toy


@fault("TRN-47", "first", "overflow")
class TakesTheFirstScoreUnchecked(Toy):
    """Lightning-AI/pytorch-lightning#2636"""

    def save_if_best(self, state, folder, loss):
        if state.best == np.inf or loss < state.best:
            state.best = loss
            self.write(folder / "best", self.encoded(state))
