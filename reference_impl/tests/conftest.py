from mlconform_fixtures.plugin import (
    c_sources,
    coco_shapes,
    damaged_video_records,
    dummy_corpus,
    learnable_video_records,
    mask_rcnn,
    video_records,
)

__all__ = [
    "c_sources",
    "coco_shapes",
    "damaged_video_records",
    "dummy_corpus",
    "learnable_video_records",
    "mask_rcnn",
    "video_records",
]
