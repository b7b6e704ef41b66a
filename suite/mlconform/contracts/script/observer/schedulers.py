"""The steps of torch's learning-rate schedulers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch.optim import lr_scheduler
from torch.utils.weak import WeakIdKeyDictionary

from .events import SchedulerMade, SchedulerStep
from .optimizers import Optimizers
from .patching import wrap
from .recorder import Recorder


class Schedulers:
    def __init__(self, recorder: Recorder, optimizers: Optimizers) -> None:
        self._recorder, self._optimizers = recorder, optimizers
        self._known: Any = WeakIdKeyDictionary()
        self._numbers, self._is_inside = itertools.count(), False
        classes = {each for each in vars(lr_scheduler).values() if isinstance(each, type)}
        for kind in (each for each in classes if each.__module__ == lr_scheduler.__name__):
            for name in {"__init__", "step"} & vars(kind).keys() if hasattr(kind, "step") else ():
                wrap(name, self._outermost, kind)

    def _outermost(
        self, original: Callable[..., Any], scheduler: Any, /, *rest: Any, **more: Any
    ) -> Any:
        """A scheduler steps itself when it is made, and a chain steps its parts."""
        was_inside, self._is_inside = self._is_inside, True
        try:
            result = original(scheduler, *rest, **more)
        finally:
            self._is_inside = was_inside
        if not was_inside:
            with self._recorder.guard():
                self._note(scheduler, original.__name__, has_argument=bool(rest or more))
        return result

    def _note(self, scheduler: Any, method: str, *, has_argument: bool) -> None:
        number = self._known.setdefault(scheduler, next(self._numbers))
        driven = list(self._optimizers.behind(scheduler.optimizer))
        if method == "step":
            self._recorder.record(SchedulerStep(number, driven, has_argument))
        else:
            is_seen = type(scheduler).step.__module__ == lr_scheduler.__name__
            is_regular = not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
            self._recorder.record(SchedulerMade(number, driven, is_seen and is_regular))
