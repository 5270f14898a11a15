"""The survival function of the chi-square distribution, tabulated to avoid importing SciPy."""

import math
from functools import cache

import numpy as np

from brightcli.blocks import Array

_TABLE_SIZE = 2048


def compute_chi_square_p_values(values: Array, degrees_of_freedom: int) -> Array:
    """Return the probability of exceeding each of the nonnegative `values`, accurate to about 1e-5."""
    step, table, slopes = _build_table(degrees_of_freedom)
    positions = (np.sqrt(values) / step).clip(0, _TABLE_SIZE - 1)
    indices = positions.astype(np.intp)
    fractions = positions - indices
    p_values: Array = table.take(indices) + fractions * slopes.take(indices)
    return p_values


@cache
def _build_table(degrees_of_freedom: int) -> tuple[float, Array, Array]:
    """Return a step, the survival function at the squares of its multiples, and the forward differences.

    The recurrence of the incomplete gamma function adds two degrees of freedom at a time.
    """
    step = (math.sqrt(degrees_of_freedom) + 8) / _TABLE_SIZE
    values = np.square(np.arange(_TABLE_SIZE) * step)
    halves = np.maximum(values / 2, 1e-300)
    table = np.zeros(_TABLE_SIZE)
    if degrees_of_freedom % 2:
        table[:] = [math.erfc(math.sqrt(half)) for half in halves]
    log_halves = np.log(halves)
    for degrees in range(degrees_of_freedom % 2, degrees_of_freedom, 2):
        exponents = degrees / 2 * log_halves - halves
        table += np.exp(exponents - math.lgamma(degrees / 2 + 1))
    return step, table, np.diff(table, append=table[-1])
