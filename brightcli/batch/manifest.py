"""Reads a `--pairs` manifest: a CSV file, in any of the forms that spreadsheets save."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from brightcli.commands.roles import MASK_ROLES, Input, InputKey, NumberedInput
from brightcli.errors import BrightcliError
from brightcli.formats import split_band_list

# A spreadsheet's delimiter depends on the locale. The one that yields the required headings is used.
DELIMITERS = ",;\t|"
# A heading that is a known one followed by one of these is probably meant as that column.
_HEADING_SUFFIXES = ("file", "files", "filename", "path", "paths", "image")

type _Column = InputKey | Literal["name"]


class ManifestRow(NamedTuple):
    """One item: its line number from 1, its `name` cell, its nonempty path cells and its other cells."""

    line_number: int
    name: str | None
    paths: dict[InputKey, str]
    other_cells: dict[str, str]


def read_manifest(
    path: Path, inputs_by_heading: Mapping[str, InputKey], required_inputs: Collection[InputKey]
) -> Iterator[ManifestRow]:
    """Yield the rows of a manifest, skipping a title, empty rows and repeated headers.

    Args:
        path: A UTF-8 CSV file.
        inputs_by_heading: The input that each lowercase heading names. If one is a map, mask or exclusion,
            further ones may be numbered from 2.
        required_inputs: The inputs that the header and every row must have.

    Raises:
        BrightcliError: The file is not UTF-8, has no header or a misspelled heading, or has an incomplete
            or ambiguous row.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BrightcliError('is not UTF-8 text; save it as "CSV UTF-8"', str(path)) from None
    lines = io.StringIO(text).readlines()
    columns_by_heading: dict[str, _Column] = {**inputs_by_heading, "name": "name"}
    header_line_number, delimiter, headings = _find_header(path, lines, columns_by_heading, required_inputs)
    columns = _parse_headings(headings, columns_by_heading)
    other_headings = {
        index: heading for index, heading in enumerate(headings) if heading and not columns[index]
    }
    _validate_headings(path, header_line_number, columns, other_headings.values(), columns_by_heading)
    reader = csv.reader(lines[header_line_number:], delimiter=delimiter, skipinitialspace=True)
    try:
        for raw_cells in reader:
            line_number = header_line_number + reader.line_num
            cells = [cell.strip() for cell in raw_cells]
            values = _parse_row(path, line_number, cells, columns, delimiter)
            if not values or _parse_headings(cells, columns_by_heading) == columns:
                continue
            if missing_inputs := [key for key in required_inputs if key not in values]:
                raise create_line_error(
                    path, line_number, f"has no {missing_inputs[0]} file; fill or delete the row"
                )
            paths = {column: value for column, value in values.items() if column != "name"}
            cells += [""] * (len(headings) - len(cells))
            other_cells = {heading: cells[index] for index, heading in other_headings.items()}
            yield ManifestRow(line_number, values.get("name"), paths, other_cells)
    except csv.Error as error:
        raise create_line_error(path, header_line_number + reader.line_num, str(error)) from None


def resolve_manifest_path(cell: str, manifest_directory: Path) -> Path:
    """Return the path in `cell`. Backslashes are separators unless a file has that literal name."""
    path = manifest_directory / os.path.expanduser(cell)
    if len(band_names := split_band_list(cell)) > 1 and not os.path.lexists(path):
        band_paths = (resolve_manifest_path(str(band_name), manifest_directory) for band_name in band_names)
        return Path(",".join(map(str, band_paths)))
    if "\\" in cell and not os.path.lexists(path):
        return manifest_directory / cell.replace("\\", "/")
    return path


def create_line_error(path: Path, line_number: int, message: str) -> BrightcliError:
    """Return an error about one line of the manifest `path`."""
    return BrightcliError(message, f"{path}, line {line_number}")


def _parse_row(
    path: Path, line_number: int, cells: list[str], columns: list[_Column | None], delimiter: str
) -> dict[_Column, str]:
    """Return the nonempty cells of the known columns. `line_number` is the row's last line."""
    if any(cells[len(columns) :]):
        raise create_line_error(
            path, line_number, f"has more cells than the header; quote names that contain {delimiter!r}"
        )
    values = {column: cell for column, cell in zip(columns, cells, strict=False) if column and cell}
    text = "".join(values.values())
    if "\n" in text:
        first_line_number = line_number - sum(cell.count("\n") for cell in cells)
        raise create_line_error(path, first_line_number, "a name spans several lines; close its quote")
    if re.search(r"[\x00-\x1f]", text):
        raise create_line_error(path, line_number, "a name contains a control character; remove it")
    return values


def _find_header(
    path: Path,
    lines: list[str],
    columns_by_heading: Mapping[str, _Column],
    required_inputs: Collection[InputKey],
) -> tuple[int, str, list[str]]:
    """Return the number, the delimiter and the cells of the first line with the required headings."""
    for line_number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            reader = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
            headings = [cell.strip() for cell in next(reader)]
            if set(required_inputs) <= set(_parse_headings(headings, columns_by_heading)):
                return line_number, delimiter, headings
    raise BrightcliError(
        f"has no header row with the columns {', '.join(map(str, required_inputs))}", str(path)
    )


def _parse_headings(headings: list[str], columns_by_heading: Mapping[str, _Column]) -> list[_Column | None]:
    def parse_heading(heading: str) -> _Column | None:
        if match := re.fullmatch(r"([a-z]+)([2-9]|[1-9][0-9]{1,8})", heading):
            first_key = columns_by_heading.get(match[1])
            if isinstance(first_key, NumberedInput) and first_key.role == match[1]:
                return NumberedInput(first_key.role, int(match[2]))
            if first_key in MASK_ROLES:
                return NumberedInput(Input(match[1]), int(match[2]))
        return columns_by_heading.get(heading)

    return [parse_heading(heading.lower()) for heading in headings]


def _validate_headings(
    path: Path,
    line_number: int,
    columns: list[_Column | None],
    other_headings: Collection[str],
    known_headings: Collection[str],
) -> None:
    """Raise if a column occurs twice, or one of `other_headings` resembles a known heading."""
    for column, count in Counter([*filter(None, columns), *other_headings]).items():
        if count > 1:
            raise create_line_error(path, line_number, f"has two {column} columns; remove one")
    for heading in other_headings:
        for known_heading in known_headings:
            if _is_near_miss(heading, known_heading):
                raise create_line_error(
                    path,
                    line_number,
                    f"the column {heading!r} would not be read; rename it to {known_heading}, "
                    "or to a dissimilar name to have it copied to --summary",
                )


def _is_near_miss(heading: str, known_heading: str) -> bool:
    """Return whether `heading` differs only by punctuation, a number, a suffix or one typing error."""
    letters = "".join(filter(str.isalpha, heading.lower()))
    if letters.startswith(known_heading) and letters[len(known_heading) :] in ("", *_HEADING_SUFFIXES):
        return True
    # The first letter is rarely mistyped, and it distinguishes many words, such as task from mask.
    for index in range(1, len(known_heading) + 1):
        prefix, rest = known_heading[:index], known_heading[index:]
        # An inserted letter; a replaced or missing one; two transposed ones.
        if re.fullmatch(f"{prefix}(.{rest}|.?{rest[1:]}|{rest[:2][::-1]}{rest[2:]})", letters):
            return True
    return False
