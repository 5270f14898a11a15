"""A pydicom decoder plugin for the lossless transfer syntaxes that imagecodecs has and Pillow lacks."""

import threading
from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder

from brightcli.formats.errors import UnreadableFileError

# The name of the imagecodecs function for each transfer syntax.
_FUNCTION_NAMES = {
    **dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg8_decode"),
    **dict.fromkeys((uid.JPEGLSLossless, uid.JPEGLSNearLossless), "jpegls_decode"),
}
# pydicom's plugin interface consists of this table, `is_available` and `decode_frame`.
DECODER_DEPENDENCIES = dict.fromkeys(_FUNCTION_NAMES, ("imagecodecs",))
_REGISTRATION_LOCK = threading.Lock()


def is_available(transfer_syntax: str) -> bool:
    """Return whether `decode_frame` supports `transfer_syntax`."""
    return transfer_syntax in _FUNCTION_NAMES


def decode_frame(source: bytes, runner: Any) -> bytes:
    """Return the samples of one encoded frame, each of the size that the dataset allocates."""
    pixels = getattr(imagecodecs, _FUNCTION_NAMES[runner.transfer_syntax])(source)
    return np.asarray(pixels, f"<u{runner.bits_allocated // 8}").tobytes()


def find_decoder(transfer_syntax: Any) -> Any:
    """Return pydicom's decoder for a `pydicom.uid.UID`. Raise `UnreadableFileError` if it has no codec."""
    try:
        decoder = get_decoder(transfer_syntax)
    except NotImplementedError:
        decoder = None
    with _REGISTRATION_LOCK:
        if decoder and not decoder.is_available and is_available(transfer_syntax):
            decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    if not (decoder and decoder.is_available):
        raise UnreadableFileError(
            f"no installed codec decodes {transfer_syntax.name}; decompress the series with gdcmconv --raw"
        )
    return decoder
