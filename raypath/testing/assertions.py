"""Assertions that say which rule was broken. Unlike `assert`, they also run under `python -O`."""

from typing import Any

import numpy as np


def require(holds: Any, rule: str) -> None:
    """Raises an AssertionError that states the rule, unless it holds."""
    if not holds:
        raise AssertionError(rule)


def require_close(actual: Any, expected: Any, rule: str, atol: float, rtol: float = 1e-7) -> None:
    """Raises an AssertionError that states the rule, unless two arrays are nearly equal and have no NaN."""
    np.testing.assert_allclose(actual, expected, rtol, atol, equal_nan=False, err_msg=rule)
