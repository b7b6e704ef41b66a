from mlconform_fixtures.plugin import (
    c_sources,
    damaged_video_records,
    dummy_corpus,
    learnable_video_records,
    video_records,
)

__all__ = [
    "c_sources",
    "damaged_video_records",
    "dummy_corpus",
    "learnable_video_records",
    "video_records",
]
