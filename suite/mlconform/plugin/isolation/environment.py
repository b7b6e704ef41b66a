"""What every process that the suite starts inherits."""

import os
import sys


def environment_of_a_child() -> dict[str, str]:
    """A child finds what this process finds, such as the source roots of a bare checkout."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
