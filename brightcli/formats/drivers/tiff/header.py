"""The fields that a TIFF output keeps from a TIFF input."""

from brightcli.formats.metadata import FormatHeader
from brightcli.structures import internal_dataclass

CFA_SHAPE_TAG = 33421
CFA_PATTERN_TAG = 33422
# The colors that the values of the CFAPattern tag denote.
CFA_COLORS = "RGB"
GDAL_METADATA_TAG = 42112
GDAL_NODATA_TAG = 42113


@internal_dataclass
class ImageJHeader:
    """Fields of an ImageJ description, as tifffile names them.

    Attributes:
        axis_fields: The time step and the origin.
        display_fields: The display mode and the lookup tables, which apply only to the input's channels.
        unit_fields: The function that converts values to physical units, with its coefficients and unit.
    """

    axis_fields: dict[str, object]
    display_fields: dict[str, object]
    unit_fields: dict[str, object]


@internal_dataclass
class OmeImage:
    """The metadata of an Image element of OME-XML. The dictionaries hold XML attributes.

    Attributes:
        pixels: The attributes of the Pixels element.
        stage_position: The StageLabel, as the position attributes of a Plane.
        channels: The attributes of each Channel.
        planes: The attributes of each Plane, by its (T, Z, C) indices.
    """

    name: str | None
    acquisition_date: str | None
    pixels: dict[str, str]
    stage_position: dict[str, str]
    channels: list[dict[str, str]]
    planes: dict[tuple[int, ...], dict[str, str]]


@internal_dataclass
class TiffHeader(FormatHeader):
    """The TIFF-specific metadata of an input. The defaults apply to inputs in other formats.

    Attributes:
        allows_rgb: Whether three channels may be written as RGB. False if the input has gray samples.
        imagej: The ImageJ fields, if the file has them.
        ome_images: The OME metadata of each stage position that is read.
    """

    allows_rgb: bool = True
    imagej: ImageJHeader | None = None
    ome_images: tuple[OmeImage, ...] = ()
