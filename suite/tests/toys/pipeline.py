"""A small, correct pipeline that shares nothing with the reference. Each step can be overridden."""

import contextlib
import itertools
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mlconform.contracts.pipeline import (
    Batch,
    Gate,
    Pipeline,
    PipelineAdapter,
    Reader,
    Shuffle,
    Table,
)
from mlconform.core.spec import specs

STALL = "the gate got no update"


class Credit:
    """The rows that may still pass one gate."""

    def __init__(self, gate, recipe):
        self.size, self.timeout = recipe.find(Batch).size, recipe.timeout
        self.window = gate.num_batch
        self.changed = threading.Condition()
        self.reset()

    def reset(self):
        self.rows = self.window * self.size

    def add(self, rows):
        with self.changed:
            self.rows += rows
            self.changed.notify_all()

    def release(self, batches):
        self.add((batches or self.window) * self.size)

    def open(self):
        self.add(10**9)

    def spend(self):
        with self.changed:
            if not self.changed.wait_for(lambda: self.rows > 0, self.timeout):
                self.time_out()
            self.rows -= 1

    def time_out(self):
        raise TimeoutError(STALL)


class Loader:
    """One iterator. Each stage is a method of its name, from rows to rows."""

    prefetch = 4

    def __init__(self, toy):
        self.toy, self.recipe = toy, toy.recipe
        self.epoch = self.delivered = 0
        self.items = None
        self.closed = False
        self.credits = {gate.name: toy.new_credit(gate) for gate in toy.gates.values()}

    def random(self, *purpose):
        return np.random.default_rng([self.recipe.seed, self.epoch, *purpose])

    def source(self):
        source = self.recipe.source
        if isinstance(source, Table):
            return (source.rows[index] for index in range(len(source.rows)))
        return source.rows()

    def skip(self, rows, stage):
        return itertools.islice(rows, stage.count, None)

    def shard(self, rows, stage):
        return itertools.islice(rows, stage.index, None, stage.count)

    def shuffle(self, rows, stage):
        random, buffer = self.random(), []
        for row in rows:
            buffer.append(row)
            if len(buffer) == stage.buffer:
                yield buffer.pop(random.integers(len(buffer)))
        yield from self.drain(buffer, random)

    def drain(self, buffer, random):
        return (buffer[index] for index in random.permutation(len(buffer)))

    def map(self, rows, stage):
        if stage.workers == 1:
            return (self.apply(stage, row) for row in rows)
        return self.map_on_workers(rows, stage)

    def apply(self, stage, row):
        return stage.apply(row)

    def map_on_workers(self, rows, stage):
        with ThreadPoolExecutor(stage.workers) as pool:
            futures = (pool.submit(self.apply, stage, row) for row in rows)
            for future in self.ahead(futures, 8):
                yield future.result()

    def randommap(self, rows, stage):
        random = self.random(1)
        return (row | {stage.column: np.array(random.random())} for row in rows)

    def filter(self, rows, stage):
        for row in rows:
            if stage.predicate(*(row[name] for name in stage.columns)):
                yield row
            else:
                self.refund(1)

    def refund(self, rows):
        for credit in self.credits.values():
            credit.add(rows)

    def gate(self, rows, stage):
        for row in rows:
            self.credits[stage.name].spend()
            yield row

    def batch(self, rows, stage):
        while group := list(itertools.islice(rows, max(stage.size, 0))):
            if len(group) == stage.size or self.keeps(group, stage):
                yield {name: self.stack([row[name] for row in group]) for name in group[0]}

    def keeps(self, remainder, stage):
        return not stage.drop_remainder

    def stack(self, arrays):
        return np.stack(arrays)

    def stages(self):
        return self.recipe.stages

    def rows(self):
        rows = (dict(zip(self.recipe.names, row, strict=True)) for row in self.source())
        for stage in self.stages():
            rows = getattr(self, type(stage).__name__.lower())(rows, stage)
        return itertools.islice(rows, self.delivered, None)

    def ahead(self, items, size):
        ready, end = queue.Queue(size), object()

        def entries():
            try:
                yield from ((item, None) for item in items)
                yield end, None
            except Exception as error:
                yield end, self.pass_on(error)

        def fill():
            for entry in entries():
                while not self.closed:
                    with contextlib.suppress(queue.Full):
                        ready.put(entry, timeout=0.05)
                        break
                else:
                    # Wake whoever reads, whether or not the queue is full.
                    with contextlib.suppress(queue.Empty):
                        ready.get_nowait()
                    ready.put((end, None))
                    return

        threading.Thread(target=fill, daemon=True).start()
        while (entry := ready.get())[0] is not end:
            yield entry[0]
        if entry[1]:
            raise entry[1]

    def pass_on(self, error):
        return error

    def read(self):
        if self.items is None:
            self.items = self.ahead(self.rows(), self.prefetch) if self.prefetch else self.rows()
        item = next(self.items, None)
        self.delivered += 1
        if item is None:
            self.epoch, self.delivered, self.items = self.epoch + 1, 0, None
            self.renew_credits()
        return item

    def renew_credits(self):
        for credit in self.credits.values():
            credit.reset()

    def state(self):
        return {"epoch": self.epoch, "delivered": self.delivered}

    def restore(self, state):
        self.epoch, self.delivered = state["epoch"], state["delivered"]
        for credit in self.credits.values():
            credit.add(self.delivered * credit.size)  # The skipped rows pass the gates again.

    def close(self):
        self.closed, self.items = True, None
        for credit in self.credits.values():
            credit.open()

    def dropped(self):
        self.close()


