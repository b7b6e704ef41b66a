"""The probe, its data and its optimiser in PyTorch, for adapters of frameworks that use it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, TensorDataset

from mlconform.checking import Arrays
from mlconform.contracts.trainer.job import Adam, Examples, Job

# Since torch 2, every optimiser imports it, which would cost each forked process a second.
with contextlib.suppress(ImportError):
    import torch._dynamo

__all__ = ["Probe", "dataset", "optimizer", "scheduler", "weights"]


class Probe(nn.Module):
    """The job's linear model or token model, on the CPU. `probe(inputs)` is the logits."""

    positions: Tensor

    def __init__(self, job: Job) -> None:
        super().__init__()
        initial = {name: torch.tensor(values) for name, values in job.weights.items()}
        self.has_tokens = job.model == "tokens"
        if self.has_tokens:
            self.embedding = nn.Embedding(job.classes, job.features, _weight=initial["embedding"])
            self.register_buffer("positions", initial["positions"])
            self.output = nn.Linear(job.features, job.classes)
            self.output.weight = self.embedding.weight
            self.output.bias = nn.Parameter(initial["bias"])
        else:
            self.dropout = nn.Dropout(job.dropout)
            self.kernel, self.bias = nn.Parameter(initial["kernel"]), nn.Parameter(initial["bias"])

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = (
            self.output(self.embedding(inputs) + self.positions)
            if self.has_tokens
            else self.dropout(inputs) @ self.kernel + self.bias
        )
        return logits

    def loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        """With `reduction="none"`, it has the shape of `labels`, and can be masked."""
        if self.has_tokens:
            return nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction=reduction)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction=reduction)


class _Stream(IterableDataset[Any]):
    def __init__(self, rows: TensorDataset) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Any]:
        return (self._rows[number] for number in range(len(self._rows)))


def dataset(job: Job, examples: Examples, *, masks: bool = False) -> Any:
    """Rows of inputs, labels and, if asked, masks. For `job.iterable` it has no length."""
    columns = (examples.inputs, examples.labels, examples.mask)[: 2 + masks]
    rows = TensorDataset(*map(torch.tensor, columns))
    return _Stream(rows) if job.iterable else rows


def optimizer(job: Job, model: nn.Module) -> torch.optim.Optimizer:
    """With `job.l2` or `job.weight_decay` on all but the bias, which has its own rate."""
    rule, (matrix, bias) = job.optimizer, model.parameters()
    groups: list[dict[str, Any]] = [
        {"params": [matrix], "weight_decay": job.l2 or job.weight_decay},
        {"params": [bias], "weight_decay": 0.0, "lr": job.rate * job.bias_factor},
    ]
    if not isinstance(rule, Adam):
        return torch.optim.SGD(groups, job.rate, rule.momentum)
    adam = torch.optim.AdamW if job.weight_decay else torch.optim.Adam
    return adam(groups, job.rate, (rule.beta_1, rule.beta_2), rule.epsilon)


def scheduler(job: Job, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LambdaLR:
    """For one step per update. It is constant for a job without a schedule or a warm-up."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: job.rate_at(step) / job.rate)


def weights(state: Mapping[str, Tensor]) -> Arrays:
    """By the job's names, from the `state_dict()` of a probe or of a module that holds one."""
    names = {key: key.removesuffix(".weight").rpartition(".")[2] for key in state}
    return {
        name.replace("output", "embedding"): state[key].detach().to("cpu", copy=True).numpy()
        for key, name in sorted(names.items(), key=lambda each: each[1] != "output")
    }
