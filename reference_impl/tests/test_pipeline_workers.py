"""Worker processes compute what threads do, or refuse, whatever the program set at run time."""

import functools
import itertools
import os
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest

import mlconform_reference.pipeline as ds


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Write modules and import them."""

    def write(folder="code", **sources):
        root = tmp_path / folder
        for name, source in sources.items():
            file = root / f"{name.replace('_dot_', '/')}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(root)
        names = (name.replace("_dot_", ".").removesuffix(".__init__") for name in sources)
        return [import_module(name) for name in names]

    yield write
    for name, module in sys.modules.copy().items():
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def mapped(operation, rows=2, processes=True, callback=None, workers=1):
    dataset = ds.GeneratorDataset(range(rows), "x", shuffle=False)
    dataset = dataset.sync_wait("gate", callback=callback) if callback else dataset
    return dataset.map(operation, None, None, workers, python_multiprocessing=processes)


def values(items):
    return [item[0].tolist() for item in items]


SETTINGS = """
    import dataclasses, functools, logging, threading
    import numpy as np

    PLAIN = LATE = HIDDEN = DELETED = 1
    TABLE, ARRAY, LARGE = {"scale": [1]}, np.ones(2), np.ones(20_000)
    LOG, LOCK = logging.getLogger("settings"), threading.Lock()
    GUARDED = {"lock": threading.Lock(), "names": {"a", "b", "c"}}

    @dataclasses.dataclass
    class Config:
        scale: int = 1
        shared = 1

        class Inner:
            scale = 1

        def method(self): return 1

        @property
        def twice(self): return self.shared

    CONFIG = Config()

    def patched(): return 1
    def wrapped(): return 1
    def tagged(config=CONFIG): return tagged.scale, config.scale

    @functools.lru_cache
    def singleton(): return Config()

    def _pair():
        value = 1
        def get(): return value
        def put(new):
            nonlocal value
            value = new
        return get, put

    get, put = _pair()
"""

TRANSFORMS = """
    import importlib, os, string
    import helper, package, settings
    from settings import CONFIG, LOCK, LOG

    OWN = 1

    def read(row):
        import late
        with LOCK, settings.GUARDED["lock"]:
            LOG.debug("row")
        return [
            OWN, settings.PLAIN, late.SCALE, helper.scale(), package.inner.SCALE,
            importlib.import_module("by" + "name").SCALE, getattr(settings, "HID" + "DEN"),
            settings.ADDED, getattr(settings, "DELETED", OWN), settings.TABLE["scale"][0],
            settings.ARRAY[1], settings.LARGE[7], CONFIG.scale, CONFIG.twice, CONFIG.method(),
            settings.Config.Inner.scale, settings.patched(), settings.wrapped(),
            *settings.tagged(), settings.singleton().scale, settings.get(),
            int(os.environ["PIPELINE_SCALE"]), int(os.path.basename(os.getcwd())),
            len(string.whitespace),
        ]
"""

STEERING = """
    import functools, os, string
    import byname, late, package.inner, settings, transforms

    def steer(scale):
        transforms.OWN = settings.PLAIN = late.SCALE = settings.LATE = scale
        package.inner.SCALE = byname.SCALE = settings.HIDDEN = settings.ADDED = scale
        vars(settings).pop("DELETED", None)
        settings.TABLE["scale"][0] = settings.ARRAY[1] = settings.LARGE[7] = scale
        settings.CONFIG.scale = settings.Config.shared = settings.Config.Inner.scale = scale
        settings.Config.method = lambda self: scale
        settings.patched = lambda: scale
        settings.wrapped = functools.wraps(settings.wrapped)(lambda: scale)
        settings.tagged.scale = settings.singleton().scale = scale
        settings.put(scale)
        os.environ["PIPELINE_SCALE"] = str(scale)
        os.makedirs(f"../{scale}", exist_ok=True)
        os.chdir(f"../{scale}")
        string.whitespace = " " * scale
