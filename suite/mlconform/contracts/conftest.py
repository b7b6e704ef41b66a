from mlconform.plugin.fixtures import adapter, device, for_all, time_limit

__all__ = ["adapter", "device", "for_all", "time_limit"]
