"""FITS. astropy handles headers and tile compression, and uncompressed pixels are accessed by file offset."""

import math
import re
from collections.abc import Iterable
from typing import Any

import astropy
import numpy as np
from astropy.io import fits

from brightcli.blocks import Array, Block, Box
from brightcli.formats.axes import AxisLayout
from brightcli.formats.base import ReadRequest
from brightcli.formats.drivers.array_file import ArrayFileWriter, open_array
from brightcli.formats.drivers.fits_checksum import verify_datasum
from brightcli.formats.drivers.fits_wcs import apply_wcs, classify_axis
from brightcli.formats.errors import UnreadableFileError
from brightcli.formats.format_writer import FormatWriter, WriteRequest
from brightcli.formats.metadata import FormatHeader, Metadata, parse_provenance, serialize_provenance
from brightcli.formats.output_spec import OutputKind, OutputSpec
from brightcli.formats.raster import CallbackRaster, Index, Raster, create_in_memory_raster, rescale_raster
from brightcli.structures import internal_dataclass

_PROVENANCE_KEYWORD = "BCLIMAP"
_AXES_KEYWORD = "BCLIAXES"
_FITS_BLOCK_BYTES = 2880
# These keywords describe the input's storage, so no output keeps them.
_STORAGE_KEYWORDS = (
    *("BZERO", "BSCALE", "BLANK", "CHECKSUM", "DATASUM", "DATAMIN", "DATAMAX", "INHERIT"),
    *(_PROVENANCE_KEYWORD, _AXES_KEYWORD),
)
# These keywords define the physical meaning of a pixel value.
_UNIT_KEYWORD_PATTERN = re.compile(
    r"BUNIT|BTYPE|E?GAIN|SATURATE|SATLEVEL|MAGZERO|MAGZPT?|ZEROPT|FLUXMAG0|PEDESTAL"
    r"|PHOT(FLAM|FNU|ZPT|MJSR|UJA2)"
)
# The keywords of the FITS WCS papers, followed by those of the SIP, IRAF, DSS and solar conventions.
# The observer's name and site are not among them.
_GEOMETRY_KEYWORD_PATTERN = re.compile(
    r"(WCSAXES|(CTYPE|CUNIT|CRVAL|CDELT|CRPIX|CROTA|CRDER|CSYER)\d+|(CD|PC|PV|PS)\d+_?\d+|LONPOLE|LATPOLE"
    r"|RADESYS|EQUINOX|RESTFRQ|RESTWAV|SPECSYS|SSYSOBS|SSYSSRC|VELOSYS|ZSOURCE)[A-Z]?"
    r"|RADECSYS|EPOCH|RESTFREQ|VELREF|ALTRVAL|ALTRPIX|(DATE|MJD)-(OBS|AVG)|(DATE|M?JD)REF[IF]?|TIME(SYS|UNIT)"
    r"|[AB]P?_(\d+_\d+|ORDER|DMAX)|WAT\d_\d+|LTV\d|LTM\d_\d|ROWORDER"
    r"|PLT(RA[HMS]|DEC(SN|[DMS])|SCALE)|AMD[XY]\d+|PPO\d|CNPIX\d|[XY]PIXELSZ"
    r"|(DSUN|HGLN|HGLT|CRLN|CRLT|RSUN)_OBS|RSUN_REF"
)
# These keywords refer to distortion tables in other HDUs.
_DISTORTION_KEYWORD_PATTERN = re.compile(r"(CPDIS|CPERR|DP)\d.*|D2IM.*|AXISCORR")


@internal_dataclass
class FitsHeader(FormatHeader):
    """The input's `astropy.io.fits.Header`, and its array shape including axes of length 1."""

    cards: Any
    shape: tuple[int, ...]