class ToyReader(Reader):
    def __init__(self, loader):
        self.loader = loader

    def read(self):
        return self.loader.read()

    def close(self):
        self.loader.close()

    def save(self, folder):
        (folder / "state").write_text(json.dumps(self.loader.state()))

    def load(self, folder):
        self.loader.restore(json.loads((folder / "state").read_text()))

    def __del__(self):
        self.loader.dropped()


class Toy(Pipeline):
    def __init__(self, recipe, adapter):
        self.recipe, self.adapter = recipe, adapter
        self.gates = {stage.name: stage for stage in recipe.stages if isinstance(stage, Gate)}
        self.loaders = []
        for position, stage in enumerate(recipe.stages):
            if self.is_refused(stage, recipe.stages[:position]):
                raise ValueError(f"refused: {stage}")

    def is_refused(self, stage, before):
        names = [gate.name for gate in before if isinstance(gate, Gate)]
        return (
            (isinstance(stage, Shuffle) and bool(names))
            or (isinstance(stage, Gate) and stage.name in names)
            or (isinstance(stage, Batch) and stage.size < 1)
        )

    def new_credit(self, gate):
        return self.adapter.credit(gate, self.recipe)

    def iterate(self, epochs):
        self.loaders.append(self.adapter.loader(self))
        return ToyReader(self.loaders[-1])

    def update(self, name, num_batch, data):
        self.validate(name, num_batch)
        self.call_back(name, data)
        self.release(name, num_batch)

    def validate(self, name, num_batch):
        if name not in self.gates or (num_batch is not None and num_batch < 1):
            raise ValueError(f"refused: {name}, {num_batch}")

    def call_back(self, name, data):
        if callback := self.gates[name].callback:
            callback(data)

    def release(self, name, num_batch):
        for loader in self.loaders:
            loader.credits[name].release(num_batch)


class Threaded(PipelineAdapter):
    capabilities = specs()["pipeline"].capabilities.keys() - {"processes"}
    toy, loader, credit = Toy, Loader, Credit

    def build(self, recipe):
        return self.toy(recipe, self)


def with_parts(*parts, base=Threaded, **declarations):
    """An adapter that uses these subclasses of Toy, Loader or Credit."""
    roles = {"toy": Toy, "loader": Loader, "credit": Credit}
    chosen = {role: part for part in parts for role in roles if issubclass(part, roles[role])}
    return type(parts[0].__name__ if parts else "Declared", (base,), chosen | declarations)