"""


@pytest.mark.parametrize(
    ("folder", "processes"), [("code", False), ("code", True), ("site-packages", True)]
)
def test_every_kind_of_state_arrives_at_the_start_after_an_update_and_between_epochs(
    modules, monkeypatch, tmp_path, folder, processes
):
    *_, transforms, steering = modules(
        folder,
        settings=SETTINGS,
        helper="import settings\ndef scale(): return settings.LATE",
        late="SCALE = 1",
        byname="SCALE = 1",
        package_dot___init__="",
        package_dot_inner="SCALE = 1",
        transforms=TRANSFORMS,
        steering=STEERING,
    )
    if folder == "site-packages":
        record = tmp_path / folder / "steering-1.dist-info"
        record.mkdir()
        (record / "direct_url.json").write_text("{}")
        (record / "RECORD").write_text("steering.py,,\n")
    monkeypatch.chdir(tmp_path / folder)
    monkeypatch.setenv("PIPELINE_SCALE", "1")
    monkeypatch.setattr("string.whitespace", " ")
    steering.steer(10)
    dataset = mapped(transforms.read, 3, processes, steering.steer, workers=2)

    seen = []
    with dataset.create_tuple_iterator() as iterator:
        for _ in range(2):
            for (row,) in iterator:
                seen.append(row.tolist())
                dataset.sync_update("gate", data=10 + len(seen))
            steering.steer(20)

    assert seen == [[scale] * 25 for scale in (10, 11, 12, 20, 14, 15)]


def test_an_operation_that_is_itself_a_patch_is_not_taken_for_the_original(modules):
    (transforms,) = modules(transforms="def scale(x): return x + 1")
    original = transforms.scale
    transforms.scale = functools.wraps(original)(lambda x: 10 * original(x))

    assert values(mapped(transforms.scale)) == [10, 20]


def test_a_sentinel_stays_itself(modules):
    (modes,) = modules(modes="SOFT, HARD = object(), object()\nMODE = SOFT")
    held = modes.MODE = modes.HARD

    assert values(mapped(lambda x: [held is modes.HARD, modes.MODE is held], 1)) == [[True, True]]


def test_a_module_that_only_a_worker_imports_sees_the_settings_and_the_search_path(
    modules, tmp_path, monkeypatch
):
    (settings,) = modules(settings="SCALE = 0")
    (tmp_path / "later").mkdir()
    (tmp_path / "later" / "plugin.py").write_text("from settings import SCALE")

    def read(row):
        return import_module("plugin").SCALE if os.getenv("PIPELINE_PLUGIN") else -1

    with mapped(read).create_tuple_iterator() as iterator:
        assert values(iterator) == [-1, -1]
        settings.SCALE = 10
        monkeypatch.syspath_prepend(tmp_path / "later")
        monkeypatch.setenv("PIPELINE_PLUGIN", "1")
        assert values(iterator) == [10, 10]


def test_a_change_reaches_the_workers_within_an_epoch_that_never_ends(modules):
    (transforms,) = modules(transforms="SCALE = 1\ndef scale(x): return SCALE")
    with iter(mapped(transforms.scale).repeat()) as iterator:
        next(iterator)

        transforms.SCALE = 10

        assert any(row == 10 for (row,) in itertools.islice(iterator, 50_000))


def test_a_cache_that_the_program_empties_is_emptied_in_the_workers(modules):
    (blur,) = modules(
        blur="""
            import functools

            SIGMA, _KERNEL, KERNELS, _MODEL = 1, None, {}, None

            @functools.lru_cache
            def kernel(size): return SIGMA

            def read(x):
                global _KERNEL, _MODEL
                _KERNEL, _MODEL = _KERNEL or SIGMA, _MODEL or SIGMA
                return [_KERNEL, KERNELS.setdefault(3, SIGMA), kernel(3), _MODEL]

            def set_sigma(sigma):
                global SIGMA, _KERNEL
                SIGMA, _KERNEL = sigma, None
                KERNELS.clear()
                kernel.cache_clear()
        """
    )
    dataset, seen = mapped(blur.read, 3, callback=blur.set_sigma), []

    for (row,) in dataset:
        seen.append(row.tolist())
        dataset.sync_update("gate", data=len(seen) + 1)

    assert seen == [[1, 1, 1, 1], [2, 2, 2, 1], [3, 3, 3, 1]]


def test_a_module_that_a_thread_of_the_operation_imports_has_its_state(modules):
    (settings,) = modules(settings="SCALE = 1")
    settings.SCALE = 10

    def read(row):
        with ThreadPoolExecutor() as pool:
            return pool.submit(import_module, "settings").result().SCALE

    assert values(mapped(read)) == [10, 10]


HANDLES = """
    import sqlite3, threading

    LOCK = UNUSED = _ON_DEMAND = None
    DATABASE = sqlite3.connect(":memory:", check_same_thread=False)
    OPTIONS = {"lock": threading.Lock(), "scale": 1}

    def lock(x):
        try:
            with LOCK:
                return 10
        except:
            return 1

    def database(x): return DATABASE.execute("select 1").fetchone()[0]
    def options(x): return OPTIONS["scale"]

    def on_demand(x):
        global _ON_DEMAND
        if _ON_DEMAND is None:
            _ON_DEMAND = threading.Lock()
        with _ON_DEMAND:
            return x

    def closure():
        def options(x):
            with OPTIONS["lock"]:
                return OPTIONS["scale"]
        return options
