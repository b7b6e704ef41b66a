"""The files that a collection goes on from: old ones, bad ones, and those that a kill leaves."""

import itertools
import json
import os
import signal
import struct

import pytest

from collector_jobs import STORED, start_python
from mlconform_reference.collector import (
    Best,
    BestTrajectories,
    CollectorError,
    Corpus,
    RewardStats,
    Stat,
    parse_example,
    write_tfrecords,
)
from mlconform_reference.collector.inlining.output_folder import OutputFolder

A, B = "7b0f64e147476f5e", "7f4d7ec0a2b0e7c0"


def test_stats_and_best_of_format_1_open():
    assert RewardStats.load(STORED / "out/stats.json") == {
        "a.c": {A: Stat(258, 258)},
        "b.c": {B: Stat(242, 243.8)},
    }
    assert BestTrajectories.load(STORED / "out/best.json") == {
        "a.c": {A: Best(258, (1, 0, 0, 0))},
        "b.c": {B: Best(251, (1, 1, 1))},
    }


def test_a_corpus_of_format_1_opens():
    corpus = Corpus(STORED / "corpus")

    assert corpus.modules == (("b.c", 2892), ("a.c", 2912))
    assert corpus.load("a.c").bitcode.startswith(b"BC\xc0\xde")
    assert corpus.load("a.c").arguments[:3] == ("-cc1", "-triple", "x86_64-pc-linux-gnu")


def test_a_round_of_format_1_opens_and_is_written_alike(tmp_path):
    content = rest = (STORED / "out/round-00001.tfrecord").read_bytes()
    records = []
    while rest:
        (length,) = struct.unpack_from("<Q", rest)
        records.append(rest[12 : 12 + length])
        rest = rest[16 + length :]

    (_, first), (context, second) = map(parse_example, records)
    write_tfrecords(tmp_path / "again", records)

    assert context == {"module": [b"b.c"], "key": [B.encode()], "cost": [251]}
    assert (first["action"], second["action"]) == ([[1], [0], [0], [0]], [[1], [1], [1]])
    assert (len(second), second["callee_users"]) == (40, [[1], [2], [2]])
    assert second["reward"] == [[pytest.approx(1 - 251.01 / 242.01)]] * 3
    assert (tmp_path / "again").read_bytes() == content


def stats(entries):
    return f'{{"format": 1, "kind": "reward stats", "modules": {{"a": {entries}}}}}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is damaged"),
        ("[]", "is not an object"),
        ('{"format": 2, "more": 1}', "has format 2"),
        ('{"format": 1, "kind": "best trajectories"}', "holds best trajectories"),
        ('{"format": 1, "kind": "reward stats", "module": {}}', "nearest valid key is 'modules'"),
        (stats('{}, "a": {}'), "the key 'a' twice"),
        (stats('{"k": {"default": NaN, "average": 1}}'), "in the module 'a', the cost nan"),
        (stats('{"k": {"default": 1}}'), "lacks 'average'"),
        (stats('{"k": {"default": 1, "average": 1, "averag": 2}}'), "'averag' is unknown"),
        (stats('{"k": {"default": 1, "average": "%s"}}' % ("9" * 100_000)), "the cost '999"),
        (stats("[" * 100_000 + "]" * 100_000), "nested beyond the 5 levels"),
        (stats(list(range(100_000))), "is not an object"),
        (json.dumps({"format": list(range(100_000))}), "has format"),
        (json.dumps({"kind": list(range(100_000))}), "holds"),
        (json.dumps({"images": list(range(300_000))}), "must start with one of the keys"),
    ],
    ids=lambda value: value[:70],
)
def test_a_bad_file_of_stats_is_named_briefly(tmp_path, text, message):
    (tmp_path / "stats.json").write_text(text)

    with pytest.raises(CollectorError, match=rf"stats\.json .*{message}") as caught:
        RewardStats.load(tmp_path / "stats.json")

    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize(
    "actions", ['""', "{}", "[NaN]", '["1"]', "[[1]]", f"[{10**400}]"], ids=len
)
def test_bad_actions_are_named(tmp_path, actions):
    entry = f'{{"a": {{"k": {{"cost": 1, "actions": {actions}}}}}}}'
    (tmp_path / "best").write_text(f'{{"format":1, "kind":"best trajectories", "modules":{entry}}}')

    with pytest.raises(CollectorError, match="in the module 'a'"):
        BestTrajectories.load(tmp_path / "best")


def test_stats_over_the_limit_are_refused(tmp_path):
    RewardStats().save(tmp_path / "stats")
    os.truncate(tmp_path / "stats", (4 << 30) + 1)

    with pytest.raises(CollectorError, match="over the limit of 4096 MiB"):
        RewardStats.load(tmp_path / "stats")


KILLED_WHILE_SAVING = """
import itertools, os, signal, sys
from pathlib import Path
from mlconform_reference.collector import Best, Stat
from mlconform_reference.collector.inlining.output_folder import OutputFolder

steps = itertools.count()
def kill_in_time(event, arguments):
    if event in ("os.rename", "os.rmdir") and next(steps) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

with OutputFolder(Path(sys.argv[1])) as output:
    for name in ("first", "second"):
        output.stats[name], output.best[name] = {"k": Stat(2, 1)}, {"k": Best(1, (0,))}
        output.save([name.encode()], sampled=[name])
        sys.addaudithook(kill_in_time)
"""


def test_a_kill_leaves_a_round_in_all_files_or_in_none(tmp_path):
    outcomes = []
    for step in itertools.count():
        folder = tmp_path / str(step)
        if not (status := start_python("-c", KILLED_WHILE_SAVING, folder, step).wait()):
            break
        assert status == -signal.SIGKILL
        if (folder / "round-00002.tfrecord").exists():
            assert "second" in RewardStats.load(folder / "stats.json")

        with OutputFolder(folder) as output:
            rounds = len(list(folder.glob("round-*.tfrecord")))
            due = {*("first", "second")[:rounds]}
            assert output.stats.keys() == output.best.keys() == output.sampled == due
            assert output.next_round == rounds + 1
        assert [path.name for path in folder.glob(".*")] == [".lock"]
        outcomes.append(rounds)

    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {1, 2}


def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path):
    def records():
        yield b"new"
        raise OSError(28, "No space left on device")

    with OutputFolder(tmp_path) as output:
        output.save([b"old"])
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        output.stats["a"] = {"k": Stat(2, 1)}

        with pytest.raises(CollectorError, match="No space left"):
            output.save(records())

    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
