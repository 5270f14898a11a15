"""Deflate compression tuned for speed, so that writing an output costs less than computing it."""

from typing import Any

import numpy as np

from brightcli.blocks import Array


def compress_array(data: Array) -> bytes:
    """Return the bytes of `data` in C order as a zlib stream. The GIL is released during compression."""
    import imagecodecs

    byte_array = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    buffer: Any = byte_array.data
    # zlib-ng is ten times as fast on the long runs of a mask, and libdeflate twice as fast on noise.
    if 4 * np.count_nonzero(byte_array) < byte_array.size:
        return bytes(imagecodecs.zlibng_encode(buffer, level=2))
    return bytes(imagecodecs.deflate_encode(buffer, level=1))
