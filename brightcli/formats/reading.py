"""Opening an image: select the driver, apply the user's overrides and check the limits."""

from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from brightcli.errors import BrightcliError
from brightcli.formats.axes import AxisLayout, resolve_axes
from brightcli.formats.band_names import split_band_list
from brightcli.formats.base import ReadRequest, StrPath
from brightcli.formats.dicom_files import list_dicom_files
from brightcli.formats.errors import UnreadableFileError, wrap_read_errors
from brightcli.formats.image import Image
from brightcli.formats.limits import check_dimensions
from brightcli.formats.raster import remove_orientation
from brightcli.formats.registry import DICOM_DRIVER, detect_driver, split_selector
from brightcli.formats.sidecars import apply_sidecars


def open_image(
    path: StrPath,
    *,
    nodata: float | Literal["none"] | None = None,
    axes: str | None = None,
    as_map: bool = False,
    as_overlay: bool = False,
) -> Image:
    """Parse the header of `path`, and return an image whose pixels are read on demand.

    Args:
        path: An image file in any supported format. A selector chooses one image of the file: `a.fits[2]`,
            `a.fits[SCI]` or `a.fits[SCI,2]` by FITS's own indices and names, and `a.ome.tif[1]` counted
            from 0. No image is ever left unread without a selector: equally shaped stage positions become
            frames, and any other file with several images is rejected. `B2.tif,B3.tif` is one image with the
            channels of these files, on the finest of their grids. A directory is a series of DICOM slices.
        nodata: Replaces the file's nodata value. "none" removes it. Either disables the detection of
            untagged fill in a georeferenced raster.
        axes: Replaces the file's axis names, slowest first, as in "TYX".
        as_map: Whether a p-value map is expected, so that integer levels may encode p-values.
        as_overlay: Whether the file is a mask, a quality band or a weight image. Palette indices and values
            of under 8 bits are then read as they are stored, and zero is never taken for fill.

    Raises:
        BrightcliError: The file is missing, damaged, unsupported or too large, `axes` does not match it, or
            the name does not identify one image.
    """
    name = str(Path(path))
    if len(band_names := split_band_list(path)) > 1:
        from brightcli.formats.bands import stack_bands

        open_band = partial(open_image, nodata=nodata, axes=axes, as_map=as_map, as_overlay=as_overlay)
        return stack_bands(name, map(open_band, band_names), as_overlay)
    path, selector = split_selector(path)
    resources = ExitStack()
    with wrap_read_errors(name), ExitStack() as on_error:
        on_error.push(resources)
        driver = DICOM_DRIVER if list_dicom_files(path) else detect_driver(path)
        if selector is not None and not driver.has_multiple_images:
            raise UnreadableFileError(f"a {driver.name} file has only one image; remove [{selector}]")
        raster, metadata = driver.open_raster(ReadRequest(path, resources, as_map, as_overlay, selector))
        if driver.uses_gdal_sidecars:
            apply_sidecars(path, metadata, remove_orientation(raster).shape)
            if metadata.georeference:  # it applies to the rows as they are stored
                raster = remove_orientation(raster)
        if nodata is not None:
            metadata.nodata = None if nodata == "none" else nodata
            metadata.band_nodata, metadata.is_nodata_overridden = {}, True
        layout_axes = resolve_axes(raster, axes, driver.has_reversed_axes, metadata.warnings)
        if layout_axes[-1] in "TZ":  # a stack of three or four planes that was saved as color samples
            raster = raster.get_stored_raster()
        layout = AxisLayout(layout_axes, raster.shape)
        check_dimensions(layout.frame_count, layout.frame_shape)
        # As in GDAL, a color with another channel count is ignored.
        if nodata is not None or len(metadata.nodata_color) != layout.frame_shape[0]:
            metadata.nodata_color = ()
        has_band_nodata = metadata.nodata_color or metadata.band_nodata
        has_explicit_validity = raster.validity_source or has_band_nodata or nodata is not None
        if metadata.geotiff_tags and not (as_map or as_overlay or has_explicit_validity):
            metadata.infers_fill = metadata.nodata is None
        image = Image(name, driver, raster, layout, metadata, resources.close)
        on_error.pop_all()
        return image


def resolve_image_files(name: StrPath) -> list[Path]:
    """Return the files on disk that make up the image `name`, which may have a selector.

    That is one file, unless it is a member of a multi-file OME-TIFF set. Every member then gives the same
    list: the members in sorted order, followed by the companion file if there is one. Opening any member
    reads the whole set, so a batch must process only one. GDAL's sidecar files are only in `Image.paths`.

    At most one header is parsed. A missing or damaged file is returned as is, for `open_image` to reject.
    """
    path, _ = split_selector(name)
    with suppress(BrightcliError), wrap_read_errors(str(path)):
        driver = detect_driver(path)
        if driver.has_file_sets:
            return driver.load_module().list_set_files(path) or [path]
    return [path]
