"""Verification of DATASUM, as in the FITS checksum convention of Seaman, Pence and Rots.

astropy would load the full array to verify it.
"""

import gzip
from io import Reader
from pathlib import Path
from typing import Any

import numpy as np

from brightcli.formats.drivers.array_file import is_gzipped
from brightcli.formats.errors import UnreadableFileError

_CHUNK_BYTES = 1 << 22
# A ones' complement sum of 32-bit words is their sum modulo this number.
_MODULUS = 2**32 - 1


def verify_datasum(path: Path, hdu: Any) -> None:
    """Raise `UnreadableFileError` if the stored bytes of an astropy HDU do not match its DATASUM card.

    If the header fails its own CHECKSUM, both cards were copied from another file, as in a cutout, and
    say nothing about these pixels.
    """
    expected = str(hdu.header.get("DATASUM", "")).strip()
    if not expected.isdecimal():
        return
    location = hdu.fileinfo()
    with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
        file.seek(location["hdrLoc"])
        header_sum = _sum_words(file, location["datLoc"] - location["hdrLoc"])
        if "CHECKSUM" in hdu.header and (header_sum + int(expected)) % _MODULUS:
            return
        data_sum = _sum_words(file, location["datSpan"])
    if (data_sum - int(expected)) % _MODULUS:
        raise UnreadableFileError(
            "the pixel data does not match DATASUM, so the file is damaged; copy it again or, "
            "if it was edited on purpose, update its checksums with: fitscheck --force FILE"
        )


def _sum_words(file: Reader[bytes], byte_count: int) -> int:
    total = 0
    for offset in range(0, byte_count, _CHUNK_BYTES):
        chunk = file.read(min(_CHUNK_BYTES, byte_count - offset))
        words = np.frombuffer(chunk + bytes(-len(chunk) % 4), ">u4")
        total += int(words.sum(dtype=np.uint64))
    return total
