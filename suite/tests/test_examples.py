"""The generated examples are the same in every run."""

DRAW = """
import sys
from hypothesis import strategies as st
from mlconform.checking.examples import ForAll

for name in sys.argv[1:]:
    __import__(name)
ForAll(thorough=True, shrink=False)(lambda size: print(size), size=st.integers(0, 10**9))
"""


def test_they_do_not_depend_on_the_modules_that_are_imported(project):
    project.write("adapter.py", f"SIZES = {list(range(123_000, 123_200))}")

    alone, beside = project.python("-c", DRAW), project.python("-c", DRAW, "adapter")

    assert len(alone.stdout.split()) == 1000, alone.stderr
    assert alone.stdout == beside.stdout
