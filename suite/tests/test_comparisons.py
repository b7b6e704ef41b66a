"""What a comparison accepts, and how it words a difference."""

import numpy as np
import pytest

from mlconform.checking.compare import assert_close, assert_identical
from mlconform.checking.exceptions import Violation


@pytest.mark.parametrize(
    ("got", "message"),
    [
        ({"w": np.array([1.0, 2.5])}, r"w\[1\] now: got 2.5, expected 2 \+/- 0.1 \(1 of 2"),
        ({"w": np.array([np.nan, 2.5])}, r"w\[0\] now: got nan"),
        ({"w": np.array([1.0, np.inf])}, "got inf"),
        ({"w": np.array([[1.0, 2.0]])}, r"got shape \(1, 2\), expected \(2,\)"),
        ({"module.w": np.array([1.0, 2.0])}, "w now: missing; got module.w"),
    ],
)
def test_a_difference_names_its_place(got, message):
    with pytest.raises(Violation, match=message):
        assert_close(got=got, expected={"w": np.array([1.0, 2.0])}, tolerance=0.1, when="now")


def test_no_tolerance_excuses_a_lost_infinity():
    with pytest.raises(Violation, match="expected inf"):
        assert_close(
            got={"w": np.array(1.0)}, expected={"w": np.array(np.inf)}, tolerance=np.inf, when=""
        )


@pytest.mark.parametrize(
    ("got", "expected"), [(-0.0, 0.0), (np.nextafter(1, 2), 1.0), (2**53, 2**53 + 1)]
)
def test_identical_means_bit_for_bit(got, expected):
    with pytest.raises(Violation, match="expected exactly"):
        assert_identical(got={"w": np.array(got)}, expected={"w": np.array(expected)}, when="")
