"""Standard streams that discard their output once the reader has gone."""

import errno
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO

# A closed pipe (EINVAL on Windows), a closed descriptor and a terminal that has hung up.
_CLOSED_STREAM_ERRNOS = (errno.EPIPE, errno.EINVAL, errno.ECONNRESET, errno.EBADF, errno.EIO)


def guard_standard_streams() -> None:
    """Make a closed stdout or stderr affect neither the output files nor the exit status."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        setattr(sys, name, _GuardedStream(stream, is_result=name == "stdout"))


class _GuardedStream:
    """A proxy for a text stream. If `is_result`, other errors, such as a full disk, are raised once."""

    def __init__(self, stream: TextIO, *, is_result: bool) -> None:
        self._stream = stream
        self._is_result = is_result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._call(self._stream.flush)

    def _call(self, operation: Callable[[], object]) -> None:
        try:
            operation()
        except OSError as error:
            # Otherwise the buffered text would fail again when the interpreter flushes it on exit.
            with open(os.devnull, "w") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())
            if self._is_result and error.errno not in _CLOSED_STREAM_ERRNOS:
                raise OSError(error.errno, error.strerror, "stdout") from None
