from mlconform_fixtures.plugin import damaged_video_records, learnable_video_records, video_records

__all__ = ["damaged_video_records", "learnable_video_records", "video_records"]
