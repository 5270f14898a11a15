"""Process-wide settings for the libraries that decode and encode files."""

import logging
import warnings

_WARNING_MODULES = r"(PIL|imageio|skimage\.io|tifffile|imagecodecs|nibabel|astropy|brightcli\.formats)(\.|$)"
_LOGGER_NAMES = ("PIL", "imagecodecs", "nibabel.global", "tifffile")


def configure_libraries() -> None:
    """Suppress the warnings and log records of the file libraries, without importing them.

    The drivers raise an error for each problem that affects a result, so this output is redundant.
    The settings are process-wide because decoders run on any thread, where a temporary filter is unsafe.
    Call this function in the entry point of each process. It is idempotent.
    """
    warnings.filterwarnings("ignore", module=_WARNING_MODULES)
    for name in _LOGGER_NAMES:
        logging.getLogger(name).addFilter(_discard_record)


def _discard_record(record: logging.LogRecord) -> bool:
    return False
