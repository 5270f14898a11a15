"""GDAL's sidecar files: `.aux.xml` and world files."""

from pathlib import Path
from typing import Any

from brightcli.formats.errors import UnreadableFileError
from brightcli.formats.gdal_metadata import NODATA_COLOR_KEY, apply_band_property, parse_xml
from brightcli.formats.geotiff import apply_georeference
from brightcli.formats.metadata import Metadata

# The elements of an `.aux.xml` file that hold a georeference. Most such files have only statistics.
_GEOREFERENCE_ELEMENTS = ("SRS", "GeoTransform", "GCPList", "Metadata[@domain='RPC']", ".//GeodataXform")


def apply_sidecars(path: Path, metadata: Metadata, shape: tuple[int, ...]) -> None:
    """Update `metadata` from the sidecar files of `path`, and resolve the georeference.

    `shape` ends in (Y, X, samples). As in GDAL, `.aux.xml` overrides the image, which overrides a
    world file.
    """
    sidecars = {}
    auxiliary_path = Path(f"{path}.aux.xml")
    if auxiliary_path.is_file():
        metadata.sidecar_paths.append(auxiliary_path)
        content = auxiliary_path.read_bytes()
        try:
            dataset = parse_xml(content)
        except SyntaxError as error:
            raise UnreadableFileError(f"{auxiliary_path.name} is not valid XML; repair it") from error
        _apply_band_metadata(dataset, metadata, band_count=shape[-1])
        if any(dataset.find(element) is not None for element in _GEOREFERENCE_ELEMENTS):
            sidecars[".aux.xml"] = content
    if world_file_path := _find_world_file(path):
        metadata.sidecar_paths.append(world_file_path)
        sidecars[".wld"] = world_file_path.read_bytes()
    apply_georeference(metadata, (shape[-3], shape[-2]), sidecars)


def _apply_band_metadata(dataset: Any, metadata: Metadata, band_count: int) -> None:
    if color := dataset.findtext(f"Metadata/MDI[@key='{NODATA_COLOR_KEY}']"):
        metadata.nodata_color = tuple(map(float, color.split()))
    band_nodata = dict.fromkeys(range(band_count), metadata.nodata)
    for band in dataset.findall("PAMRasterBand"):
        channel = int(band.get("band")) - 1
        if channel in band_nodata and (nodata := band.findtext("NoDataValue")):
            band_nodata[channel] = float(nodata)
        for element in band:
            apply_band_property(metadata, channel, element.tag.lower(), element.text or "")
    if len(set(map(repr, band_nodata.values()))) == 1:  # NaN is unequal to itself
        metadata.nodata = band_nodata[0]
    else:
        metadata.nodata = None
        metadata.band_nodata = {channel: value for channel, value in band_nodata.items() if value is not None}


def _find_world_file(path: Path) -> Path | None:
    suffix = path.suffix
    if len(suffix) < 4:
        return None
    letter = "W" if suffix.isupper() else "w"
    candidate_suffixes = (suffix[:2] + suffix[-1] + letter, suffix + letter, ".wld")
    return next(filter(Path.is_file, map(path.with_suffix, candidate_suffixes)), None)
