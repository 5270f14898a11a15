"""Resolves the name of an input, as the user gives it, to files. No other module interprets such a name."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from brightcli.formats import (
    get_band_list_name,
    list_dicom_files,
    resolve_image_files,
    split_band_list,
    split_name,
    split_selector,
)


class InputName(NamedTuple):
    """The parts of a name such as `quality.fits[DQ]:bits=3`.

    Attributes:
        path: The file, the directory, or the comma-separated files of an image's bands.
        selector: The image within the file, with its brackets; empty if there is none.
        rule: The text of an `ExclusionRule`, without its colon; empty if there is none.
    """

    path: Path
    selector: str = ""
    rule: str = ""

    @property
    def image_name(self) -> Path:
        """The name to pass to `formats.open_image`."""
        return Path(f"{self.path}{self.selector}")

    def qualify_path(self, file_path: str) -> str:
        """Return the name of `file_path`, a file of the directory `path`, with this selector and rule."""
        return file_path + self.selector + (f":{self.rule}" if self.rule else "")


def parse_input_name(name: Path | str) -> InputName:
    """Split `name` into its parts. The name of an existing file is never split."""
    text, rule = str(name), ""
    if (match := re.fullmatch(r"(.+):(\w+=[^/\\]*)", text)) and not os.path.lexists(text):
        text, rule = match.groups()
    path, selector = split_selector(text)
    # A selector after a directory applies to each of its files.
    match = re.fullmatch(r"(.+)\[([^][/\\]+)\]", text)
    if match and os.path.isdir(match[1]) and not os.path.lexists(text):
        path, selector = Path(match[1]), match[2]
    return InputName(path, "" if selector is None else f"[{selector}]", rule)


def is_directory_input(name: Path) -> bool:
    """Return whether `name` is a directory in which each image is an item, as opposed to a DICOM series."""
    path = parse_input_name(name).path
    return os.path.isdir(path) and not list_dicom_files(path)


def get_item_name(name: Path | str) -> str:
    """Return the name of an item that is named after the input `name`, such as its stem and selector."""
    image_name = parse_input_name(name).image_name
    if len(band_names := split_band_list(image_name)) > 1:
        return get_band_list_name(band_names)
    if os.path.isdir(image_name):
        return os.path.basename(os.path.abspath(image_name))
    return split_name(image_name)[0]


def list_input_files(name: Path | str) -> list[Path]:
    """Return the files that `name` refers to, without parsing them. `Image.paths` has their companions."""
    paths = [split_selector(band_name)[0] for band_name in split_band_list(parse_input_name(name).image_name)]
    return [file_path for path in paths for file_path in list_dicom_files(path) or [path]]


def get_format_example(name: Path) -> Path:
    """Return a file name in the format that outputs derived from the input `name` have by default."""
    return Path("volume.nii.gz") if os.path.isdir(name) else list_input_files(name)[0]


def remove_duplicate_set_members(names: Iterable[str]) -> Iterator[str]:
    """Yield `names`, but of the members of a multi-file image only the first. This parses file headers."""
    seen_members: set[tuple[str, str]] = set()
    for name in names:
        path, selector, _ = parse_input_name(name)
        if (os.path.abspath(path), selector) not in seen_members:
            if len(member_paths := resolve_image_files(path)) > 1:
                seen_members.update((os.path.abspath(member_path), selector) for member_path in member_paths)
            yield name