def open_raster(request: ReadRequest) -> tuple[Raster, Metadata]:
    """Open the selected or only image HDU of a FITS file, with BSCALE, BZERO and BLANK applied."""
    # astropy logs to stdout. Its logger cannot be configured before astropy is imported.
    astropy.log.setLevel("ERROR")
    hdus = request.resources.enter_context(
        fits.open(request.path, memmap=False, do_not_scale_image_data=True)
    )
    hdu = _select_hdu(hdus, request)
    if isinstance(hdu, fits.CompImageHDU):  # its checksum is that of the table of compressed tiles
        with fits.open(request.path, memmap=False, disable_image_compression=True) as stored_hdus:
            verify_datasum(request.path, stored_hdus[hdus.index(hdu)])
    else:
        verify_datasum(request.path, hdu)
    header = hdu.header.copy()
    metadata = Metadata(header=FitsHeader(header, hdu.shape))
    if hdu is not hdus[0] and header.get("INHERIT"):
        header.extend(hdus[0].header, unique=True)
    apply_wcs(header, hdus, hdu.shape, metadata)
    metadata.is_bottom_up = {"BOTTOM-UP": True, "TOP-DOWN": False}.get(str(header.get("ROWORDER")).upper())
    if _PROVENANCE_KEYWORD in header:
        metadata.provenance = parse_provenance(header[_PROVENANCE_KEYWORD])
    metadata.bayer_pattern = _parse_bayer_pattern(header, row_count=hdu.shape[-2])
    shape, axes = (*hdu.shape, 1), _infer_axes(header, hdu.shape) + "S"
    bitpix = header["BITPIX"]
    dtype = np.dtype(f">{'f' if bitpix < 0 else 'u' if bitpix == 8 else 'i'}{abs(bitpix) // 8}")
    stored: Raster
    if isinstance(hdu, fits.CompImageHDU):
        stored = create_in_memory_raster(axes, shape, dtype, lambda: hdu.data.astype(dtype, copy=False))
    else:
        data_offset = hdu.fileinfo()["datLoc"]
        stored = CallbackRaster(axes, shape, dtype, open_array(request, shape, dtype, data_offset))
    return _apply_scaling(stored, header, metadata), metadata


def _select_hdu(hdus: Any, request: ReadRequest) -> Any:
    """Return the one image HDU that the selector matches: an index, EXTNAME, or EXTNAME and EXTVER."""
    images = {
        index: hdu
        for index, hdu in enumerate(hdus)
        if hdu.is_image and len(hdu.shape) >= 2 and math.prod(hdu.shape)
    }
    if not images:
        raise UnreadableFileError(
            "the file has no image of two or more axes, only tables, spectra or headers"
        )
    selector = request.selector and ",".join(part.strip() for part in request.selector.upper().split(","))
    matches = [
        hdu
        for index, hdu in images.items()
        if selector in (None, str(index), hdu.name.upper(), f"{hdu.name.upper()},{hdu.ver}")
    ]
    if len(matches) == 1:
        return matches[0]
    names = [hdu.name for hdu in images.values()]
    has_unique_names = all(names) and len(set(names)) == len(names)
    raise request.create_selection_error(names if has_unique_names else list(map(str, images)))


def _parse_bayer_pattern(header: Any, row_count: int) -> str | None:
    """Return the pattern at the first stored pixel. BAYERPAT describes the top row, which may be the last."""
    pattern = str(header.get("BAYERPAT", "")).strip().upper()
    if sorted(pattern) != sorted("RGGB"):
        return None
    x_offset, y_offset = (int(float(header.get(keyword) or 0)) for keyword in ("XBAYROFF", "YBAYROFF"))
    if str(header.get("ROWORDER", "")).strip().upper() == "BOTTOM-UP":
        y_offset += row_count - 1
    return "".join(pattern[(y + y_offset) % 2 * 2 + (x + x_offset) % 2] for y in (0, 1) for x in (0, 1))


def _infer_axes(header: Any, shape: tuple[int, ...]) -> str:
    recorded_axes = str(header.get(_AXES_KEYWORD, ""))
    if len(recorded_axes) == len(shape):
        return recorded_axes
    # Astrophotography programs store color as three planes without a world coordinate.
    is_color = shape[:-2] == (3,) and not header.get("CTYPE3")
    stack_axes = "".join(classify_axis(header, axis) for axis in range(len(shape), 2, -1))
    return ("C" if is_color else stack_axes) + "YX"


def _get_bzero(dtype: np.dtype[Any]) -> int:
    """Return the BZERO with which `dtype` is stored. FITS has unsigned bytes and signed wider integers."""
    if dtype.kind == "f" or (dtype.kind == "u") == (dtype.itemsize == 1):
        return 0
    return (1 if dtype.kind == "u" else -1) << (8 * dtype.itemsize - 1)


def _flip_sign_bit(data: Array) -> Array:
    """Convert between signed and unsigned integers, which adds or subtracts that BZERO."""
    itemsize = data.dtype.itemsize
    sign_bit = np.dtype(f"u{itemsize}").type(1 << (8 * itemsize - 1))
    flipped: Array = data.view(f"{data.dtype.byteorder}u{itemsize}") ^ sign_bit
    return flipped.view(f"i{itemsize}") if data.dtype.kind == "u" else flipped


