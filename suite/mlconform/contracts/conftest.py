from mlconform.plugin.fixtures import adapter, device, for_all, target, time_limit

__all__ = ["adapter", "device", "for_all", "target", "time_limit"]
