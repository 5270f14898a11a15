"""The execution context of scans. No setting here affects a result."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

# With more threads the GIL limits throughput, while each thread still holds blocks in memory.
MAX_DEFAULT_THREAD_COUNT = 4


def get_cpu_count() -> int:
    """Return the number of logical CPUs that this process may use."""
    return os.process_cpu_count() or 1


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """The resources that scans use.

    Attributes:
        thread_count: The maximum number of worker threads in a scan.
        progress: Called as `progress(label, processed_pixel_count, total_pixel_count)` after each block.
        temporary_directory: Where large intermediate images are stored; by default the system's directory.
    """

    thread_count: int = field(default_factory=lambda: min(get_cpu_count(), MAX_DEFAULT_THREAD_COUNT))
    progress: Callable[[str, int, int], None] | None = None
    temporary_directory: Path | None = None


_current_runtime: ContextVar[Runtime] = ContextVar("runtime")


def get_runtime() -> Runtime:
    """Return the runtime of the innermost `use_runtime` context, or the default runtime."""
    return _current_runtime.get(None) or Runtime()


@contextmanager
def use_runtime(runtime: Runtime) -> Iterator[None]:
    """Make `runtime` the current runtime for the duration of the `with` statement."""
    with _current_runtime.set(runtime):
        yield
