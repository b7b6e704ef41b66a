import contextlib

from faults.trainer import fault
from toys.trainer import KEYS, Toy


@fault("TRN-32", "unknown-in-file", "unknown-override")
class IgnoresUnknownKeys(Toy):
    def validate(self, settings):
        super().validate({key: settings[key] for key in KEYS.values()})


@fault("TRN-32", "unknown-in-file", "unknown-override")
class DoesNotNameTheKey(Toy):
    def validate(self, settings):
        if settings.keys() - KEYS.values():
            raise KeyError("invalid configuration")


@fault("TRN-32", "fraction-of-steps", "text-as-rate", "negative-rate")
class ConvertsOrKeepsTheDefault(Toy):
    def merged(self, defaults, files, overrides):
        settings = dict(defaults)
        for key, value in super().merged({}, files, overrides).items():
            with contextlib.suppress(ValueError):
                settings[key] = type(defaults.get(key, value))(value)
        return settings

    def validate(self, settings):
        pass


@fault("TRN-32", "fraction-of-steps", "negative-rate")
class ValidatesAfterTheRun(Toy):
    def validate(self, settings):
        self.settings = settings

    def train(self, job, folder):
        trained = super().train(job, folder)
        Toy.validate(self, vars(self).pop("settings", dict.fromkeys(KEYS.values(), 1)))
        return trained


@fault("TRN-33", "order")
class LetsTheFirstFileWin(Toy):
    def merged(self, defaults, files, overrides):
        return super().merged(defaults, files[::-1], overrides)


@fault("TRN-33", "defaults-stay")
class ReplacesWholeSections(Toy):
    def merged(self, defaults, files, overrides):
        if any("sgd.rate" in file for file in files):
            defaults = defaults | {"sgd.momentum": 0.0}
        return super().merged(defaults, files, overrides)


@fault("TRN-33", "zero-override")
class TakesZeroForUnset(Toy):
    def merged(self, defaults, files, overrides):
        return super().merged(defaults, files, {k: v for k, v in overrides.items() if v})


@fault("TRN-33", "recorded")
class RecordsOnlyWhatChanged(Toy):
    def record(self, folder, defaults, settings):
        super().record(folder, defaults, dict(settings.items() - defaults.items()))
