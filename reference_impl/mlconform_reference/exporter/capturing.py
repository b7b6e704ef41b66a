"""torch.export's graph of a program, with all that the graph assumes of the inputs' sizes."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx.experimental import _config as shape_config

from mlconform_reference.exporter.model_lines import TORCH, Line, calling_frame, line_of
from mlconform_reference.exporter.size_rules import Expression, Guard
from mlconform_reference.exporter.subject import Program

# By the names of sympy's and torch's classes.
_OPERATORS = {
    name: operator
    for operator, names in {
        "+": "Add Identity",
        "*": "Mul",
        "/": "IntTrueDiv FloatTrueDiv",
        "//": "FloorDiv CleanDiv",
        "%": "Mod PythonMod",
        "**": "Pow PowByNatural FloatPow",
        "==": "Equality",
        "!=": "Unequality",
        "<": "StrictLessThan",
        "<=": "LessThan",
        ">": "StrictGreaterThan",
        ">=": "GreaterThan",
        "and": "And",
        "or": "Or",
        "not": "Not",
        "min": "Min",
        "max": "Max",
        "floor": "floor FloorToInt",
        "ceil": "ceiling CeilToInt",
        "trunc": "TruncToInt TruncToFloat",
        "round": "RoundToInt",
        "abs": "Abs",
        "float": "ToFloat",
    }.items()
    for name in names.split()
}


class Capture:
    """With `is_general`, torch assumes less, but its own loader then refuses a size of 1."""

    def __init__(self, program: Program, *, is_general: bool, inverted: Any = None) -> None:
        self._program, self._is_general, self._inverted = program, is_general, inverted
        self._sizes: dict[Any, tuple[str, int]] = {}
        self._environment: Any = None
        self._branches: dict[Any, Line] = {}
        """What held at each test of a size in the model's own code."""
        self.branch_lines: set[Line] = set()
        shapes = torch.export.ShapesCollection()
        for tensor, info in zip(program.example, program.inputs, strict=True):
            varying = (axis for axis, size in enumerate(info.shape) if isinstance(size, str))
            shapes[tensor] = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
        with (
            program.module.register_forward_pre_hook(self._note_sizes),
            shape_config.patch(backed_size_oblivious=is_general),  # type: ignore[attr-defined]
            self._noting_branches(),
            contextlib.redirect_stderr(io.StringIO()),  # A failure prints the graph so far.
        ):
            self.exported = torch.export.export(
                program.module, program.arguments, dynamic_shapes=shapes
            )

    def _note_sizes(self, _: object, arguments: tuple[Any, ...]) -> None:
        tensors = arguments[0] if self._program.takes_a_list else arguments
        for tensor, info in zip(tensors, self._program.inputs, strict=True):
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt):
                    self._sizes[size.node.expr] = info.name, axis
                    self._environment = size.node.shape_env

    @contextlib.contextmanager
    def _noting_branches(self) -> Iterator[None]:
        """torch keeps no guard that it takes for granted, such as that a size is not 1."""
        decide = torch.SymBool.__bool__

        def note(condition: Any) -> bool:
            asked, answer = condition.node.expr, bool(decide(condition))
            line = line_of(calling_frame([__file__, torch.__file__]))
            if line.file.startswith(TORCH):
                return answer
            held = asked if answer else ~asked
            if held == self._inverted:
                # `a and b` hands `a` on, so the object itself must hold the other answer.
                condition.node = condition.node.wrap_bool(not answer)
                return not answer
            # sympy takes every size for positive, so a test for 0 comes here already answered.
            if asked.free_symbols or not line.is_a_check:
                self._branches.setdefault(held, line)
            self.branch_lines.add(line)
            return answer

        torch.SymBool.__bool__ = note  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            torch.SymBool.__bool__ = decide  # type: ignore[method-assign]

    def branch_guards(self) -> list[Guard]:
        guards = []
        for held, line in self._branches.items():
            if held is sympy.true:
                filled = [[">", ["size", *place], 0] for place in self._sizes.values()]
                guards += (Guard(each, line.short) for each in filled)
            elif self._is_of_inputs(held):
                holds = self._expression(held)
                if self._fails_at_one(holds) and (others := self._if_inverted(held)) is not None:
                    holds = ["or", holds, ["and", *others]] if others else True
                guards += [Guard(holds, line.short)] * (holds is not True)
        return guards

    def torch_guards(self) -> list[Guard]:
        """A conversion of the graph can add to them."""
        if not (environment := self._environment):
            return []
        held = [guard.expr for guard in environment.guards]
        held += (
            each.expr for all_ in environment.deferred_runtime_asserts.values() for each in all_
        )
        for size in self._sizes:
            bounds = environment.var_to_range[size]
            held += [size >= bounds.lower] if bounds.lower > 2 else []
            held += [size <= bounds.upper] if bounds.upper < sys.maxsize - 1 else []
            held.append(sympy.Eq(size, environment.replace(size)))
        return [
            Guard(self._expression(each))
            for each in dict.fromkeys(held)
            if self._is_of_inputs(each)
        ]

    def _is_of_inputs(self, held: Any) -> bool:
        return bool(held.free_symbols) and held.free_symbols <= self._sizes.keys()

    def _fails_at_one(self, holds: Expression) -> bool:
        ones, twos = (
            {
                info.name: [size if isinstance(each, str) else each for each in info.shape]
                for info in self._program.inputs
            }
            for size in (1, 2)
        )
        return not Guard(holds).is_met(ones) and Guard(holds).is_met(twos)

    def _if_inverted(self, held: Any) -> list[Expression] | None:
        """What else must hold for the other branch to give the same graph, if it can.

        Attention layers ask whether the length is 1, and most go on alike whatever the answer.
        """
        try:
            other = Capture(self._program, is_general=self._is_general, inverted=held)
        except Exception:
            return None
        ours, theirs = self.exported, other.exported
        if _operations(ours) != _operations(theirs) or not all(
            map(torch.equal, ours.constants.values(), theirs.constants.values())
        ):
            return None
        return [other._expression(each) for each in other._branches if other._is_of_inputs(each)]

    def _expression(self, held: Any) -> Expression:
        try:
            return self._translate(held)
        except KeyError:
            # What cannot be written down is known to hold at the traced sizes.
            places = sorted(self._sizes[each] for each in held.free_symbols)
            traced = self._program.shapes
            return ["and", *(["==", ["size", *at], traced[at[0]][at[1]]] for at in places)]

    def _translate(self, term: Any) -> Expression:
        if term.is_Symbol:
            return ["size", *self._sizes[term]]
        if term.is_Integer:
            return int(term)
        if term.is_Rational or term.is_Float:
            return float(term)
        return [_OPERATORS[type(term).__name__], *map(self._translate, term.args)]


def _operations(exported: torch.export.ExportedProgram) -> list[str]:
    """Without the nodes that only work out a test of sizes."""
    return [
        node.format_node()
        for module in exported.graph_module.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
        if not isinstance(node.meta.get("val"), torch.SymBool)
    ]
