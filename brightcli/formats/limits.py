"""Size limits, which are checked from a file's header before any pixel is decoded."""

import math
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from brightcli.formats.errors import UnreadableFileError

MAX_PIXEL_COUNT = 1 << 36
MAX_SIDE_LENGTH = 1 << 21
MAX_CHANNEL_COUNT = 1024
MAX_FRAME_COUNT = 100_000

_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# A command has two inputs, and the decoder of each holds a second copy of the pixels.
_CONCURRENT_COPY_COUNT = 4
# An image of at most this size is accepted without the import that measuring the memory needs.
_MAX_UNCHECKED_BYTES = 64 << 20


def check_dimensions(frame_count: int, frame_shape: Sequence[int]) -> None:
    """Raise `UnreadableFileError` if frames of shape (C, Z, Y, X) are empty or exceed a limit."""
    channel_count, *spatial_shape = frame_shape
    if not frame_count * math.prod(frame_shape):
        raise UnreadableFileError("the image has no pixels")
    for count, limit, quantity in (
        (math.prod(spatial_shape), MAX_PIXEL_COUNT, "pixels in a frame"),
        (max(spatial_shape), MAX_SIDE_LENGTH, "pixels along an axis"),
        (channel_count, MAX_CHANNEL_COUNT, "channels"),
        (frame_count, MAX_FRAME_COUNT, "frames"),
    ):
        if count > limit:
            raise UnreadableFileError(
                f"the image has {count:,} {quantity}, which exceeds the limit of {limit:,}; "
                "split it into parts"
            )


def get_memory_limit() -> int:
    """Return the maximum size, in bytes, of an image that is decoded or encoded in memory."""
    memory_bytes: int = import_module("psutil").virtual_memory().total
    for limit_path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):
            memory_bytes = min(memory_bytes, int(Path(limit_path).read_text()))
    return memory_bytes // _CONCURRENT_COPY_COUNT


def is_over_memory_limit(byte_count: int) -> bool:
    """Return whether an image of `byte_count` bytes is too large to decode or encode in memory."""
    return byte_count > _MAX_UNCHECKED_BYTES and byte_count > get_memory_limit()


def require_memory(byte_count: int) -> None:
    """Raise `UnreadableFileError` if `byte_count` bytes of decoded pixels exceed `get_memory_limit()`."""
    if is_over_memory_limit(byte_count):
        limit = get_memory_limit()
        raise UnreadableFileError(
            f"the image must be decoded in memory, and its {byte_count / 2**30:.1f} GiB of pixels exceed "
            f"this machine's limit of {limit / 2**30:.1f} GiB; convert it to a tiled TIFF, which is streamed"
        )
