"""The metadata of an image file: pixel size, georeference, nodata value and provenance."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from brightcli.blocks import Array
from brightcli.formats.errors import UnreadableFileError
from brightcli.provenance import Provenance
from brightcli.spatial.georeference import Georeference
from brightcli.spatial.spacing import Spacing


class FormatHeader:
    """Base of the dataclasses in which a driver passes format-specific fields from input to output."""


class TiffTag(NamedTuple):
    """A TIFF tag, in the form of an item of tifffile's `extratags`."""

    code: int
    dtype: str
    value_count: int
    value: Any
    first_page_only: bool = True


@dataclass(kw_only=True)
class Metadata:
    """The metadata that a driver extracts from a file.

    Attributes:
        spacing: The pixel size, if the file gives it in a unit of length.
        spacing_warning: Why `spacing` is missing or inexact.
        time_step: The interval between time points in seconds, if the file gives it.
        georeference: The mapping from pixel indices to world coordinates.
        geotiff_tags: The georeference as GeoTIFF tags, which JPEG 2000 and sidecar files also provide.
        georeferenced_jp2: The file, if it is a JPEG 2000 file with a GeoJP2 or GMLJP2 box.
        axis_coordinates: The world coordinate of each index of a spectral or polarization axis, by its type.
        is_bottom_up: Whether the first row is the bottom of the image; None unless the file states it.
        nodata: The value of invalid pixels.
        band_nodata: Replaces `nodata` for each channel index, if the channels have different values.
        nodata_color: The value of each channel at invalid pixels, which match in all channels.
        infers_fill: Whether an `UntaggedFillDetector` finds the invalid pixels.
        is_nodata_overridden: Whether `nodata` comes from the user instead of the file.
        provenance: How the file was computed, if it is a p-value map.
        map_resolution: The step between the p-values that a quantized map can store, or 0.
        channel_names: The name of each channel, by index. Unnamed channels are omitted.
        bayer_pattern: See `Image.bayer_pattern`.
        band_units: GDAL's "scale", "offset" and "unittype" as text, by channel index.
        header: The format-specific fields that an output of the same format keeps.
        warnings: Messages for the user, without the file name.
        sidecar_paths: The other files on which the image depends.
    """

    spacing: Spacing | None = None
    spacing_warning: str | None = None
    time_step: float | None = None
    georeference: Georeference | None = None
    geotiff_tags: tuple[TiffTag, ...] = ()
    georeferenced_jp2: Path | None = None
    axis_coordinates: dict[str, Array] = field(default_factory=dict)
    is_bottom_up: bool | None = None
    nodata: float | None = None
    band_nodata: dict[int, float] = field(default_factory=dict)
    nodata_color: tuple[float, ...] = ()
    infers_fill: bool = False
    is_nodata_overridden: bool = False
    provenance: Provenance | None = None
    map_resolution: float = 0.0
    channel_names: dict[int, str] = field(default_factory=dict)
    bayer_pattern: str | None = None
    band_units: dict[int, dict[str, str]] = field(default_factory=dict)
    header: FormatHeader | None = None
    warnings: list[str] = field(default_factory=list)
    sidecar_paths: list[Path] = field(default_factory=list)

    def get_header[T: FormatHeader](self, header_type: type[T]) -> T | None:
        """Return `header` if it is a `header_type`, and None if the file has another format."""
        return self.header if isinstance(self.header, header_type) else None


def serialize_provenance(provenance: Provenance) -> str:
    """Return the line of JSON that a map file stores."""
    return json.dumps(asdict(provenance), separators=(",", ":"))


def parse_provenance(text: str | bytes) -> Provenance:
    """Invert `serialize_provenance`. Raise `UnreadableFileError` if `text` is invalid."""
    try:
        fields = json.loads(text)
        return Provenance(**{key: _convert_lists_to_tuples(value) for key, value in fields.items()})
    except (ValueError, TypeError, AttributeError) as error:
        raise UnreadableFileError("the map's provenance record is invalid; compute the map again") from error


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value
