"""How many of cosmic-ray's mutants of the reference the contracts alone can tell from it.

python suite/benchmarks/mutation_score.py AREA [FILE:LINE]...

Each area is a file in the folder `mutants`, which also explains those that survive.
"""

import argparse
import ast
import contextlib
import importlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.plugins import get_operator

from mlconform.core.contracts import contracts

REFERENCE = Path(__file__).parents[2] / "reference_impl" / "mlconform_reference"
AREAS = {path.stem: path for path in Path(__file__).with_name("mutants").glob("*.toml")}


class Area(NamedTuple):
    component: str
    files: list[str]
    requirements: list[str]
    """Those that run the files. With none, the whole contract."""
    frameworks: list[str]
    """Imported once for all mutants."""
    survivors: Sequence[Mapping[str, Any]] = ()
    """Each has a `reason`, and its `mutants` as this script prints them, without the line."""
    target: str | None = None
    """An adapter in the folder `mutants`, as FILE:CLASS, if the reference's own is too slow."""


# The nearest slips. All eleven replacements of each operator would mostly add type errors.
_BINARY = "Add_Sub Sub_Add Mul_Div Div_Mul FloorDiv_Mul Mod_FloorDiv BitOr_BitAnd BitAnd_BitOr"
_SHIFTS = "LShift_RShift RShift_LShift"
_COMPARISONS = "Eq_NotEq NotEq_Eq Is_IsNot IsNot_Is Lt_LtE Lt_GtE LtE_Lt LtE_Gt Gt_GtE Gt_LtE"
OPERATORS = [
    *(f"ReplaceBinaryOperator_{swap}" for swap in f"{_BINARY} {_SHIFTS}".split()),
    *(f"ReplaceComparisonOperator_{swap}" for swap in f"{_COMPARISONS} GtE_Gt GtE_Lt".split()),
    *(f"ReplaceUnaryOperator_Delete_{sign}" for sign in ("Invert", "Not", "USub")),
    *("ReplaceTrueWithFalse", "ReplaceFalseWithTrue", "ReplaceAndWithOr", "ReplaceOrWithAnd"),
    *("AddNot", "NumberReplacer", "ReplaceContinueWithBreak", "ZeroIterationForLoop"),
]
# A mutant has hung when it takes this many times as long as the reference.
PATIENCE = 4


def behaviour(source: str) -> str:
    """The program without its annotations, whose `|` is no operation."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field in ("annotation", "returns"):
            if getattr(node, field, None):
                setattr(node, field, ast.Constant(None))
    return ast.dump(tree)


def mutants_of(source: str) -> Iterator[tuple[int, str]]:
    """Each distinct one, with the number of its changed line."""
    seen = {behaviour(source)}
    for name in OPERATORS:
        operator = get_operator(f"core/{name}")()
        places = (
            p for node in ast_nodes(get_ast(source)) for p in operator.mutation_positions(node)
        )
        for occurrence, ((line, _), _) in enumerate(places):
            mutant = mutate_code(source, operator, occurrence)
            try:
                changed = behaviour(mutant)
            except SyntaxError:
                continue
            if changed not in seen:
                seen.add(changed)
                yield line, mutant


def run_contract(area: Area, root: Path, scratch: str) -> None:
    os.setsid()
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    sys.path.insert(0, str(root))
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    os.environ["TMPDIR"] = os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = tempfile.tempdir = scratch
    options = ["in-process", "strict", "device=cpu", f"component={area.component}"]
    options += [f"requirement={name}" for name in area.requirements]
    if area.target:
        options.append(f"target={Path(__file__).with_name('mutants') / area.target}")
    arguments = ["-x", "--disable-plugin-autoload", "-p", "mlconform.plugin", "-c", os.devnull]
    arguments += ["-p", "no:cacheprovider", "--noconftest", str(contracts()[area.component].folder)]
    os._exit(pytest.main([*arguments, *(f"--mlconform-{each}" for each in options)]))


def fate(area: Area, root: Path, seconds: float | None) -> str:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        context = multiprocessing.get_context("fork")
        child = context.Process(target=run_contract, args=(area, root, scratch))
        child.start()
        try:
            child.join(seconds)
            return {None: "hung", 0: "survived"}.get(child.exitcode, "failed")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("area", choices=AREAS)
    parser.add_argument("lines", nargs="*", metavar="FILE:LINE", help="mutate only these lines")
    options = parser.parse_args()
    area, fates = Area(**tomllib.loads(AREAS[options.area].read_text())), Counter[str]()
    explained = {mutant for each in area.survivors for mutant in each["mutants"]}
    survivors = set()
    os.environ["NO_GCE_CHECK"] = "true"
    for name in ["hypothesis", "numpy", *area.frameworks]:
        importlib.import_module(name)
    with tempfile.TemporaryDirectory() as root:
        copy = shutil.copytree(REFERENCE, Path(root, REFERENCE.name))
        started = time.monotonic()
        if fate(area, Path(root), None) != "survived":
            sys.exit("The reference itself does not pass.")
        limit = PATIENCE * (time.monotonic() - started)
        for path in (copy / area.component / f"{name}.py" for name in area.files):
            source = path.read_text()
            for line, mutant in sorted(mutants_of(source)):
                if options.lines and f"{path.name}:{line}" not in options.lines:
                    continue
                path.write_text(mutant)
                # Bytecode is told from a source of the same size only by the second.
                shutil.rmtree(path.with_name("__pycache__"), ignore_errors=True)
                fates[found := fate(area, Path(root), limit)] += 1
                name = f"{path.name}: {mutant.splitlines()[line - 1].strip()}"
                if found == "survived":
                    survivors.add(name)
                if found != "failed" and name not in explained:
                    print(f"{found} at line {line} of {name}", flush=True)
            path.write_text(source)
    killed = fates["failed"] + fates["hung"]
    print(f"{options.area}: {killed} of {fates.total()} killed, {fates['hung']} of them by a hang")
    for name in sorted(() if options.lines else explained - survivors):
        print(f"Explained, but it is no survivor: {name}")
    if unexplained := survivors - explained:
        sys.exit(f"{len(unexplained)} survivors have no reason in {AREAS[options.area].name}.")


if __name__ == "__main__":
    main()