def _apply_scaling(stored: Raster, header: Any, metadata: Metadata) -> Raster:
    """Return the physical values. If they are integers, BLANK becomes `metadata.nodata`."""
    bscale, bzero = header.get("BSCALE", 1), header.get("BZERO", 0)
    if stored.dtype.kind == "f":
        return rescale_raster(stored, bscale, bzero)
    blank = header.get("BLANK")
    blank = blank if isinstance(blank, int) else None
    flipped_dtype = _flip_sign_bit(np.zeros(1, stored.dtype)).dtype
    if bscale != 1 or bzero not in (0, _get_bzero(flipped_dtype)):
        return rescale_raster(stored, bscale, bzero, blank)
    metadata.nodata = None if blank is None else blank + int(bzero)

    def read_samples(index: Index) -> Array:
        return _flip_sign_bit(stored.read(index).data)

    return CallbackRaster(stored.axes, stored.shape, flipped_dtype, read_samples) if bzero else stored


class Writer(FormatWriter):
    """Writes a primary HDU, with the cards and the axis order of a FITS input."""

    def __init__(self, request: WriteRequest) -> None:
        super().__init__(request)
        dtype = self.spec.dtype
        self._input_header = self.spec.like.metadata.get_header(FitsHeader)
        self._layout = _plan_layout(self.spec, self.spec.like.axes if self._input_header else "YX")
        self._bzero = _get_bzero(dtype)
        self._header_bytes = self._build_header().tostring().encode("ascii")
        stored_kind = dtype.kind if not self._bzero else "i" if dtype.kind == "u" else "u"
        stored_dtype = np.dtype(f">{stored_kind}{dtype.itemsize}")
        self._file = ArrayFileWriter(request, len(self._header_bytes), self._layout.shape, stored_dtype)

    def write_block(self, frame_index: int, box: Box, block: Block) -> None:
        self.reject_unmarked_pixels(block)
        index = self._layout.get_index(frame_index, box)
        data = _flip_sign_bit(block.data) if self._bzero else block.data
        self._file.array[index] = self._layout.to_stored_order(data, index)

    def finalize(self) -> None:
        self._file.finalize(self._header_bytes, -self._file.end_offset % _FITS_BLOCK_BYTES)

    def _build_header(self) -> Any:
        spec, request, input_header = self.spec, self.request, self._input_header
        shape, axes = self._layout.shape, self._layout.axes
        # The input's axes of length 1 are kept, because its WCS keywords number them.
        if input_header and tuple(length for length in input_header.shape if length > 1) == shape:
            letters = iter(axes)
            shape = input_header.shape
            axes = "".join(next(letters) if length > 1 else "Q" for length in shape)
        bitpix = 8 * spec.dtype.itemsize * (-1 if spec.dtype.kind == "f" else 1)
        header = fits.Header([("SIMPLE", True), ("BITPIX", bitpix), ("NAXIS", len(shape))])
        header.extend((f"NAXIS{axis}", length) for axis, length in enumerate(reversed(shape), 1))
        if self._bzero:
            header.update(BSCALE=1, BZERO=self._bzero)
        if request.nodata is not None and spec.dtype.kind != "f":
            header["BLANK"] = int(request.nodata) - self._bzero
        if len(shape) > 2:
            header[_AXES_KEYWORD] = (axes, "axes, slowest first")
        if request.provenance:
            header[_PROVENANCE_KEYWORD] = serialize_provenance(request.provenance)
        if input_header:
            cards = input_header.cards.copy(strip=True).cards
            _append_cards(header, (card for card in cards if _is_inherited(card.keyword, spec.kind)))
        if units_header := request.units.get_header(FitsHeader):
            cards = units_header.cards.copy().cards
            _append_cards(header, (card for card in cards if _UNIT_KEYWORD_PATTERN.fullmatch(card.keyword)))
        return header


def _plan_layout(spec: OutputSpec, trailing_axes: str) -> AxisLayout:
    """Return a layout that ends in `trailing_axes`, without the stack axes of length 1."""
    lengths = dict(
        zip("TCZYX", (spec.frame_count, spec.channel_count, *spec.like.spatial_shape), strict=True)
    )
    axes = "".join(letter for letter in "TCZ" if letter not in trailing_axes) + trailing_axes
    axes = "".join(letter for letter in axes if lengths[letter] > 1 or letter in "YX")
    return AxisLayout(axes, [lengths[letter] for letter in axes])


def _is_inherited(keyword: str, kind: OutputKind) -> bool:
    """Return whether an output of `kind` copies the card with `keyword` from the input on its grid."""
    if _DISTORTION_KEYWORD_PATTERN.fullmatch(keyword):
        return False
    if kind != "image":
        return bool(_GEOMETRY_KEYWORD_PATTERN.fullmatch(keyword))
    return keyword not in _STORAGE_KEYWORDS and not _UNIT_KEYWORD_PATTERN.fullmatch(keyword)


def _append_cards(destination: Any, cards: Iterable[Any]) -> None:
    for card in cards:
        card.verify("silentfix+ignore")
        destination.append(card, end=True)
