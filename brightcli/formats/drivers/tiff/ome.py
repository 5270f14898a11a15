"""Reading OME-XML: the files of a set, and the acquisition metadata of each image."""

from pathlib import Path
from typing import Any

import tifffile

from brightcli.formats.drivers.tiff.header import OmeImage
from brightcli.formats.errors import UnreadableFileError
from brightcli.formats.gdal_metadata import parse_xml


def find_companion_file(path: Path, xml: str | None) -> Path | None:
    """Return the file that has the metadata of `path`, if `xml` only refers to it."""
    reference = parse_xml(xml).find("{*}BinaryOnly") if xml and "BinaryOnly" in xml else None
    return None if reference is None else path.parent / reference.get("MetadataFile", "")


def read_companion_xml(path: Path) -> str:
    """Return the OME-XML of a companion file, which is XML or another OME-TIFF."""
    if not path.is_file():
        raise UnreadableFileError(f"its axes are defined in {path.name}, which is missing; restore that file")
    if path.suffix.lower() in (".ome", ".xml"):
        return path.read_text(encoding="utf-8-sig")
    with tifffile.TiffFile(path) as tiff:
        return tiff.ome_metadata or ""


def list_set_files(path: Path) -> list[Path]:
    """Return the files that the OME-XML of `path` refers to. A file that was renamed is not in its set."""
    with tifffile.TiffFile(path) as tiff:
        xml = tiff.ome_metadata
    if companion_path := find_companion_file(path, xml):
        xml = read_companion_xml(companion_path)
    references = parse_xml(xml).iterfind(".//{*}TiffData/{*}UUID") if xml else ()
    paths = {path.parent / reference.get("FileName", path.name) for reference in references}
    if path not in paths:
        return []
    return sorted(paths) + ([companion_path] if companion_path and companion_path not in paths else [])


def parse_ome_images(xml: str) -> list[OmeImage]:
    """Return the metadata of each Image element that has pixels."""
    images = parse_xml(xml).iterfind("{*}Image")
    return [_parse_image(image, pixels) for image in images for pixels in image.iterfind("{*}Pixels")]


def _parse_image(image: Any, pixels: Any) -> OmeImage:
    stage_position: dict[str, str] = {}
    for label in image.iterfind("{*}StageLabel"):
        stage_position = {f"Position{key}": value for key, value in label.items() if key != "Name"}
    planes = {
        tuple(int(plane.get(f"The{axis}", 0)) for axis in "TZC"): dict(plane.attrib)
        for plane in pixels.iterfind("{*}Plane")
    }
    return OmeImage(
        name=image.get("Name"),
        acquisition_date=image.findtext("{*}AcquisitionDate"),
        pixels=dict(pixels.attrib),
        stage_position=stage_position,
        channels=[dict(channel.attrib) for channel in pixels.iterfind("{*}Channel")],
        planes=planes,
    )
