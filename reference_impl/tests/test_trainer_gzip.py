"""A gzip file that is not whole never passes for a shorter one."""

import gzip
import re
import zlib

import pytest
import tensorflow as tf

from mlconform_fixtures.tfrecords import serialize, write_videos
from mlconform_fixtures.videos import make_videos
from mlconform_reference.trainer import DataError, list_checkpoints, run_experiment
from mlconform_reference.trainer.video import record_files
from trainer_runs import assert_same, video_config, weights

VIDEOS = make_videos(frames=2)


@pytest.fixture
def halves(tmp_path):
    return [write_videos(tmp_path / "half", part).read_bytes() for part in (VIDEOS[:4], VIDEOS[4:])]


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(record_files, "_BYTES_CHECKED_AT_START", 0)


def unfinished(content):
    packer = zlib.compressobj(wbits=31)
    return packer.compress(content) + packer.flush(zlib.Z_SYNC_FLUSH)


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


DAMAGES = {
    "between records": lambda first, second: unfinished(first),
    "no trailer": lambda first, second: gzip.compress(first)[:-8],
    "in the trailer": lambda first, second: gzip.compress(first)[:-1],
    "checksum": lambda first, second: flipped(gzip.compress(first), -6),
    "length": lambda first, second: flipped(gzip.compress(first), -3),
    "second member": lambda first, second: gzip.compress(first) + unfinished(second),
    "second header": lambda first, second: gzip.compress(first) + gzip.compress(second)[:5],
}


def records_of(path):
    dataset = record_files.RecordFiles([str(path)]).read(tf.constant(0, tf.int64))
    return list(dataset.as_numpy_iterator())


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_found_at_the_start_or_at_the_files_end(halves, tmp_path, request, damage):
    path = tmp_path / "videos"
    path.write_bytes(DAMAGES[damage](*halves))

    with pytest.raises(DataError, match=f"{re.escape(str(path))} is a gzip file that"):
        record_files.RecordFiles([str(path)])
    request.getfixturevalue("as_if_large")
    with pytest.raises(tf.errors.OpError, match=r"cut short|incorrect \w+ check"):
        records_of(path)


def test_whole_members_are_read_in_turn(halves, tmp_path, as_if_large):
    (tmp_path / "videos").write_bytes(b"".join(map(gzip.compress, halves)))

    assert records_of(tmp_path / "videos") == [serialize(video) for video in VIDEOS]


@pytest.mark.parametrize("budget", [0, 2**20])
def test_records_behind_an_empty_member_are_not_lost_unseen(halves, tmp_path, monkeypatch, budget):
    monkeypatch.setattr(record_files, "_BYTES_CHECKED_AT_START", budget)
    (tmp_path / "videos").write_bytes(b"".join(map(gzip.compress, [halves[0], b"", halves[0]])))

    with pytest.raises(tf.errors.OpError, match="empty gzip member"):
        records_of(tmp_path / "videos")


def test_a_large_file_is_unpacked_again_only_if_its_trailer_differs(
    tmp_path, as_if_large, monkeypatch
):
    content = write_videos(tmp_path / "plain", make_videos(frames=200)).read_bytes()
    (tmp_path / "whole").write_bytes(gzip.compress(content, 1))
    (tmp_path / "cut").write_bytes(unfinished(content))

    with pytest.raises(tf.errors.OpError, match="cut short"):
        records_of(tmp_path / "cut")
    monkeypatch.delattr(record_files, "_unpacked_length")
    assert len(records_of(tmp_path / "whole")) == 8


@pytest.mark.parametrize("names", [["cut.gz"], ["cut", "whole"]])
def test_a_gzip_file_without_a_byte_is_refused(tmp_path, names):
    (tmp_path / names[0]).touch()
    write_videos(tmp_path / "whole", VIDEOS, gzip=True)

    with pytest.raises(DataError, match=r"cut(\.gz)? has no bytes"):
        record_files.RecordFiles([str(tmp_path / name) for name in names])


def test_no_checkpoint_or_metric_depends_on_the_cut_of_a_large_file(halves, tmp_path, as_if_large):
    whole, cut = write_videos(tmp_path / "whole", VIDEOS, gzip=True), tmp_path / "cut"
    cut.write_bytes(unfinished(halves[0]))
    in_order = "task.train_data.shuffle_buffer_size=0,trainer.checkpoint_interval=1"
    named = r"cut cannot be read after 4 record\(s\): it is a gzip file that is cut short\.$"

    with pytest.raises(DataError, match=named):
        run_experiment(video_config(cut, None, in_order), "train", tmp_path / "model")
    with pytest.raises(DataError, match=named):
        run_experiment(video_config(cut), "eval", tmp_path / "model")

    assert list(list_checkpoints(tmp_path / "model")) == [1]
    config = video_config(whole, None, in_order, "trainer.train_steps=1")
    assert_same(
        weights(run_experiment(config, "eval", tmp_path / "model")),
        weights(run_experiment(config, "train", tmp_path / "sound")),
    )
