# A bare checkout has no entry point. Where there is one, it has this name and loads only once.
pytest_plugins = ["mlconform.plugin"]
