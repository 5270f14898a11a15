"""Files that consist of a header and an uncompressed array, and may be gzipped: NIfTI and FITS."""

import gzip
import math
import os
import struct
import tempfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from brightcli.blocks import Array, RawFile, get_runtime, map_in_order
from brightcli.blocks.storage import MAX_IN_MEMORY_BYTES
from brightcli.formats.base import ReadRequest
from brightcli.formats.errors import TRUNCATED_MESSAGE, UnreadableFileError
from brightcli.formats.format_writer import WriteRequest
from brightcli.formats.raster import SampleReader, create_lazy_reader, open_raw_array

_CHUNK_BYTES = 1 << 20
# Specifies deflate, with no file name and no timestamp.
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"
_MAX_DEFLATE_RATIO = 1032


def is_gzipped(path: Path) -> bool:
    """Return whether the file starts with the gzip signature."""
    with path.open("rb") as file:
        return file.read(2) == _GZIP_HEADER[:2]


def open_array(
    request: ReadRequest, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int
) -> SampleReader:
    """Return a reader for the array at byte `offset` of the decompressed file.

    A gzipped file is decompressed on the first read: into memory if the array has at most
    `MAX_IN_MEMORY_BYTES`, and otherwise into a temporary file.
    """
    path = request.path
    if not is_gzipped(path):
        return open_raw_array(request.open_input_file(), shape, dtype, offset).__getitem__
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count > _MAX_DEFLATE_RATIO * path.stat().st_size:
        raise UnreadableFileError(TRUNCATED_MESSAGE)
    # It is created now, because a background thread may start to decompress after the image is closed.
    copy: IO[bytes] | None = None
    if byte_count > MAX_IN_MEMORY_BYTES:
        directory = get_runtime().temporary_directory
        copy = request.resources.enter_context(tempfile.TemporaryFile(dir=directory))  # noqa: SIM115

    def decompress_array() -> Array | RawFile:
        with gzip.open(path) as gzip_file:
            gzip_file.seek(offset)
            array: Array | RawFile
            if copy is None:
                array = np.empty(shape, dtype)
                copied_bytes = gzip_file.readinto(array.reshape(-1).view(np.uint8).data)
            else:
                copy.seek(0)
                copied_bytes = 0
                while chunk := gzip_file.read(min(_CHUNK_BYTES, byte_count - copied_bytes)):
                    copied_bytes += copy.write(chunk)
                array = RawFile(copy, shape, dtype)
            gzip_file.seek(0, os.SEEK_END)  # verifies the CRC
        if copied_bytes < byte_count:
            raise UnreadableFileError(TRUNCATED_MESSAGE)
        return array

    return create_lazy_reader(decompress_array)


class ArrayFileWriter:
    """An output with an array at byte `offset`, which `finalize` gzips if the suffix ends in `.gz`.

    Attributes:
        array: The array, which any thread may assign in parts.
        end_offset: The file offset after the last byte of the array.
    """

    def __init__(
        self, request: WriteRequest, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._path = request.path
        self._uses_gzip = request.spec.suffix.endswith(".gz")
        self._file: IO[bytes] = (
            request.open_temporary_file() if self._uses_gzip else request.open_output_file()
        )
        self.array = RawFile(self._file, shape, dtype, offset)
        self.end_offset = offset + math.prod(shape) * dtype.itemsize

    def finalize(self, header: bytes, padding_bytes: int = 0) -> None:
        """Write `header` at offset 0, and append `padding_bytes` zeros to the array."""
        RawFile(self._file, (len(header),), np.uint8)[()] = np.frombuffer(header, np.uint8)
        self._file.truncate(self.end_offset + padding_bytes)
        if self._uses_gzip:
            self._write_gzip_file()

    def _write_gzip_file(self) -> None:
        """Compress chunks in parallel into one gzip member, because some readers stop after the first."""
        byte_count = self._file.seek(0, os.SEEK_END)
        content = RawFile(self._file, (byte_count,), np.uint8)

        def compress_chunk(offset: int) -> tuple[memoryview, bytes]:
            chunk = content[(slice(offset, offset + _CHUNK_BYTES),)].data
            # Measured values seldom repeat except in runs, and the search for other matches is slow.
            compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
            flush_mode = zlib.Z_FINISH if offset + _CHUNK_BYTES >= byte_count else zlib.Z_SYNC_FLUSH
            return chunk, compressor.compress(chunk) + compressor.flush(flush_mode)

        checksum = 0
        with self._path.open("wb") as file:
            file.write(_GZIP_HEADER)
            for chunk, compressed in map_in_order(compress_chunk, range(0, byte_count, _CHUNK_BYTES)):
                checksum = zlib.crc32(chunk, checksum)
                file.write(compressed)
            file.write(struct.pack("<II", checksum, byte_count % 2**32))
