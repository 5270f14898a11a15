import errno
import itertools
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from brightcli.batch.transaction import OutputTransaction
from brightcli.errors import BrightcliError


def write_outputs(final_paths, text, before_commit=lambda: None):
    with OutputTransaction(final_paths) as transaction:
        for role in final_paths:
            transaction.temporary_paths[role].write_text(text)
        before_commit()


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_exception_preserves_previous_outputs(tmp_path):
    final_paths = {"report": tmp_path / "r", "output": tmp_path / "o"}
    write_outputs(final_paths, "old")
    with pytest.raises(ZeroDivisionError):
        write_outputs(final_paths, "new", lambda: 1 / 0)
    assert read_directory(tmp_path) == {"r": "old", "o": "old"}


@pytest.mark.parametrize("failing_index", range(6))
@pytest.mark.parametrize("is_interrupt", [False, True])
def test_failure_of_any_rename_restores_previous_files(tmp_path, monkeypatch, failing_index, is_interrupt):
    """The commit has 6 renames: 3 files are moved aside, and 3 are installed."""
    previous_files = {"r": "old", "o": "old", "obsolete": "old"}
    write_outputs({name: tmp_path / name for name in previous_files}, "old")
    rename_indices, original_replace = itertools.count(), Path.replace

    def replace(source, destination):
        should_fail = next(rename_indices) == failing_index
        if should_fail and not is_interrupt:
            raise PermissionError(errno.EACCES, "Permission denied")
        original_replace(source, destination)
        if should_fail:
            raise KeyboardInterrupt

    def run_transaction():
        with OutputTransaction({name: tmp_path / name for name in ("r", "new", "o")}) as transaction:
            for path in transaction.temporary_paths.values():
                path.write_text("new")
            transaction.remove_on_commit([tmp_path / "obsolete"])

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt if is_interrupt else BrightcliError):
        run_transaction()
    assert read_directory(tmp_path) == previous_files
    run_transaction()
    assert read_directory(tmp_path) == {"r": "new", "new": "new", "o": "new"}


def test_file_system_without_locks_is_writable(tmp_path, monkeypatch):
    def reject_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", reject_lock)
    write_outputs({"output": tmp_path / "o"}, "new")
    assert read_directory(tmp_path) == {"o": "new"}


def test_replacing_a_symlink_preserves_its_mode_and_its_target(tmp_path):
    (tmp_path / "target").write_text("old")
    (tmp_path / "target").chmod(0o600)
    (tmp_path / "link").symlink_to("target")
    write_outputs({"output": tmp_path / "link"}, "new")
    assert read_directory(tmp_path) == {"target": "old", "link": "new"}
    assert stat.S_IMODE((tmp_path / "link").stat().st_mode) == 0o600


def test_names_of_maximum_length_are_written(tmp_path):
    final_paths = {suffix: tmp_path / ("é" * 127 + suffix) for suffix in "ab"}
    write_outputs(final_paths, "new")
    assert read_directory(tmp_path) == {path.name: "new" for path in final_paths.values()}


def test_concurrent_transactions_are_serialized(tmp_path):
    final_paths = {"report": tmp_path / "r", "output": tmp_path / "o"}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write_outputs(final_paths, str(number)), range(40)))
    assert (len(read_directory(tmp_path)), len(set(read_directory(tmp_path).values()))) == (2, 1)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_unwritable_directory_raises_on_entry(tmp_path):
    tmp_path.chmod(0o500)
    with pytest.raises(BrightcliError, match="permission denied"):
        OutputTransaction({"output": tmp_path / "o"}).__enter__()
