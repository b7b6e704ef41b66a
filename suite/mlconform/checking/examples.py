"""Run a check on generated examples, without touching anyone's Hypothesis profile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st

from mlconform.checking.signals import Signal
from mlconform.errors import ProtocolError

_EXAMPLES = 40
_THOROUGH_EXAMPLES = 1000


@dataclass(frozen=True)
class ForAll:
    thorough: bool
    shrink: bool

    def __call__(self, check: Callable[..., None], **strategies: st.SearchStrategy[Any]) -> None:
        """Call `check` with keyword arguments drawn from `strategies`."""
        failures: list[Exception] = []

        @settings(
            settings.get_profile("default"),
            max_examples=_THOROUGH_EXAMPLES if self.thorough else _EXAMPLES,
            phases=[Phase.generate, Phase.shrink] if self.shrink else [Phase.generate],
            derandomize=True,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        @given(st.fixed_dictionaries(strategies))
        def attempt(example: dict[str, Any]) -> None:
            try:
                check(**example)
            except (Signal, ProtocolError) as error:
                failure = type(error)(*error.args).with_traceback(error.__traceback__)
                for note in getattr(error, "__notes__", ()):
                    failure.add_note(note)
                drawn = ", ".join(f"{name}={example[name]!r}" for name in strategies)
                failure.add_note(f"Example: {drawn}")
                failures.append(failure)
                raise

        try:
            attempt()
        except Exception:
            # Hypothesis calls a failure that does not repeat "flaky"; it is a failure all the same.
            if failures:
                raise failures[-1] from None
            raise
