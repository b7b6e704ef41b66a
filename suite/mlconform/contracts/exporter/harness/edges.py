"""Try a predictor on edge inputs, with the eager model as the oracle."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from mlconform.checking import Arrays, NotApplicable, ProtocolError, Raised, Violation
from mlconform.contracts.exporter.harness.exporter import Exporter
from mlconform.contracts.exporter.oracles.conditioning import EdgeOracle
from mlconform.contracts.exporter.oracles.edge_inputs import Edge
from mlconform.contracts.exporter.protocol import Format

_USUAL_INPUTS = 6


def edge_oracle(exporter: Exporter, form: Format) -> EdgeOracle:
    samples = exporter.samples

    def eager(inputs: Arrays) -> Arrays | None:
        with contextlib.suppress(ProtocolError), np.errstate(all="ignore"):
            return samples.eager(inputs, is_odd=True)
        return None

    usual = exporter.once("usual inputs", lambda: list(map(samples.inputs, range(_USUAL_INPUTS))))
    return EdgeOracle(eager, usual, exporter.matcher(form))


def answers_to_edges(
    exporter: Exporter, form: Format, oracle: EdgeOracle, base: Arrays, edges: Iterable[Edge]
) -> Iterator[tuple[Edge, Arrays, Arrays]]:
    """Each edge that neither side refuses, with the predictor's answer and the eager model's."""

    @functools.cache
    def is_right_on_the_base() -> bool:
        try:
            exporter.assert_matches_eager(form, base, "")
        except (Raised, Violation):
            return False  # The checks of ordinary inputs report that.
        return True

    for edge in edges:
        if (expected := oracle.expected(edge)) and is_right_on_the_base():
            try:
                with np.errstate(all="ignore"):
                    got = exporter.served(form)(edge.inputs)
            except Raised:
                continue
            yield edge, got, expected


def assert_matches_on_edges(
    exporter: Exporter,
    form: Format,
    bases: Iterable[Arrays],
    derive: Callable[[Arrays, EdgeOracle], Iterable[Edge]],
) -> None:
    oracle, compared = edge_oracle(exporter, form), 0
    for base in bases:
        edges = derive(base, oracle)
        for edge, got, expected in answers_to_edges(exporter, form, oracle, base, edges):
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in edge.inputs.items())
            when = f"with {edge.what} (inputs: {shapes})"
            oracle.assert_fits(got=got, expected=expected, edge=edge, when=when)
            compared += 1
    if not compared:
        raise NotApplicable("There is no such input that both the model and the predictor answer.")
