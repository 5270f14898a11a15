"""Converts termination signals to an exception, so that a process removes its temporary files."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

if sys.platform == "win32":
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
else:
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopSignalInterrupt(KeyboardInterrupt):
    """The process received one of `STOP_SIGNALS`. `status` is the conventional exit status."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.status = 128 + signal_number


def install_stop_handlers() -> None:
    """Raise `StopSignalInterrupt` on the first of `STOP_SIGNALS`. Ignored ones, as by nohup, stay so."""
    for signal_number in STOP_SIGNALS:
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, _handle_stop_signal)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Defer `STOP_SIGNALS`; in a process started within the context, until it installs its handlers."""
    if sys.platform == "win32":  # has no signal masks
        yield
    else:
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _handle_stop_signal(signal_number: int, frame: FrameType | None) -> None:
    # A second signal must not interrupt the cleanup. With SIG_IGN, Python would report a pending one.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, lambda *_: None)
    raise StopSignalInterrupt(signal_number)
