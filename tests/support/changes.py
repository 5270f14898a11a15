"""Small pairs and p-value maps with ground-truth changes, as plain arrays."""

import numpy as np
from scipy import stats

from tests.support.pairs import CONDITIONS, make_pair


def generate_arrays(condition="noise 2", seed=0, side=256, **options):
    """Return the BEFORE, AFTER and ground truth of `make_pair`, without their axes of length 1."""
    return [image.squeeze() for image in make_pair(CONDITIONS[condition], seed, side=side, **options)]


def create_square_mask(side, start, size):
    """Return a mask of `side` x `side` with a square of `size` whose first row and column are `start`."""
    mask = np.zeros((side, side), bool)
    mask[start : start + size, start : start + size] = True
    return mask


def generate_p_values(sigmas, seed=0, side=300, size=60):
    """Return the two-sided p-values of normal scores, shifted by `sigmas` in a square at y 50, x 80."""
    scores = np.random.default_rng(seed).normal(size=(side, side))
    scores[50 : 50 + size, 80 : 80 + size] += sigmas
    return np.float32(2 * stats.norm.sf(np.abs(scores)))
