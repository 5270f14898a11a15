"""Writes a set of files as one transaction: all of them complete, or none."""

import errno
import os
import stat
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from filelock import FileLock

from brightcli.errors import BrightcliError

# Each lock holds a file descriptor, and one job may write thousands of files.
MAX_LOCKS_PER_DIRECTORY = 8
# Some cluster file systems have no locks.
_UNSUPPORTED_LOCK_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class OutputTransaction[Key]:
    """A context manager within which the caller writes `temporary_paths` instead of `final_paths`.

    On a normal exit, the files that were written are renamed in the order of `final_paths`. On an
    exception, also during these renames, the previous files remain. The temporary paths are hidden,
    deterministic and locked, so concurrent writers of one file are serialized, and the next writer removes
    what a killed one left.

    Raises:
        BrightcliError: An output cannot be written. An `OSError` within the context is converted too.
    """

    def __init__(self, final_paths: Mapping[Key, Path]) -> None:
        self.final_paths = final_paths
        self.temporary_paths = {key: _get_hidden_path(path, "part") for key, path in final_paths.items()}
        self._obsolete_paths: list[Path] = []
        self._cleanup = ExitStack()

    def remove_on_commit(self, paths: Iterable[Path]) -> None:
        """Make the removal of the existing files `paths` part of the transaction."""
        self._obsolete_paths += paths

    def __enter__(self) -> Self:
        try:
            output_counts: Counter[Path] = Counter()
            # Locking in sorted order prevents a deadlock between transactions.
            for key, final_path in sorted(self.final_paths.items(), key=lambda item: item[1]):
                output_counts[final_path.parent] += 1
                self._prepare_output(key, lock=output_counts[final_path.parent] <= MAX_LOCKS_PER_DIRECTORY)
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(
        self,
        exception_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._cleanup:
            if isinstance(error, OSError) and self.final_paths:
                final_paths = {str(path): self.final_paths[key] for key, path in self.temporary_paths.items()}
                directories = dict.fromkeys(str(path.absolute().parent) for path in final_paths.values())
                subject = final_paths.get(str(error.filename), " or ".join(directories))
                raise create_write_error(subject, error) from error
            if error is None:
                self._commit()

    def _prepare_output(self, key: Key, *, lock: bool) -> None:
        final_path, temporary_path = self.final_paths[key], self.temporary_paths[key]
        try:
            _require_regular_file_path(final_path)
            if lock:
                self._acquire_lock(_get_hidden_path(final_path, "lock"))
            self._cleanup.callback(temporary_path.unlink, missing_ok=True)
            temporary_path.unlink(missing_ok=True)
            _get_hidden_path(final_path, "old").unlink(missing_ok=True)
        except OSError as error:
            raise create_write_error(final_path, error) from error

    def _acquire_lock(self, path: Path) -> None:
        try:
            self._cleanup.enter_context(FileLock(path, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _UNSUPPORTED_LOCK_ERRNOS:
                raise
        # On Windows an open file cannot be unlinked, and FileLock removes it on release.
        if sys.platform != "win32":
            self._cleanup.callback(path.unlink, missing_ok=True)

    def _commit(self) -> None:
        renames = {self.final_paths[key]: path for key, path in self.temporary_paths.items() if path.exists()}
        _set_file_attributes(renames)
        # Every previous file is moved aside first, in reverse order. Even after a kill, the files that
        # exist are then a prefix of the previous set or of the new one.
        backups = {
            path: _get_hidden_path(path, "old")
            for path in [*self._obsolete_paths, *reversed(renames)]
            if os.path.lexists(path)
        }
        try:
            for final_path, backup_path in backups.items():
                _rename_file(final_path, backup_path, subject=final_path)
            for final_path, temporary_path in renames.items():
                _rename_file(temporary_path, final_path, subject=final_path)
        except BaseException:
            _undo_renames(renames, backups)
            raise
        for backup_path in backups.values():
            with suppress(OSError):  # the next transaction removes it
                backup_path.unlink()


def create_write_error(path: Path | str, error: OSError) -> BrightcliError:
    """Return the error for an output `path` that cannot be written because of `error`."""
    return BrightcliError(f"cannot be written: {(error.strerror or str(error)).lower()}", str(path))


def _require_regular_file_path(path: Path) -> None:
    if path.is_dir():
        raise BrightcliError("is a directory; specify a file to write", str(path))
    if (path.exists() and not path.is_file()) or path.absolute().parent == Path("/dev"):
        raise BrightcliError("is a device or pipe; specify a regular file to write", str(path))


def _set_file_attributes(temporary_paths: Mapping[Path, Path]) -> None:
    """Give the temporary files one mtime, and each the mode of the file that it replaces.

    With one mtime, Make finds no output older than another. Some network file systems permit neither call.
    """
    mtime_ns = None
    for final_path, temporary_path in temporary_paths.items():
        with suppress(OSError):
            if mtime_ns is None:  # the file server's clock may differ from this machine's
                os.utime(temporary_path)
                mtime_ns = temporary_path.stat().st_mtime_ns
            os.utime(temporary_path, ns=(mtime_ns, mtime_ns))
        with suppress(OSError):
            temporary_path.chmod(stat.S_IMODE(final_path.stat().st_mode))


def _rename_file(source: Path, destination: Path, *, subject: Path) -> None:
    try:
        source.replace(destination)
    except OSError as error:
        raise create_write_error(subject, error) from error


def _undo_renames(temporary_paths: Mapping[Path, Path], backups: Mapping[Path, Path]) -> None:
    """Undo the renames of a commit. An interrupt can occur anywhere, so the files show which were made."""
    for final_path, temporary_path in reversed([*temporary_paths.items()]):
        if not temporary_path.exists():
            with suppress(OSError):
                final_path.unlink()
    for final_path, backup_path in reversed([*backups.items()]):
        with suppress(OSError):
            backup_path.replace(final_path)


def _get_hidden_path(final_path: Path, extension: str) -> Path:
    """Return a path beside `final_path`, whose name is short even if that one has the maximum length."""
    checksum = zlib.crc32(os.fsencode(final_path.name))
    return final_path.parent / f".{final_path.name[:40]}.{checksum:08x}.{extension}"
