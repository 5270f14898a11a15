"""The command line. Start-up dominates a small run, so each module imports only what it needs."""

import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn

from brightcli.cli.streams import guard_standard_streams

_M_ARENA_MAX = -8  # from glibc's malloc.h
_THREAD_COUNT_VARIABLES = (
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def main() -> NoReturn:
    """Configure the process, run the command line in `sys.argv`, and exit with its status."""
    gc.disable()  # imports create no garbage; collection resumes when the command starts
    try:
        _configure_process()
        from brightcli.batch.signals import install_stop_handlers
        from brightcli.cli.app import run

        install_stop_handlers()
        exit_status = run()
    except KeyboardInterrupt:
        exit_status = 130
    gc.freeze()  # interpreter shutdown then skips its collections
    sys.exit(exit_status)


def _configure_process() -> None:
    """Set the process-wide state. This runs before `--help` too, so it must not import NumPy."""
    # Blocks already run in parallel threads. NumPy reads these variables once, on import.
    os.environ.update(dict.fromkeys(_THREAD_COUNT_VARIABLES, "1"))
    guard_standard_streams()
    _limit_malloc_arenas()


def _limit_malloc_arenas() -> None:
    """Make all threads share one glibc arena, so that each can reuse the memory that another freed."""
    if sys.platform == "linux":
        import ctypes

        with suppress(AttributeError):  # not glibc
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
