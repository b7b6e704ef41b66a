"""What both adapters give the `Trainer`."""

from typing import Any

from torch import nn
from torch.utils.data import SequentialSampler
from transformers import PretrainedConfig, PreTrainedModel, Trainer


class Model(PreTrainedModel):
    """A subclass defines `forward`."""

    def __init__(self, probe: nn.Module) -> None:
        is_tied = hasattr(probe, "embedding")
        super().__init__(PretrainedConfig(tie_word_embeddings=is_tied))
        self.probe: Any = probe
        if is_tied:
            self._tied_weights_keys = {"probe.output.weight": "probe.embedding.weight"}
        self.post_init()

    def _init_weights(self, module: object) -> None:
        """The probe has the job's."""


class InOrder(Trainer):
    """Only the newest releases have a setting for this."""

    def _get_train_sampler(self, *arguments: Any) -> SequentialSampler:
        return SequentialSampler(self.train_dataset)
