"""Formats any exception as one line for the command line."""

import os
import sys

from brightcli.errors import BrightcliError, format_command_line_term


def describe_error(error: Exception) -> str:
    """Return the cause of `error` and its remedy. Print its traceback if BRIGHTCLI_TRACEBACK is set."""
    if os.environ.get("BRIGHTCLI_TRACEBACK"):
        sys.__excepthook__(type(error), error, error.__traceback__)
    if isinstance(error, BrightcliError):
        return error.format(format_command_line_term)
    if isinstance(error, MemoryError):
        return "out of memory; reduce --jobs, or save the inputs as tiled TIFF, which is read in blocks"
    if isinstance(error, UnicodeEncodeError):
        return (
            f"{error.object}: cannot be encoded as {error.encoding}; use a UTF-8 locale, or set PYTHONUTF8=1"
        )
    if isinstance(error, OSError) and error.strerror:
        return ": ".join(str(part) for part in (error.filename, error.strerror.lower()) if part)
    return f"internal error in brightcli: {error!r}; set BRIGHTCLI_TRACEBACK=1 for a traceback"
