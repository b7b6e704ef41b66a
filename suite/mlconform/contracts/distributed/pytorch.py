"""The probe, its data and its optimiser in PyTorch, for adapters of frameworks that use it."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch._dynamo  # Every optimiser imports it, which would cost each forked rank a second.
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    get_worker_info,
)

from mlconform.checking import Arrays, Device
from mlconform.checking.torch_devices import devices_of, torch_device, why_no_gpu
from mlconform.contracts.distributed.job import MASKED, AdamW, Job, Rows
from mlconform.contracts.distributed.protocol import DistributedAdapter, Observer, Trained

__all__ = [
    "Probe",
    "TorchAdapter",
    "dataset",
    "device",
    "loader",
    "mean_loss",
    "optimizer",
    "scheduler",
    "shard",
    "targets",
    "trained",
    "validation_loss",
    "weights",
]

Batch = Mapping[str, Tensor]


class TorchAdapter(DistributedAdapter):
    """Knows how torch finds its GPUs and holds its memory."""

    def why_absent(self, device: Device) -> str | None:
        if device == "gpu" and self.device_count(device) < 2:
            return why_no_gpu() or "torch finds one CUDA device, and two ranks need two"
        return None

    def device_count(self, device: Device) -> int:
        return torch.cuda.device_count()

    def held_bytes(self) -> int:
        gc.collect()
        plain = (each for each in gc.get_objects() if type(each) in (Tensor, nn.Parameter))
        storages = (each.untyped_storage() for each in plain if each.layout == torch.strided)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class _Overflow(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor) -> Tensor:
        return weight.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        gradient[0, 0] = torch.inf
        return gradient


class _Branch(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, width))

    def forward(self, vectors: Tensor, overflows: bool) -> Tensor:
        weight = _Overflow.apply(self.weight) if overflows else self.weight
        return torch.tanh(vectors @ weight.T)


class Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.down(torch.tanh(self.up(vectors)))
        return result


class Probe(nn.Module):
    """On the CPU. `probe(**batch)` is the loss, summed over the batch's targets."""

    positions: Tensor

    def __init__(self, job: Job, observer: Observer) -> None:
        super().__init__()
        (vocabulary, width), hidden = (
            job.weights["output.weight"].shape,
            job.weights["block.up.bias"],
        )
        with torch.random.fork_rng(devices=[]):
            self.embedding = nn.Embedding(vocabulary, width)
            self.register_buffer("positions", torch.empty(job.weights["positions"].shape))
            self.gain = nn.Parameter(torch.empty(width), requires_grad=False)
            self.norm = nn.LayerNorm(width)
            self.block = Block(width, len(hidden))
            self.branch = _Branch(width)
            self.output = nn.Linear(width, vocabulary, bias=False)
        self.output.weight = self.embedding.weight
        self.load_state_dict({name: torch.tensor(each) for name, each in job.weights.items()})
        self._observer = observer

    def forward(
        self, input_ids: Tensor, labels: Tensor, uses_branch: Tensor, row: Tensor
    ) -> Tensor:
        trains, overflows = self.training and torch.is_grad_enabled(), False
        if trains:
            draw = float(torch.rand((), device=input_ids.device))
            overflows = self._observer.forward(row.tolist(), draw)
        vectors = (self.embedding(input_ids) + self.positions) * self.gain
        vectors = vectors + self.block(self.norm(vectors))
        if uses_branch.any():
            vectors = vectors + self.branch(vectors, overflows) * uses_branch[:, None, None]
        logits = self.output(vectors).flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")
        if trains:
            loss.register_hook(lambda gradient: self._observer.backward(float(gradient)))
        return loss.clone()  # A framework may divide it in place.


def device(job: Job) -> torch.device:
    """This rank's own."""
    return torch.device("cuda", job.rank) if job.device == "gpu" else torch_device(job.device)


