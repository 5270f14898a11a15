"""Reproducible noise that breaks the ties between quantized values."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from brightcli.blocks import Array, Box

_PERIOD = 1 << 16
# No value is large enough to be mistaken for a change.
_MAX_MAGNITUDE = 3.8


def generate_dither(seed: int, box: Box, channel_count: int) -> Array:
    """Return standard normal values [C, Z, Y, X] that depend only on `seed` and the pixel's position.

    Each row is a slice of one table, which is much cheaper than hashing each pixel.
    """
    (z0, y0, x0), (z1, y1, x1) = box
    channel, z, y = np.ogrid[:channel_count, z0:z1, y0:y1]
    channel_keys = _hash_keys((channel << 32) + seed)
    row_keys = ((z << 32) + y).astype(np.uint64)
    starts = (_hash_keys(channel_keys + row_keys) + np.uint64(x0)) % _PERIOD
    table = _get_table() if x1 - x0 <= _PERIOD else np.resize(_get_table(), _PERIOD + x1 - x0)
    return np.asarray(sliding_window_view(table, x1 - x0)[starts])


def _hash_keys(keys: Array) -> Array:
    """Return the SplitMix64 hash of Steele, Lea and Flood."""
    keys = (keys.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(keys ^ (keys >> 31))


@cache
def _get_table() -> Array:
    """Return two periods of Box-Muller values. Importing `numpy.random` would take longer."""
    words = _hash_keys(np.arange(_PERIOD))
    first, second = ((bits.astype(np.float32) + 0.5) / 2**24 for bits in (words >> 40, words & 0xFFFFFF))
    radii = np.sqrt(-2 * np.log(first))
    normal = radii * np.cos(np.float32(2 * np.pi) * second)
    return np.asarray(np.tile(normal.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE), 2))
