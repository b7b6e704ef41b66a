"""What every process that the suite starts inherits."""

import os
import sys

# OpenMP's threads spin while they wait for each other. With no core to spare, as under `-n auto`,
# that made a small torch model eleven times as slow.
_UNLESS_SET = {"OMP_WAIT_POLICY": "PASSIVE"}


def environment_of_a_child() -> dict[str, str]:
    """A child finds what this process finds, such as the source roots of a bare checkout."""
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    return {**_UNLESS_SET, **os.environ, "PYTHONPATH": search_path}
