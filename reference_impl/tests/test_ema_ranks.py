"""The runner and the average on two ranks."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch

from mlconform_reference import ema
from mlconform_reference.exporter.config import Model
from mlconform_reference.exporter.from_config import build_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, Path(__file__).with_name("ema_ranks.py"), folder]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(command, env=environment, check=True, timeout=600)
    return folder


@pytest.fixture
def seen(folder):
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]
    return lambda scenario: [rank[scenario] for rank in ranks]


@pytest.mark.parametrize("scenario", ["loader", "pipeline", "zero", "only rank 0 has the hook"])
def test_each_rank_resumes_with_its_own_generators_data_buffers_and_hooks(seen, scenario):
    first, second = seen(scenario)

    assert first["resumed"] == first["unbroken"]
    assert second["resumed"] == second["unbroken"]
    assert all(first["unbroken"][part] != second["unbroken"][part] for part in first["unbroken"])


def test_a_model_may_be_wrapped_after_the_runner_was_asked_for_its_rank(seen):
    assert seen("wrapped later") == [[0, 0], [0, 1]]


def test_replicas_are_stored_once(folder):
    (differences,) = torch.load(folder / "loader/epoch_4.pt", weights_only=True)["ranks"]

    names = {path[-1] for path, _ in differences if path[0] in ("model", "optimizer", "hooks")}

    assert names == {"1.running_mean", "1.running_var", "total"}


def test_a_new_rank_does_not_draw_what_the_first_one_does(seen):
    draws = [run["unbroken"]["draws"] for run in seen("loader")]

    assert [run["draws"] for run in seen("from one rank")] == [draws[0][2:4], draws[1][:2]]


@pytest.mark.parametrize(
    ("scenario", "message"),
    [("one resumes", "different epochs"), ("position of one rank", "positions of 1 rank")],
)
def test_a_resume_that_cannot_be_right_is_refused_on_every_rank(seen, scenario, message):
    assert [message in refusal for refusal in seen(scenario)] == [True, True]


def test_a_process_without_ddp_is_a_run_of_its_own(seen):
    assert seen("own folder") == ["epoch_1.pt"] * 2


def test_rank_0_alone_may_save_at_the_end_of_an_epoch_or_of_the_run(folder):
    names = "late.pt", "beside/epoch_1.pt", "after_run.pt", "after.pt"

    saved = [torch.load(folder / name) for name in names]

    assert [(each["step"], len(each["ranks"])) for each in saved] == [(2, 1)] * 4


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("early save", "Rank 0 saves alone"),
        ("uneven", "rank 0 has no batch left while rank 1 has"),
        ("other order", "had 0.weight where this one has 3.bias"),
        ("spectral norm", "needs the whole weight"),
        ("sharded later", "has changed since its average was made"),
    ],
)
def test_what_would_go_wrong_is_refused_on_every_rank(seen, scenario, message):
    assert [message in refusal for refusal in seen(scenario)] == [True, True], seen(scenario)


def test_surplus_batches_may_be_left_out(seen):
    assert seen("uneven, dropped") == seen("uneven, resumed") == [4, 4]


def test_the_runners_own_group_has_the_jobs_timeout(seen):
    assert seen("timeout") == [120, 120]


def test_fsdp1_is_refused_before_its_first_step(seen):
    assert [["is sharded" in text for text in rank] for rank in seen("fsdp1")] == [[True] * 2] * 2


@pytest.mark.parametrize(("name", "part"), [("ema", "ema"), (None, "live")])
def test_one_process_reads_whole_weights_from_shards(folder, seen, name, part):
    weights = ema.load_weights(ema.latest_checkpoint(folder / "fsdp"), name)

    assert {key: each.tolist() for key, each in weights.items()} == seen("fsdp2")[0][part]
    assert sorted(path.name for path in (folder / "fsdp").glob("epoch_*")) == ["epoch_2", "epoch_3"]


def test_a_sharded_average_loads_and_is_written_back_after_a_forward_pass(seen):
    assert seen("fsdp2, written back") == [each["ema"] for each in seen("fsdp2")]


@pytest.mark.parametrize("part", ["live", "ema"])
def test_the_exporter_builds_its_model_from_shards(folder, seen, part):
    config = Model(BUILDER="ema_ranks:network", CHECKPOINT=f"{folder}/fsdp/epoch_3", WEIGHTS=part)

    state = build_model(config).state_dict()

    assert {key: each.tolist() for key, each in state.items()} == seen("fsdp2")[0][part]


@pytest.fixture
def sharded(folder, tmp_path):
    return Path(shutil.copytree(folder / "fsdp/epoch_3", tmp_path / "copy"))


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata"])
@pytest.mark.parametrize("is_gone", [False, True])
def test_a_damaged_or_missing_shard_is_named(sharded, name, is_gone):
    (path,) = sharded.glob(f"shards-*/{name}")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink() if is_gone else path.write_bytes(content)

    with pytest.raises(ema.CheckpointError, match=name):
        ema.load_weights(sharded)


def test_the_shards_metadata_runs_no_code(sharded):
    class Touches:
        def __reduce__(self):
            return os.mkdir, (str(sharded / "touched"),)

    (path,) = sharded.glob("shards-*/.metadata")
    path.write_bytes(pickle.dumps(Touches()))
    content = torch.load(sharded / "runner.pt")
    content["shards"]["checksums"][".metadata"] = zlib.crc32(path.read_bytes())
    torch.save(content, sharded / "runner.pt")

    with pytest.raises(ema.CheckpointError, match="mkdir, which is not loaded"):
        ema.load_weights(sharded)
    assert not (sharded / "touched").exists()
