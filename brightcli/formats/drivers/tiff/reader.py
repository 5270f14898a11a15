"""Opening a TIFF file: the pages, axes, mask and metadata of one of its images."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from brightcli.blocks.storage import InputFile
from brightcli.formats.base import ReadRequest
from brightcli.formats.drivers.tiff.header import (
    CFA_COLORS,
    CFA_PATTERN_TAG,
    CFA_SHAPE_TAG,
    GDAL_METADATA_TAG,
    GDAL_NODATA_TAG,
    OmeImage,
    TiffHeader,
)
from brightcli.formats.drivers.tiff.microscopy import apply_microscopy_metadata, parse_ome_spacing
from brightcli.formats.drivers.tiff.ome import find_companion_file, parse_ome_images, read_companion_xml
from brightcli.formats.drivers.tiff.pages import PageLocation, PageStack, is_raw_array
from brightcli.formats.drivers.tiff.photometric import apply_photometric
from brightcli.formats.drivers.tiff.validation import validate_structure
from brightcli.formats.errors import UnreadableFileError
from brightcli.formats.gdal_metadata import apply_gdal_items
from brightcli.formats.geotiff import read_geotiff_tags
from brightcli.formats.metadata import Metadata
from brightcli.formats.raster import ORIENTATION_TAG, Raster, apply_orientation, create_in_memory_raster
from brightcli.formats.registry import create_unsupported_format_error
from brightcli.formats.sidecars import apply_sidecars

type FileOpener = Callable[[str], InputFile]

# GDAL stores a mask after its image, or after that image's overviews.
_MASK_SEARCH_PAGE_COUNT = 32
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
# tifffile's sequence axis (I) is unnamed, and its wavelength (E) and sample (S) axes are channels.
_STACK_AXIS_TRANSLATION = str.maketrans("IES", "QCC")


class _Selection(NamedTuple):
    """The equally shaped `tifffile.TiffPageSeries` that form an image.

    Attributes:
        axis: The letter of the axis across `series_list`.
        ome_images: The OME metadata of each stage position.
        position: The one index to read along the R axis of a Micro-Manager series, or None for all.
    """

    series_list: list[Any]
    axis: str
    ome_images: list[OmeImage]
    position: int | None = None


def open_raster(request: ReadRequest) -> tuple[Raster, Metadata]:
    """Open a full-resolution image of a TIFF file, which may span the files of an OME set."""
    path, metadata = request.path, Metadata()

    @cache
    def open_file(name: str) -> InputFile:
        if path.samefile(name):
            return request.open_input_file()
        metadata.sidecar_paths.append(Path(name))
        return InputFile(Path(name), keeps_handles=False)

    tiff = request.resources.enter_context(tifffile.TiffFile(path))
    if companion_path := find_companion_file(path, tiff.ome_metadata if len(tiff.pages) else None):
        metadata.sidecar_paths.append(companion_path)
        tiff = _open_tiff(path, request.resources, omexml=read_companion_xml(companion_path))
        if tiff.series[0].kind not in ("ome", "mmstack"):
            raise UnreadableFileError(f"its companion file {companion_path.name} does not describe it")
    else:
        tiff = _validate_tiff(tiff, path, request.resources)
    selection = _select_series(tiff, request)
    keyframe = selection.series_list[0].keyframe
    _require_supported_encoding(keyframe)
    _apply_tags(path, tiff, keyframe, selection.ome_images, metadata)
    stored = _create_page_stack(selection, open_file, metadata.nodata)
    if keyframe.photometric == PHOTOMETRIC.YCBCR and keyframe.compression not in _JPEG_COMPRESSIONS:
        from brightcli.formats.drivers.pillow import PillowFile

        # `stored` has validated the segment offsets, but only Pillow converts these samples to RGB.
        if request.selector is not None:
            raise UnreadableFileError("an image cannot be selected in a YCbCr file; convert it to RGB")
        return PillowFile(path, "TIFF").create_raster(), metadata
    mask = _find_mask(request, keyframe, stored, open_file)
    raster = apply_photometric(stored, keyframe, mask, metadata, request.as_overlay)
    # A georeference applies to the rows as they are stored.
    orientation = None if metadata.georeference else keyframe.tags.valueof(ORIENTATION_TAG)
    metadata.bayer_pattern = _parse_bayer_pattern(keyframe, orientation)
    if keyframe.photometric == PHOTOMETRIC.CFA and not metadata.bayer_pattern:
        raise create_unsupported_format_error(".dng")
    return apply_orientation(raster, orientation), metadata


def _parse_bayer_pattern(keyframe: Any, orientation: object) -> str | None:
    """Return the pattern of a 2 x 2 color filter array after `orientation` is applied."""
    colors = list(keyframe.tags.valueof(CFA_PATTERN_TAG, ()))
    if keyframe.tags.valueof(CFA_SHAPE_TAG) != (2, 2) or sorted(colors) != [0, 1, 1, 2]:
        return None
    # The effect of a flip depends only on the parity of the side length.
    height, width = 2 + keyframe.imagelength % 2, 2 + keyframe.imagewidth % 2
    mosaic = np.tile(np.reshape(colors, (2, 2)), (2, 2))[:height, :width]
    stored = create_in_memory_raster("YXS", (height, width, 1), mosaic.dtype, lambda: mosaic)
    corner = apply_orientation(stored, orientation).read((slice(0, 2), slice(0, 2))).data
    return "".join(CFA_COLORS[color] for color in corner.flat)


def _open_tiff(path: Path, resources: ExitStack, **options: Any) -> Any:
    return _validate_tiff(resources.enter_context(tifffile.TiffFile(path, **options)), path, resources)


def _validate_tiff(tiff: Any, path: Path, resources: ExitStack) -> Any:
    """Return `tiff`, or the file opened again if its description must be ignored."""
    validate_structure(tiff)
    series = tiff.series[0]
    # GDAL copies the description of a full stack into a file that it creates from one page.
    if series.kind == "shaped" and series.is_truncated and not tiff.shaped_metadata[0].get("truncated"):
        return _open_tiff(path, resources, is_shaped=False)
    return tiff


def _require_supported_encoding(keyframe: Any) -> None:
    if keyframe.dtype is None:
        raise UnreadableFileError(f"{keyframe.bitspersample}-bit samples of this type are not supported")
    if keyframe.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise UnreadableFileError(
            f"TIFF compression {int(keyframe.compression)} is not supported; save the file with deflate"
        )


def _select_series(tiff: Any, request: ReadRequest) -> _Selection:
    """Return the image that the selector names or, without one, all images if they form a stack."""
    images = [series for series in tiff.series if not _is_mask(series.keyframe)] or tiff.series
    images = [series for series in images if not series.keyframe.is_reduced] or images
    first = images[0]
    ome_images = parse_ome_images(tiff.ome_metadata) if tiff.is_ome else []
    # Micro-Manager's stage positions are separate images in OME-XML, but one axis in tifffile.
    has_position_axis = first.kind == "mmstack" and "R" in first.axes
    image_count = first.shape[first.axes.index("R")] if has_position_axis else len(images)
    if len(ome_images) != image_count:  # tifffile skips the images whose files are missing
        ome_images = [
            image for series in images for image in ome_images if image.name == series.name
        ] or ome_images[:1]
    selectors = list(map(str, range(image_count)))
    if request.selector in selectors:
        index = int(request.selector)
        ome_images = ome_images[index : index + 1] or ome_images[:1]
        if has_position_axis:
            return _Selection(images, "Q", ome_images, position=index)
        return _Selection([images[index]], "Q", ome_images)
    if request.selector is None:
        if len(images) == 1:
            return _Selection(images, "Q", ome_images)
        is_uniform = len({(series.shape, series.axes, series.keyframe.hash) for series in images}) == 1
        if is_uniform and first.kind in ("shaped", "generic"):  # a stack that was saved page by page
            return _Selection(images, "Q", ome_images)
        if is_uniform and "R" not in first.axes and len(set(map(parse_ome_spacing, ome_images))) == 1:
            return _Selection(images, "R", ome_images)
    raise request.create_selection_error(selectors)


def _is_mask(page: Any) -> bool:
    return bool(page.is_mask or page.photometric == PHOTOMETRIC.MASK)


def _create_page_stack(selection: _Selection, open_file: FileOpener, nodata: float | None) -> Raster:
    series_list, position = selection.series_list, selection.position
    first = series_list[0]
    keyframe = first.keyframe
    pages_per_series = first.size // max(keyframe.size, 1)
    is_raw_stack = pages_per_series > 1 and len(series_list) == 1 and is_raw_array(keyframe)
    if is_raw_stack and position is None and not first.is_multifile and first.dataoffset is not None:
        # A large ImageJ file lists only its first page, so the stack is read as one contiguous array.
        pages = [PageLocation(open_file(keyframe.parent.filehandle.path), [first.dataoffset], [first.nbytes])]
    else:
        pages = [
            _get_page_location(page, open_file)
            for series in series_list
            for page in series
            if page is not None
        ]
        if len(pages) != (expected_count := pages_per_series * len(series_list)):
            raise UnreadableFileError(
                f"only {len(pages)} of its {expected_count} planes were found: "
                "the file is truncated, or other files of its set are missing"
            )
    axes, stack_shape = _split_axes(first, pages_per_series)
    if position is not None:
        axis = axes.index("R")
        page_indices = np.arange(len(pages)).reshape(stack_shape).take([position], axis)
        pages, stack_shape = [pages[index] for index in page_indices.flat], page_indices.shape
    return PageStack(keyframe, pages, selection.axis + axes, (len(series_list), *stack_shape), nodata)


def _split_axes(series: Any, page_count: int) -> tuple[str, tuple[int, ...]]:
    """Return the `Raster` axes of `series`, and the lengths of those that run across its pages."""
    letters = "".join(letter for letter, length in zip(series.axes, series.shape, strict=True) if length > 1)
    shape = tuple(length for length in series.shape if length > 1)
    split = next(count for count in range(len(shape) + 1) if math.prod(shape[:count]) == page_count)
    stack_axes, page_axes = letters[:split].translate(_STACK_AXIS_TRANSLATION), letters[split:]
    if {"Y", "X"} & set(stack_axes):  # the pages are slices of an array with axes such as YXC
        page_axes = page_axes.replace("S", "C").ljust(3, "S") if len(page_axes) > 1 else "YXS"
    else:
        page_axes = "YX" + (page_axes[0] if len(page_axes) == 3 and page_axes[0] in "TZ" else "S")
    return stack_axes + page_axes, shape[:split]


def _get_page_location(page: Any, open_file: FileOpener) -> PageLocation:
    file = open_file(page.parent.filehandle.path)
    return PageLocation(file, page.dataoffsets, page.databytecounts, page.jpegtables)


def _find_mask(request: ReadRequest, keyframe: Any, image: Raster, open_file: FileOpener) -> Raster | None:
    """Return GDAL's validity mask, which is a page of the file or a `.msk` sidecar file."""
    plane_shape = image.shape[-3:-1]
    mask_pages = []
    if math.prod(image.shape[:-3]) == 1 and not keyframe.parent.filehandle.closed:
        pages = keyframe.parent.pages
        page_indices = range(keyframe.index + 1, min(len(pages), keyframe.index + _MASK_SEARCH_PAGE_COUNT))
        following_pages = (pages.get(index).aspage() for index in page_indices)
        auxiliary_pages = takewhile(lambda page: page.is_reduced or _is_mask(page), following_pages)
        mask_pages = list(filter(_is_mask, auxiliary_pages))
    if not mask_pages and (mask_path := Path(f"{request.path}.msk")).is_file():
        mask_pages = [_open_tiff(mask_path, request.resources).pages.first]
        if mask_pages[0].shaped[2:4] != plane_shape:
            raise UnreadableFileError(
                f"its mask {mask_path.name} has a different shape; delete or recreate that file"
            )
    for page in mask_pages:
        if page.shaped[2:4] == plane_shape:
            return PageStack(page, [_get_page_location(page, open_file)], "YXS", ())
    return None


def _apply_tags(path: Path, tiff: Any, keyframe: Any, ome_images: list[OmeImage], metadata: Metadata) -> None:
    """Fill `metadata` from the tags of `keyframe` and from GDAL's sidecar files."""
    if (nodata := keyframe.tags.valueof(GDAL_NODATA_TAG)) is not None and str(nodata).strip():
        metadata.nodata = float(str(nodata).replace(",", "."))
    if gdal_xml := keyframe.tags.valueof(GDAL_METADATA_TAG):
        apply_gdal_items(gdal_xml, metadata)
    metadata.geotiff_tags = read_geotiff_tags(keyframe)
    apply_sidecars(path, metadata, (keyframe.imagelength, keyframe.imagewidth, keyframe.samplesperpixel))
    imagej = None
    if metadata.geotiff_tags:
        ome_images = []
    else:
        imagej = apply_microscopy_metadata(tiff, keyframe, ome_images[0] if ome_images else None, metadata)
    metadata.header = TiffHeader(
        allows_rgb=keyframe.photometric > PHOTOMETRIC.MINISBLACK or keyframe.samplesperpixel == 1,
        imagej=imagej,
        ome_images=tuple(ome_images),
    )
