"""Conversion of the exceptions of drivers and file libraries to errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager

from brightcli.errors import BrightcliError

TRUNCATED_MESSAGE = "the file is truncated: its pixel data is incomplete"
INVALID_HEADER_MESSAGE = "the file is damaged or truncated: its header cannot be parsed"
_MAX_DETAIL_LENGTH = 160


class UnreadableFileError(Exception):
    """A driver rejects a file. The message gives the cause, and `wrap_read_errors` adds the file name."""


@contextmanager
def wrap_read_errors(file_name: str) -> Iterator[None]:
    """Convert any exception in the `with` block to a `BrightcliError` whose subject is `file_name`."""
    try:
        yield
    except BrightcliError:
        raise
    except Exception as error:  # decoders raise every type of exception on damaged data
        raise BrightcliError(_describe_read_error(error), file_name) from error


def _describe_read_error(error: Exception) -> str:
    if isinstance(error, UnreadableFileError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory while decoding; convert it to a tiled TIFF"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot be read: {error.strerror.lower()}"
    detail = " ".join(str(error).split())[:_MAX_DETAIL_LENGTH] or type(error).__name__
    return f"the file is damaged or truncated ({detail}); copy or export it again"


@contextmanager
def wrap_write_errors(file_name: str) -> Iterator[None]:
    """Convert an `OSError` in the `with` block to a `BrightcliError` whose subject is `file_name`."""
    try:
        yield
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise BrightcliError(f"cannot be written: {cause}", file_name) from error
