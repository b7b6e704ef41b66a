"""The toy script, with its model and its update under torch.compile."""

import os
import sys
from pathlib import Path

import torch

from toys.script import Toy


class Compiled(Toy):
    def wrapped(self):
        return torch.compile(self.model, fullgraph=True)

    @torch.compile
    def update(self):
        super().update()


os.environ["RANK"] = "0"
Compiled(Path(sys.argv[1])).main(None)
