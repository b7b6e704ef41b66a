"""The one call that must work before any check can mean something. It judges no value."""

from mlconform.adapter import Device
from mlconform.contracts.trainer.declared import check_declarations
from mlconform.contracts.trainer.harness import Trainer
from mlconform.contracts.trainer.problems import probe
from mlconform.contracts.trainer.protocol import TrainerAdapter


def smoke(adapter: TrainerAdapter, device: Device) -> None:
    check_declarations(adapter)
    with Trainer(adapter) as trainer:
        trainer.requires_placement = False
        trainer.train(probe(device, steps=1))
