from mlconform.plugin.fixtures import adapter, device, for_all

__all__ = ["adapter", "device", "for_all"]
