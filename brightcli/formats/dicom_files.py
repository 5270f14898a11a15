"""The recognition of a directory of DICOM slices, which needs no DICOM library."""

import os
from contextlib import suppress
from pathlib import Path

from brightcli.formats.registry import DICOM_SUFFIXES, get_suffix, has_dicom_signature, is_image_name


def list_dicom_files(directory: Path) -> list[Path]:
    """Return the sorted DICOM files of `directory`, if it is a series, and otherwise an empty list.

    It is a series if DICOM files outnumber its other images. Their names may have any suffix, or none.
    """
    candidates, other_image_names = classify_files(directory)
    if len(candidates) <= len(other_image_names):
        return []
    paths = [path for name in sorted(candidates) if _is_dicom_file(path := directory / name)]
    return paths if len(paths) > len(other_image_names) else []


def classify_files(directory: Path) -> tuple[list[str], list[str]]:
    """Return the names of the files in `directory` that may be DICOM slices, and those of other images."""
    candidates: list[str] = []
    other_image_names: list[str] = []
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            name = entry.name
            if not name.startswith(".") and name.upper() != "DICOMDIR" and entry.is_file():
                is_other_image = is_image_name(name) and get_suffix(name) not in DICOM_SUFFIXES
                (other_image_names if is_other_image else candidates).append(name)
    return candidates, other_image_names


def _is_dicom_file(path: Path) -> bool:
    with suppress(OSError):
        return get_suffix(path) in DICOM_SUFFIXES or has_dicom_signature(path)
    return False
