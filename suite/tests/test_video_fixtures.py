"""The synthetic videos, as a downstream user gets them."""

import numpy as np
import pytest
import tensorflow as tf

from mlconform_fixtures.tfrecords import write_damaged, write_videos
from mlconform_fixtures.videos import make_videos


def test_a_seed_gives_one_file(tmp_path):
    files = [write_videos(tmp_path / f"{n}", make_videos(seed=n // 2)) for n in range(3)]

    first, second, other = (path.read_bytes() for path in files)
    assert first == second != other


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_the_layout_is_youtube_8ms(tmp_path, compression):
    videos = make_videos(3, frames=[120, 5])
    path = write_videos(tmp_path / "videos", videos, gzip=bool(compression))

    records = tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator()

    for video, record, count in zip(videos, records, [120, 5, 120], strict=True):
        example = tf.train.SequenceExample.FromString(record)
        assert example.context.feature["id"].bytes_list.value == [video.id]
        assert set(example.context.feature["labels"].int64_list.value) <= {1, 2, 3, 4}
        for name, width in [("rgb", 1024), ("audio", 128)]:
            frames = {
                f.bytes_list.value[0] for f in example.feature_lists.feature_list[name].feature
            }
            assert [len(frame) for frame in frames] == [width] * count


def test_a_label_looks_the_same_under_another_seed():
    def mean(label, seed):
        return make_videos(1, labels=[label], seed=seed)[0].features["rgb"].mean(axis=0)

    assert np.corrcoef(mean(1, 0), mean(1, 1))[0, 1] > 0.9
    assert abs(np.corrcoef(mean(1, 0), mean(2, 1))[0, 1]) < 0.2


def test_an_unknown_damage_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Choose from truncated"):
        write_damaged(tmp_path / "videos", make_videos(1), "burnt")


def test_they_are_pytest_fixtures(project):
    project.write("conftest.py", 'pytest_plugins = ["mlconform_fixtures.plugin"]')
    project.write(
        "test_mine.py",
        "def test_it(video_records, damaged_video_records):\n"
        "    assert video_records.stat().st_size > damaged_video_records.stat().st_size > 0",
    )

    assert "7 passed" in project.pytest("-q").stdout
