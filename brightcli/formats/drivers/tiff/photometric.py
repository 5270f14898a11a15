"""Conversion of a TIFF's stored samples to displayed values: palette, CMYK, bit depth, alpha and mask."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from brightcli.blocks import Array
from brightcli.formats.drivers.tiff.header import TiffHeader
from brightcli.formats.errors import UnreadableFileError
from brightcli.formats.metadata import Metadata
from brightcli.formats.raster import Index, Raster, RasterWindow, ValiditySource, cast_nodata, is_gray
from brightcli.formats.registry import create_unsupported_format_error

type SampleConverter = Callable[[Array], Array]

_ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_PROBE_SIDE_LENGTH = 64


class _PhotometricRaster(Raster):
    def __init__(
        self,
        stored: Raster,
        convert: SampleConverter | None,
        alpha_index: int | None,
        is_premultiplied: bool,
        stored_nodata: Any,
        mask: Raster | None,
    ) -> None:
        self._stored = stored
        self._convert = convert
        self._alpha_index = alpha_index
        self._is_premultiplied = is_premultiplied
        self._stored_nodata = stored_nodata
        self._mask = mask
        example_pixel = np.zeros((1, stored.shape[-1] - (alpha_index is not None)), stored.dtype)
        example_pixel = convert(example_pixel) if convert else example_pixel
        validity_source: ValiditySource = None
        if alpha_index is not None:
            validity_source = "alpha"
        elif mask or stored_nodata is not None:
            validity_source = "mask"
        shape = (*stored.shape[:-1], example_pixel.shape[-1])
        super().__init__(stored.axes, shape, example_pixel.dtype, validity_source, stored.is_planar)

    def get_stored_raster(self) -> Raster:
        return self._stored

    def read(self, index: Index) -> RasterWindow:
        data, alpha = self._stored.read(index)
        if (alpha_index := self._alpha_index) is not None:
            alpha = data[..., alpha_index : alpha_index + 1]
            is_last = alpha_index == data.shape[-1] - 1
            data = data[..., :alpha_index] if is_last else np.delete(data, alpha_index, axis=-1)
            if self._is_premultiplied:
                data = _unpremultiply_alpha(data, alpha)
        if self._stored_nodata is not None:
            valid: Any = (data != self._stored_nodata).any(axis=-1, keepdims=True)
            alpha = valid if alpha is None else alpha * valid
        if self._mask:
            mask_values = self._mask.read(index[-2:]).data
            valid = np.broadcast_to(mask_values != 0, data.shape)
            valid = valid[..., :1] if self._mask.shape[-1] == 1 else valid.all(axis=-1, keepdims=True)
            alpha = valid if alpha is None else alpha * valid
        return RasterWindow(self._convert(data) if self._convert else data, alpha)


def apply_photometric(
    stored: Raster, keyframe: Any, mask: Raster | None, metadata: Metadata, as_overlay: bool
) -> Raster:
    """Return the displayed values of `stored`, with alpha and `mask` as their validity.

    Args:
        stored: The samples as the file stores them.
        keyframe: The `tifffile.TiffPage` that describes them.
        mask: GDAL's validity mask, if there is one.
        metadata: Receives warnings. If values are converted, its nodata value, which is a stored value,
            is moved into the raster.
        as_overlay: Whether palette indices and values of under 8 bits are kept as they are stored.

    Raises:
        UnreadableFileError: The color space is not supported.
    """
    header = metadata.get_header(TiffHeader) or TiffHeader()
    # Microscopy files store measurements, and their palette is only a display setting.
    is_microscopy, is_geotiff = bool(header.imagej or header.ome_images), bool(metadata.geotiff_tags)
    convert = _select_converter(
        keyframe, stored.dtype, is_microscopy, scales_levels=not (is_geotiff or as_overlay)
    )
    if as_overlay and keyframe.photometric == PHOTOMETRIC.PALETTE:
        convert = None
    alpha_index, is_premultiplied = _find_alpha_sample(keyframe, stored.shape[-1])
    # GDAL and tifffile tag the last of four bands as alpha by default.
    may_be_mistagged = is_geotiff or keyframe.is_shaped or is_microscopy
    if alpha_index is not None and (
        stored.axes[-1] != "S" or (may_be_mistagged and _is_data_band(stored, alpha_index))
    ):
        metadata.warnings.append(
            f"band {alpha_index + 1} is tagged as alpha but contains data, so it is read as data"
        )
        alpha_index = None
    if convert is None and alpha_index is None and mask is None:
        return stored
    stored_nodata = None
    if convert:
        stored_nodata, metadata.nodata = cast_nodata(metadata.nodata, stored.dtype), None
    return _PhotometricRaster(stored, convert, alpha_index, is_premultiplied, stored_nodata, mask)


def _find_alpha_sample(keyframe: Any, sample_count: int) -> tuple[int | None, bool]:
    """Return the index of the first sample that is tagged as alpha, and whether it is premultiplied."""
    color_sample_count = sample_count - len(keyframe.extrasamples)
    if color_sample_count > 0:
        for sample_index, sample_type in enumerate(keyframe.extrasamples, color_sample_count):
            if sample_type in _ALPHA_TYPES:
                return sample_index, sample_type == EXTRASAMPLE.ASSOCALPHA
    return None, False


def _select_converter(
    keyframe: Any, dtype: np.dtype[Any], is_microscopy: bool, scales_levels: bool
) -> SampleConverter | None:
    photometric, bit_depth = int(keyframe.photometric), keyframe.bitspersample
    if photometric == PHOTOMETRIC.LINEAR_RAW:
        raise create_unsupported_format_error(".dng")
    if photometric > PHOTOMETRIC.YCBCR and photometric != PHOTOMETRIC.CFA:
        raise UnreadableFileError(
            f"the color space (photometric interpretation {photometric}) is not supported; "
            "convert it first, for example: magick IN -colorspace sRGB out.tif"
        )
    if dtype.kind != "u" or not isinstance(bit_depth, int):
        return None
    if photometric == PHOTOMETRIC.PALETTE and not is_microscopy and keyframe.colormap is not None:
        palette = _build_palette(keyframe.colormap)
        return lambda data: palette.take(data[..., 0], axis=0)
    if photometric == PHOTOMETRIC.SEPARATED and keyframe.samplesperpixel - len(keyframe.extrasamples) == 4:
        return _convert_cmyk_to_rgb
    max_value = (1 << bit_depth) - 1
    # tifffile tags a boolean array as min-is-white without inverting it, so True is still the maximum.
    is_boolean_array = bit_depth == 1 and (keyframe.is_shaped or keyframe.software.startswith("tifffile"))
    is_inverted = photometric == PHOTOMETRIC.MINISWHITE and not is_microscopy and not is_boolean_array
    if bit_depth < 8 and scales_levels:
        levels: Array = np.rint(np.linspace(0, 255, max_value + 1)).astype(np.uint8)
        lookup_table: Array = levels[::-1].copy() if is_inverted else levels
        return lambda data: lookup_table.take(data)
    return (lambda data: max_value - data) if is_inverted else None


def _build_palette(colormap: Array) -> Array:
    """Return colors of shape (N, 1) or (N, 3), as uint8 if the entries have only 8 significant bits."""
    palette = np.ascontiguousarray(colormap.T)
    if palette.max() < 256:
        palette = palette.astype(np.uint8)
    elif not (palette % 257).any() or not (palette % 256).any():
        palette = (palette >> 8).astype(np.uint8)
    return palette[:, :1].copy() if is_gray(palette) else palette


def _convert_cmyk_to_rgb(cmyk: Array) -> Array:
    max_value = np.iinfo(cmyk.dtype).max
    complement: Array = (max_value - cmyk).astype(np.float64)
    product: Array = complement[..., :3] * complement[..., 3:4]
    rgb: Array = np.rint(product / max_value).astype(cmyk.dtype)
    return rgb


def _unpremultiply_alpha(data: Array, alpha: Array) -> Array:
    if data.dtype.kind == "f":
        quotient: Array = data / np.where(alpha > 0, alpha, 1)
        return quotient
    max_value = np.iinfo(data.dtype).max
    scale: Array = max_value / np.maximum(alpha, 1)
    rounded: Array = np.rint(data * scale)
    clipped: Array = np.minimum(rounded, max_value).astype(data.dtype)
    return clipped


def _is_data_band(stored: Raster, sample_index: int) -> bool:
    """Return whether a sample has many distinct values and is seldom at its maximum, unlike true alpha."""
    *stack_shape, height, width, _ = stored.shape
    first_page = [slice(0, 1) for _ in stack_shape]
    probes = []
    for quarter in (1, 2, 3):
        index = (*first_page, _get_probe_slice(height, quarter), _get_probe_slice(width, quarter))
        probes.append(stored.read(index).data[..., sample_index].ravel())
    values = np.concatenate(probes)
    is_visible = np.isfinite(values) & (values != 0)
    values = np.sort(values[is_visible])
    if np.count_nonzero(np.diff(values)) <= 8:
        return False
    opaque_fraction = float(np.mean(values == values[-1]))
    return opaque_fraction < 0.25


def _get_probe_slice(length: int, quarter: int) -> slice:
    start = max(0, length * quarter // 4 - _PROBE_SIDE_LENGTH // 2)
    return slice(start, min(start + _PROBE_SIDE_LENGTH, length))