"""


@pytest.mark.parametrize("name", ["LOCK", "DATABASE", "OPTIONS"])
def test_a_value_set_at_run_time_that_cannot_be_copied_is_refused_by_name(modules, name):
    handles, _ = modules(
        handles=HANDLES,
        script="""
            import handles, sqlite3, threading
            handles.LOCK = threading.Lock()
            handles.DATABASE = sqlite3.connect(":memory:")
            handles.OPTIONS["scale"] = 10
        """,
    )

    with pytest.raises(ds.PipelineError, match=f"row 0. It uses handles.{name}, .*cannot pickle"):
        next(iter(mapped(getattr(handles, name.lower()))))


def test_one_that_is_unused_or_made_again_is_no_obstacle(modules):
    (handles,) = modules(handles=HANDLES)
    handles.UNUSED = threading.Lock()
    handles.on_demand(0)

    assert values(mapped([handles.database, handles.closure(), handles.on_demand])) == [1, 1]


def test_what_an_operation_holds_and_cannot_be_copied_is_named():
    guard = threading.Lock()

    with pytest.raises(ds.PipelineError, match="because of 'guard'"):
        list(mapped(lambda x: guard.locked()))


CHANGES = """
    import numpy as np

    SEEN, SQUARES, GENERATOR = [], {}, np.random.default_rng(0)

    def collect(x):
        SEEN.append(int(x))
        return x

    class Counter:
        calls = 0
        def __call__(self, x):
            self.calls += 1
            return self.calls

    class Cached:
        file = None
        def __call__(self, x):
            self.file = self.file or open(__file__)
            self.last_draw = GENERATOR.random()
            return SQUARES.setdefault(int(x), int(x) ** 2) + self.last_draw
"""


@pytest.mark.parametrize(
    ("operation", "name"),
    [(lambda module: module.collect, "changes.SEEN"), (lambda module: module.Counter(), "an attr")],
)
def test_state_that_builds_up_in_a_worker_is_refused(modules, operation, name):
    with pytest.raises(ds.PipelineError, match=f"row 0. Each call changes {name}"):
        next(iter(mapped(operation(*modules(changes=CHANGES)))))


def test_a_cache_is_allowed_and_a_modules_generator_is_seeded_for_each_row(modules):
    (changes,) = modules(changes=CHANGES)

    def read(workers):
        ds.config.set_seed(0)
        return values(mapped(changes.Cached(), 20, workers=workers))

    squares, draws = np.divmod(read(2), 1)

    assert squares.tolist() == [x**2 for x in range(20)]
    assert len(set(draws.round(9))) == 20
    assert read(1) == (squares + draws).tolist()


def test_an_update_copies_no_large_value_that_no_code_uses(modules):
    (transforms,) = modules(
        transforms="""
            import os, pathlib

            LOG = pathlib.Path(__file__).with_name("copies")

            class Large:
                def __reduce__(self):
                    with LOG.open("a") as log:
                        print(os.getpid(), file=log)
                    return bytes, (bytes(100_000),)

            UNUSED = Large()
            def same(x): return x
        """
    )
    dataset = mapped(transforms.same, 20, callback=bool)

    for _ in dataset:
        dataset.sync_update("gate")

    assert transforms.LOG.read_text().split().count(str(os.getpid())) == 1


def test_a_mapped_file_is_opened_again_and_not_copied(tmp_path):
    table = np.lib.format.open_memmap(tmp_path / "table.npy", "w+", np.int64, (3, 2), True)
    table[:] = [[1, 2], [3, 4], [5, 6]]

    rows = values(mapped(lambda x: [*table[x], table.filename is not None]))

    assert rows == [[1, 2, True], [3, 4, True]]
