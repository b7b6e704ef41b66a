import contextlib

import torch

from faults.ema import ONE_SCHEDULE, fault
from mlconform_reference.ema import ModelEma


class Exchanges(ModelEma):
    """Swaps as most hooks do, by trading values with the model."""

    def exchanged(self):
        return [(self._average[name], live) for name, live in self._model.named_parameters()]

    def exchange(self, average, live):
        held = average.clone()
        average.copy_(live)
        live.copy_(held)

    def toggle(self):
        with torch.no_grad():
            for average, live in self.exchanged():
                self.exchange(average, live)

    @contextlib.contextmanager
    def swapped(self):
        self.toggle()
        yield
        self.toggle()


@fault("EMA-24")
class NeverSwapsIn(ModelEma):
    def _copy_to_model(self):
        pass


@fault("EMA-24", "float32", "tied")
class SwapsByAddingAndSubtracting(Exchanges):
    def exchange(self, average, live):
        live += average
        average.copy_(live - average)
        live -= average


@fault("EMA-24", "tied")
class SwapsATiedTensorTwice(Exchanges):
    def exchanged(self):
        return list(zip(self.average().values(), self._model.state_dict().values(), strict=True))


@fault("EMA-24")
class KeepsItsFirstBackup(ModelEma):
    @contextlib.contextmanager
    def swapped(self):
        fresh = {name: live.clone() for name, live in self._model.state_dict().items()}
        backup = vars(self).setdefault("backup", fresh)
        self._copy_to_model()
        yield
        self._model.load_state_dict(backup)


@fault("EMA-25")
class HasNoFinally(Exchanges):
    pass


@fault("EMA-26")
class Toggles(Exchanges):
    pass


@fault("EMA-26")
class HasOneBackupSlot(ModelEma):
    @contextlib.contextmanager
    def swapped(self):
        self.backup = {name: live.clone() for name, live in self._model.state_dict().items()}
        self._copy_to_model()
        yield
        self._model.load_state_dict(self.backup)


class PausesDuringEvaluation(ModelEma):
    is_paused = False

    def update(self):
        if not self.is_paused:
            super().update()


@fault("EMA-01", "after-swap")
class StaysPausedAfterASwap(PausesDuringEvaluation):
    def swapped(self):
        self.is_paused = True
        return super().swapped()


@fault("EMA-25")
class StaysPausedAfterAnException(PausesDuringEvaluation):
    @contextlib.contextmanager
    def swapped(self):
        self.is_paused = True
        with super().swapped():
            yield
        self.is_paused = False


@fault("EMA-24", "float32", **ONE_SCHEDULE)
class RestoresByAssigningNewParameters(ModelEma):
    @contextlib.contextmanager
    def swapped(self):
        backup = {name: live.clone() for name, live in self._model.state_dict().items()}
        self._copy_to_model()
        yield
        self._model.load_state_dict(backup, assign=True)


@fault("EMA-34", **ONE_SCHEDULE)
class SavesWhateverItHolds(Exchanges):
    pass


@fault("EMA-25", **ONE_SCHEDULE)
class NeverSwapsAgainAfterAnException(ModelEma):
    is_busy = False

    @contextlib.contextmanager
    def swapped(self):
        was_busy, self.is_busy = self.is_busy, True
        with contextlib.nullcontext() if was_busy else super().swapped():
            yield
        self.is_busy = was_busy
