"""Materialization of a lazy source for repeated reads, in memory or in a temporary file."""

import errno
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from brightcli.blocks.executor import Consumer, scan_blocks
from brightcli.blocks.geometry import Box
from brightcli.blocks.runtime import get_runtime
from brightcli.blocks.source import Array, Block, Source, create_finite_block

MAX_IN_MEMORY_BYTES = 16 << 20


class InputFile:
    """A file that several threads read at once, each through a handle with its own position.

    Args:
        path: An existing file.
        keeps_handles: Whether handles are reused until `close`. Otherwise none stays open between reads,
            so that any number of files can be in use.

    Attributes:
        size: The length in bytes.
    """

    def __init__(self, path: Path, keeps_handles: bool = True) -> None:
        self._path = path.absolute()
        status = path.stat()
        self.size, self._modification_time = status.st_size, status.st_mtime_ns
        self._keeps_handles = keeps_handles
        self._idle_handles: list[FileIO] = []
        self._lock = threading.Lock()

    @contextmanager
    def acquire_handle(self) -> Iterator[FileIO]:
        """Yield a handle for exclusive use. Raise `OSError` if the file has been modified or replaced."""
        with self._lock:
            handle = self._idle_handles.pop() if self._idle_handles else FileIO(self._path)
        try:
            status = os.fstat(handle.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self._modification_time):
                raise OSError(errno.ESTALE, "it was modified after it was opened")
            yield handle
        finally:
            with self._lock:
                if self._keeps_handles:
                    self._idle_handles.append(handle)
                else:
                    handle.close()

    def close(self) -> None:
        """Close the idle handles now, and each other one when it is released."""
        with self._lock:
            self._keeps_handles = False
            while self._idle_handles:
                self._idle_handles.pop().close()


class RawFile:
    """An uncompressed C-ordered array that starts at byte `offset` of a file.

    It is indexed by tuples of slices with step 1, from any thread. Threads take turns at an open `file`,
    whose position nothing else may change meanwhile. A memory map is not used because its pages would count
    as resident memory. Reading past the end raises `EOFError`.
    """

    def __init__(
        self, file: IO[bytes] | InputFile, shape: tuple[int, ...], dtype: DTypeLike, offset: int = 0
    ) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._offset = offset
        self.shape = shape
        self.dtype = np.dtype(dtype)

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        ranges = self._resolve_index(index)
        data = np.empty([len(axis_range) for axis_range in ranges], self.dtype)
        with self._acquire_handle() as handle:
            for buffer, file_offset in self._iter_contiguous_runs(ranges, data):
                handle.seek(file_offset)
                filled_count = handle.readinto(buffer)
                while filled_count < len(buffer):
                    if not (byte_count := handle.readinto(buffer[filled_count:])):
                        raise EOFError("the file is truncated: it ends inside the pixel data")
                    filled_count += byte_count
        return data

    def __setitem__(self, index: tuple[slice, ...], data: Array) -> None:
        data = np.ascontiguousarray(data, self.dtype)
        with self._acquire_handle() as handle:
            for buffer, file_offset in self._iter_contiguous_runs(self._resolve_index(index), data):
                handle.seek(file_offset)
                remainder = buffer.data
                while remainder:  # After a partial write to a full disk, the retry raises.
                    remainder = remainder[handle.write(remainder) :]

    @contextmanager
    def _acquire_handle(self) -> Iterator[Any]:
        if isinstance(self._file, InputFile):
            with self._file.acquire_handle() as handle:
                yield handle
        else:
            with self._lock:
                yield self._file

    def _resolve_index(self, index: tuple[slice, ...]) -> list[range]:
        full_index = index + (slice(None),) * (len(self.shape) - len(index))
        return [range(size)[axis_slice] for size, axis_slice in zip(self.shape, full_index, strict=True)]

    def _iter_contiguous_runs(self, ranges: list[range], data: Array) -> Iterator[tuple[Array, int]]:
        """Return each run of the bytes of `data` that is contiguous in the file, with its file offset."""
        partial_axes = (axis for axis, size in enumerate(self.shape) if len(ranges[axis]) < size)
        run_axis = max(partial_axes, default=0)
        strides = [math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(run_axis + 1)]
        file_offsets = [self._offset + ranges[run_axis].start * strides[run_axis]]
        for axis_range, stride in zip(ranges[:run_axis], strides, strict=False):
            file_offsets = [offset + index * stride for offset in file_offsets for index in axis_range]
        return zip(data.reshape(len(file_offsets), -1).view(np.uint8), file_offsets, strict=True)


class RecordSpool:
    """Appended 1-D arrays of `dtype`, which move to an unnamed temporary file above `max_in_memory_bytes`."""

    def __init__(self, dtype: DTypeLike, max_in_memory_bytes: int = MAX_IN_MEMORY_BYTES) -> None:
        self._dtype = np.dtype(dtype)
        directory = get_runtime().temporary_directory
        self._file = tempfile.SpooledTemporaryFile(  # noqa: SIM115
            max_in_memory_bytes, dir=str(directory) if directory else None
        )
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append_records(self, records: Array) -> int:
        """Store `records`, and return their offset. Not thread-safe, and not allowed after `read_records`."""
        offset = self._file.tell()
        self._file.write(records.view(np.uint8).data)
        return offset

    def read_records(self, offset: int, byte_count: int) -> Array:
        """Return the records at `offset` as a read-only array. Thread-safe."""
        with self._lock:
            self._file.seek(offset)
            return np.frombuffer(self._file.read(byte_count), self._dtype)


class MaterializedSource(Source, Consumer[None]):
    """A consumer that stores the first source of a scan, and can be read as a source afterward.

    Invalid pixels are stored as NaN, so an integer source must have none.

    Args:
        template: The source whose shape, data type and name are used.
        max_in_memory_bytes: A larger image is stored in an unnamed temporary file, which cannot outlive
            the process.
    """

    def __init__(self, template: Source, max_in_memory_bytes: int = MAX_IN_MEMORY_BYTES) -> None:
        super().__init__(template.shape, template.dtype, template.name)
        self._has_invalid_pixels = False
        self._storage: Array | RawFile
        if math.prod(self.shape) * self.dtype.itemsize <= max_in_memory_bytes:
            self._storage = np.empty(self.shape, self.dtype)
        else:
            file = tempfile.TemporaryFile(dir=get_runtime().temporary_directory, buffering=0)  # noqa: SIM115
            weakref.finalize(self, file.close)
            self._storage = RawFile(file, self.shape, self.dtype)

    def process_block(self, box: Box, block: Block, /, *others: Block) -> None:
        if block.valid is not None:
            self._has_invalid_pixels = True
        self._storage[box.slices] = block.fill_invalid(np.nan)

    def read(self, box: Box) -> Block:
        data = self._storage[box.slices]
        return create_finite_block(data) if self._has_invalid_pixels else Block(data)


def materialize_source(source: Source, *consumers: Consumer[Any], label: str = "working") -> Source:
    """Compute `source` now and return a stored copy. `consumers` and `label` are as in `scan_blocks`."""
    materialized = MaterializedSource(source)
    scan_blocks(source, materialized, *consumers, label=label)
    return materialized
