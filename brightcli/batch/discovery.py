"""Groups input files into items, from directories, lists of files or a manifest."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from brightcli.batch.output_names import get_report_path
from brightcli.commands.base import Task
from brightcli.commands.input_names import (
    get_item_name,
    is_directory_input,
    parse_input_name,
    remove_duplicate_set_members,
)
from brightcli.commands.roles import InputKey, get_input_role
from brightcli.errors import BrightcliError
from brightcli.formats import is_image_name, list_dicom_files

# The paths are strings because a long batch has many, and a `Path` takes several times the memory.
type PathsByName = dict[str, str]


class ItemTable(NamedTuple):
    """The input files of all items.

    Attributes:
        names: The item names, in order.
        columns: For each input that varies, its path by item name.
        shared_paths: The inputs that all items have in common.
        naming_input: The input from which an output takes its default suffix.
        errors: For each item that lacks a file, the message with which it fails.
        manifest_cells: For each item, the cells of the manifest's columns that name no input.
    """

    names: list[str]
    columns: dict[InputKey, PathsByName]
    shared_paths: dict[InputKey, Path]
    naming_input: InputKey
    errors: Mapping[str, str] = {}
    manifest_cells: Mapping[str, Mapping[str, str]] = {}

    def get_input_paths(self, name: str) -> dict[InputKey, Path]:
        """Return the inputs of the item `name`."""
        item_paths = {key: Path(column[name]) for key, column in self.columns.items() if name in column}
        return self.shared_paths | item_paths


def find_items(
    task: Task, inputs: Mapping[InputKey, Sequence[Path]], manifest_path: Path | None
) -> ItemTable:
    """Pair the input files by name, or as the manifest lists them.

    Args:
        task: Defines the required inputs.
        inputs: Every input that the task accepts, with the files or directories given for it.
        manifest_path: Supplies the inputs for which `inputs` has no path.

    Raises:
        BrightcliError: A required input is missing, two items have one name, or no item is complete.
    """
    required_inputs = task.required_inputs
    last_input = required_inputs[-1]
    shared_paths = {
        key: paths[0] for key, paths in inputs.items() if len(paths) == 1 and not is_directory_input(paths[0])
    }
    scanned_columns = {
        key: list_image_files(paths) for key, paths in inputs.items() if paths and key not in shared_paths
    }
    manifest = _Manifest({}, {})
    if manifest_path:
        manifest = _read_manifest_columns(task, inputs, manifest_path)
        names = list(manifest.other_cells)
    elif missing := [get_input_role(key).upper() for key in required_inputs if not inputs[key]]:
        raise BrightcliError(
            f"{task.command} needs {' and '.join(missing)} (see brightcli {task.command} --help)"
        )
    elif not scanned_columns:
        return ItemTable([get_item_name(shared_paths[last_input])], {}, shared_paths, last_input)
    else:
        if last_input in shared_paths and _has_counterpart(shared_paths[last_input], scanned_columns):
            scanned_columns[last_input] = list_image_files([shared_paths.pop(last_input)])
        # A list of files is a selection, for which a directory of masks may have further files.
        is_selection = last_input in scanned_columns and not any(map(is_directory_input, inputs[last_input]))
        named_columns = [
            column for key, column in scanned_columns.items() if key in required_inputs or not is_selection
        ]
        names = sorted(set().union(*named_columns), key=get_natural_sort_key)
    columns = manifest.columns | scanned_columns
    naming_input = next((key for key in reversed(required_inputs) if key in columns), last_input)
    errors = {}
    for name in names:
        if missing := [str(key) for key, column in scanned_columns.items() if name not in column]:
            paths = ", ".join(column[name] for column in columns.values() if name in column)
            errors[name] = (
                f"{paths}: unpaired, as no {' or '.join(missing)} image is named {name}; "
                "add it, or list the items with --pairs"
            )
    if len(errors) == len(names):
        first_paths = " and ".join(next(iter(column.values())) for column in columns.values())
        raise BrightcliError(
            f"no files have matching names (the first are {first_paths}); list the pairs with --pairs, "
            "or join the band files of one image with commas"
        )
    return ItemTable(names, columns, shared_paths, naming_input, errors, manifest.other_cells)


def list_image_files(paths: Sequence[Path]) -> PathsByName:
    """Return the files in `paths` and the images in its directories, by item name, in natural order.

    The files of a multi-file image are one item, which is named after the first. A subdirectory of
    DICOM slices is one item too.

    Raises:
        BrightcliError: A directory contains no image, or two files have the same stem.
    """
    names_by_path: list[tuple[str, str]] = []
    for path in paths:
        if not is_directory_input(path):
            names_by_path.append((str(path), get_item_name(path)))
            continue
        directory = parse_input_name(path)
        file_paths = sorted(_scan_directory(directory.path))
        if not file_paths:
            raise BrightcliError("contains no images; subdirectories are not searched", str(path))
        names_by_path += [
            (directory.qualify_path(file_path), get_item_name(file_path)) for file_path in file_paths
        ]
    item_names = dict(names_by_path)
    paths_by_name: PathsByName = {}
    for file_path in remove_duplicate_set_members(file_path for file_path, _ in names_by_path):
        name = item_names[file_path]
        if name in paths_by_name:
            raise BrightcliError(
                f"{paths_by_name[name]} and {file_path} would both be named {name}; "
                "rename one, or use --pairs"
            )
        paths_by_name[name] = file_path
    return {name: paths_by_name[name] for name in sorted(paths_by_name, key=get_natural_sort_key)}


def reject_nested_images(directory: Path, used_directories: Iterable[Path]) -> None:
    """Raise `BrightcliError` if `directory` has a subdirectory with images that are not used or outputs."""
    used_paths = set(map(os.path.realpath, used_directories))
    for parent, directory_names, file_names in os.walk(directory):
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        names = set(file_names)
        has_unread_images = any(
            is_image_name(name) and get_report_path(Path(name)).name not in names for name in names
        )
        if list_dicom_files(Path(parent)):
            has_unread_images = Path(parent).parent != directory
        if has_unread_images and parent != str(directory) and os.path.realpath(parent) not in used_paths:
            raise BrightcliError(
                "has images that the gate would not cover, since subdirectories are not searched; "
                "specify the files, or list them with --pairs",
                parent,
            )


def _scan_directory(path: Path) -> list[str]:
    with os.scandir(path) as entries:
        return [entry.path for entry in entries if _is_image_entry(entry)]


def _is_image_entry(entry: os.DirEntry[str]) -> bool:
    if entry.is_dir():
        return not entry.name.startswith(".") and bool(list_dicom_files(Path(entry.path)))
    return is_image_name(entry.name)


def _has_counterpart(path: Path, columns: Mapping[InputKey, PathsByName]) -> bool:
    """Return whether a column has another file with the item name of `path`.

    `path` is then one item, as from a wildcard that matches one file, and not the input of every item.
    """
    name = get_item_name(path)
    return any(
        name in column and os.path.realpath(column[name]) != os.path.realpath(path)
        for column in columns.values()
    )


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that ignores case and compares digits as numbers, so that 2 precedes 10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


class _Manifest(NamedTuple):
    """The paths of each input, and the other cells of each item in order."""

    columns: dict[InputKey, PathsByName]
    other_cells: dict[str, Mapping[str, str]]


def _read_manifest_columns(task: Task, inputs: Mapping[InputKey, Sequence[Path]], path: Path) -> _Manifest:
    from brightcli.batch.manifest import create_line_error, read_manifest, resolve_manifest_path

    required_inputs = [key for key in task.required_inputs if not inputs[key]]
    if not required_inputs:
        raise BrightcliError(f"--pairs {path} lists the images; omit them from the command line")
    inputs_by_heading = {str(key): key for key in inputs} | dict(task.column_aliases)
    rows = list(read_manifest(path, inputs_by_heading, required_inputs))
    if not rows:
        raise BrightcliError("has no rows below its header", str(path))
    for row in rows:
        for key, cell in row.paths.items():
            if inputs.get(key):
                raise BrightcliError(
                    f"has a {key} column, and the command line specifies {key} too; remove one", str(path)
                )
            row.paths[key] = str(resolve_manifest_path(cell, path.parent))
    # An item without a name takes it from the column with the most distinct stems.
    naming_input = max(
        reversed(required_inputs), key=lambda key: len({get_item_name(row.paths[key]) for row in rows})
    )
    line_numbers: dict[str, int] = {}
    other_cells: dict[str, Mapping[str, str]] = {}
    columns: dict[InputKey, PathsByName] = {key: {} for key in required_inputs}
    for row in rows:
        name = row.name or get_item_name(row.paths[naming_input])
        if re.search(r"^\.|[/\\]", name) or os.path.splitdrive(name)[0]:
            raise create_line_error(
                path, row.line_number, f"the name {name!r} must not contain a slash or start with a dot"
            )
        if line_numbers.setdefault(name, row.line_number) != row.line_number:
            raise BrightcliError(
                f"both items would be named {name}; give them distinct names in a name column",
                f"{path}, lines {line_numbers[name]} and {row.line_number}",
            )
        for key, file_path in row.paths.items():
            columns.setdefault(key, {})[name] = file_path
        other_cells[name] = row.other_cells
    return _Manifest(columns, other_cells)