def shard(probe: Probe, job: Job) -> Probe:
    """Apply torch's tensor parallelism and FSDP2 in place, as far as the layout has them."""
    shapes: dict[str, dict[str, int]] = {
        "fully_sharded": {"shard": job.ranks},
        "tensor_parallel": {"tensor": job.ranks},
        "hybrid_sharded": {"replicate": 2, "shard": 2},
        "sharded_tensor_parallel": {"shard": 2, "tensor": 2},
    }
    names, sizes = zip(*shapes[job.layout].items(), strict=True)
    mesh = init_device_mesh(device(job).type, sizes, mesh_dim_names=names)
    if "tensor" in names:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(probe.block, mesh["tensor"], plan)
    for module in (probe.block, probe) if "shard" in names else ():
        fsdp.fully_shard(module, mesh=mesh["shard"] if "tensor" in names else mesh)
    return probe


def targets(batch: Batch) -> Tensor:
    return (batch["labels"] != MASKED).sum()


def mean_loss(model: nn.Module, batch: Batch) -> Tensor:
    """Over this batch's targets, as `cross_entropy` has it by default."""
    loss: Tensor = model(**batch) / targets(batch)
    return loss


@torch.no_grad()
def validation_loss(model: nn.Module, job: Job) -> float:
    """What `Observer.averaged` takes."""
    assert job.validation
    batch = _Table(job.validation).columns
    return float(mean_loss(model, {name: each.to(device(job)) for name, each in batch.items()}))


class _Table(Dataset[Batch]):
    def __init__(self, rows: Rows) -> None:
        self.columns = {name: torch.tensor(column) for name, column in vars(rows).items()}
        self.columns["row"] = torch.arange(len(rows))

    def __len__(self) -> int:
        return len(self.columns["row"])

    def __getitem__(self, number: int) -> Batch:
        return {name: column[number] for name, column in self.columns.items()}


class _Stream(IterableDataset[Batch]):
    def __init__(self, table: _Table, numbers: range) -> None:
        self._table, self._numbers = table, numbers

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        own = self._numbers[worker.id :: worker.num_workers] if worker else self._numbers
        return (self._table[number] for number in own)


def dataset(job: Job, *, validation: bool = False) -> Dataset[Batch]:
    """All ranks' rows, for a framework that splits them. A stream splits among loader workers."""
    table = _Table(job.validation if validation and job.validation else job.train)
    return _Stream(table, range(len(table))) if job.stream and not validation else table


def loader(job: Job) -> DataLoader[Batch]:
    """This rank's training batches, by a `DistributedSampler` or from its share of the stream."""
    table = _Table(job.train)
    if job.stream:
        share = _Stream(table, range(job.data_rank, len(table), job.data_ranks))
        return DataLoader(share, job.batch_size, num_workers=job.loader_workers)
    shuffles, seed = job.shuffle_seed is not None, job.shuffle_seed or 0
    sampler = DistributedSampler[Batch](table, job.data_ranks, job.data_rank, shuffles, seed)
    return DataLoader(table, job.batch_size, sampler=sampler, num_workers=job.loader_workers)


def optimizer(job: Job, parameters: Iterable[Tensor], wrapper: Any = None) -> torch.optim.Optimizer:
    """For the trainable ones. `wrapper` is a class such as `ZeroRedundancyOptimizer`."""
    kind = torch.optim.AdamW if isinstance(job.optimizer, AdamW) else torch.optim.SGD
    trainable = [each for each in parameters if each.requires_grad]
    options = {"lr": job.rate, **vars(job.optimizer)}
    if job.tensor_ranks > 1:
        options["foreach"] = False  # Its kernels take no mix of plain and distributed tensors.
    return wrapper(trainable, kind, **options) if wrapper else kind(trainable, **options)


def scheduler(job: Job, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    """Constant for a job without a schedule."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: job.factor_at(update))


def weights(model: nn.Module) -> Arrays:
    """Those of the probe in `model`, whatever wraps it. Shards are gathered."""
    probe = next(module for module in model.modules() if isinstance(module, Probe))
    tensors = (*probe.named_parameters(remove_duplicate=False), *probe.named_buffers())
    with torch.no_grad():
        whole = {n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in tensors}
        return {name: each.detach().to("cpu", copy=True).numpy() for name, each in whole.items()}


def trained(model: nn.Module, **fields: Any) -> Trained:
    """The answer of a rank that has trained `model`, with any further fields of `Trained`."""
    return Trained(weights=weights(model), devices=devices_of(model.parameters()), **fields)
