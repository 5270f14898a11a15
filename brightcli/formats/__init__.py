"""Image file input and output.

`open_image` presents a file as one block source per frame, and `create_image` writes blocks to a file.
`registry` declares each format's capabilities, and `drivers` holds the code that is specific to a format.
"""

from brightcli.formats.band_names import get_band_list_name, split_band_list
from brightcli.formats.border import check_border_fill
from brightcli.formats.configuration import configure_libraries
from brightcli.formats.dicom_files import list_dicom_files
from brightcli.formats.grids import find_grid_mapping, require_same_grid
from brightcli.formats.image import Image
from brightcli.formats.output_spec import OutputKind, check_output, select_output_suffix
from brightcli.formats.reading import open_image, resolve_image_files
from brightcli.formats.registry import WRITABLE_FORMATS, is_image_name, split_name, split_selector
from brightcli.formats.transparency import select_compared_frames
from brightcli.formats.writing import ImageWriter, create_image
from brightcli.spatial.georeference import CoordinateMap

__all__ = [
    "WRITABLE_FORMATS",
    "CoordinateMap",
    "Image",
    "ImageWriter",
    "OutputKind",
    "check_border_fill",
    "check_output",
    "configure_libraries",
    "create_image",
    "find_grid_mapping",
    "get_band_list_name",
    "is_image_name",
    "list_dicom_files",
    "open_image",
    "require_same_grid",
    "resolve_image_files",
    "select_compared_frames",
    "select_output_suffix",
    "split_band_list",
    "split_name",
    "split_selector",
]
