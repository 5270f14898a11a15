"""NIfTI-1 and NIfTI-2. nibabel parses and builds the header, and voxels are accessed by file offset."""

import gzip
import io
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from brightcli.blocks import Block, Box
from brightcli.formats.axes import AxisLayout
from brightcli.formats.base import ReadRequest
from brightcli.formats.drivers.array_file import ArrayFileWriter, is_gzipped, open_array
from brightcli.formats.errors import UnreadableFileError
from brightcli.formats.format_writer import FormatWriter, WriteRequest
from brightcli.formats.metadata import FormatHeader, Metadata, parse_provenance, serialize_provenance
from brightcli.formats.raster import CallbackRaster, Raster, rescale_raster
from brightcli.spatial.georeference import VolumeGeoreference
from brightcli.spatial.spacing import Spacing
from brightcli.spatial.units import parse_duration, parse_length
from brightcli.structures import internal_dataclass

# nibabel's header classes are not annotated, so a plain import would fail strict type checking.
nibabel = import_module("nibabel")

_PROVENANCE_PREFIX = b"brightcli map "
_COMMENT_EXTENSION_CODE = 6
# The spatial units of NIfTI, by their code in the low three bits of `xyzt_units`.
_UNITS_BY_CODE = {1: "m", 2: "mm", 3: "um"}
_SPATIAL_UNIT_BITS = 0b111
_TIME_UNITS_BY_CODE = {8: "s", 16: "ms", 24: "us"}
_TIME_UNIT_BITS = 0b111000
_CODES_BY_UNIT = {unit: code for code, unit in _UNITS_BY_CODE.items()}
_NEAREST_NIFTI_UNITS = {"nm": "um", "cm": "mm", "in": "mm", "ft": "m", "km": "m"}
_INTENTS_BY_KIND = {"map": "p value", "labels": "label", "mask": "none", "difference": "none"}
# The header fields that locate voxels in space and time. The others include free text about the patient.
_GEOMETRY_FIELDS = (
    *("dim", "dim_info", "pixdim", "xyzt_units", "toffset", "qform_code", "sform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("srow_x", "srow_y", "srow_z"),
)
_MAX_NIFTI1_SIDE_LENGTH = 32767


@internal_dataclass
class NiftiHeader(FormatHeader):
    """The input's `nibabel.Nifti1Header` or `Nifti2Header`, from which an output's header is derived."""

    fields: Any


def open_raster(request: ReadRequest) -> tuple[Raster, Metadata]:
    """Open a single-file NIfTI image, with its slope and intercept applied."""
    header = _read_header(request.path)
    if request.as_map and (intent := header.get_intent()[0]) not in ("none", _INTENTS_BY_KIND["map"]):
        raise UnreadableFileError(f"its NIfTI intent is '{intent}', so it is not a p-value map")
    dimensions = [int(length) for length in header.get_data_shape()]
    if len(dimensions) < 2 or any(length > 1 for length in dimensions[5:]) or dimensions[:4] == [1, 1, 1, 1]:
        raise UnreadableFileError(f"an array of shape {' x '.join(map(str, dimensions))} is not an image")
    dtype, sample_count = header.get_data_dtype(), 1
    if field_names := dtype.names:  # RGB or RGBA
        dtype, sample_count = np.dtype(np.uint8), len(field_names)
    shape = (*reversed([*dimensions, 1, 1, 1][:5]), sample_count)
    read_samples = open_array(request, shape, dtype, max(header.get_data_offset(), header.single_vox_offset))
    raster: Raster = CallbackRaster("CTZYXS", shape, dtype, read_samples, has_alpha=sample_count == 4)
    slope, intercept = header.get_slope_inter()
    if sample_count == 1:
        raster = rescale_raster(raster, slope or 1, intercept or 0)
    return raster, _extract_metadata(header)


def _read_header(path: Path) -> Any:
    with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
        prefix = file.read(nibabel.Nifti2Header.sizeof_hdr)
        for header_class in (nibabel.Nifti2Header, nibabel.Nifti1Header):
            if header_class.may_contain_header(prefix):
                file.seek(0)
                return header_class.from_fileobj(file)
    raise UnreadableFileError("not a NIfTI file, or its header is damaged")


def _extract_metadata(header: Any) -> Metadata:
    metadata = Metadata(header=NiftiHeader(header))
    affine = header.get_best_affine()
    unit_code = int(header["xyzt_units"]) & _SPATIAL_UNIT_BITS
    # Most programs omit the unit and mean millimeters.
    unit = _UNITS_BY_CODE.get(unit_code, "mm")
    has_affine = header["sform_code"] or header["qform_code"]
    z, y, x, _ = spacing = Spacing.from_affine(affine, unit)
    if parse_length(x * y, unit) and (has_affine or unit_code or (x, y, z) != (1, 1, 1)):
        metadata.spacing = spacing
    if has_affine and x * y > 0 and np.isfinite(affine).all():
        if not z:  # a single slice may have no thickness
            normal = np.cross(affine[:3, 0], affine[:3, 1])
            affine[:3, 2] = normal / np.linalg.norm(normal)
        metadata.georeference = VolumeGeoreference(affine, unit)
    if len(header.get_data_shape()) > 3:
        time_unit = _TIME_UNITS_BY_CODE.get(int(header["xyzt_units"]) & _TIME_UNIT_BITS, "")
        metadata.time_step = parse_duration(float(f"{header['pixdim'][4]:.7g}"), time_unit)
    for extension in header.extensions:
        if extension.get_code() == _COMMENT_EXTENSION_CODE and _is_provenance(extension):
            record = extension.content.removeprefix(_PROVENANCE_PREFIX).rstrip(b"\0")
            metadata.provenance = parse_provenance(record)
    return metadata


def _is_provenance(extension: Any) -> bool:
    return bool(extension.content.startswith(_PROVENANCE_PREFIX))


class Writer(FormatWriter):
    """Writes NIfTI in native byte order, with the header of a NIfTI input."""

    def __init__(self, request: WriteRequest) -> None:
        super().__init__(request)
        spec = self.spec
        is_color = spec.kind == "image" and spec.like.channels_are_samples and spec.channel_count == 3
        shape = (spec.frame_count, *spec.like.spatial_shape)
        self._has_alpha = False
        if is_color and spec.dtype == np.uint8:
            self._has_alpha = spec.like.validity_source == "alpha"
            self._layout = AxisLayout("TZYXC", (*shape, 3 + self._has_alpha))
            header = _build_header(request, shape[::-1], "RGBA" if self._has_alpha else "RGB")
        else:
            self._layout = AxisLayout("CTZYX", (spec.channel_count, *shape))
            header = _build_header(request, self._layout.shape[::-1], spec.dtype)
        data_offset = header.single_vox_offset + int(header.extensions.get_sizeondisk())
        header.set_data_offset(data_offset)
        buffer = io.BytesIO()
        header.write_to(buffer)
        self._header_bytes = buffer.getvalue()
        self._file = ArrayFileWriter(request, data_offset, self._layout.shape, spec.dtype)

    def write_block(self, frame_index: int, box: Box, block: Block) -> None:
        data = block.data
        if self._has_alpha:
            data = np.concatenate([data, self.compute_alpha(frame_index, box, block, data.dtype)])
        else:
            self.reject_unmarked_pixels(block)
        index = self._layout.get_index(frame_index, box)
        self._file.array[index] = self._layout.to_stored_order(data, index)

    def finalize(self) -> None:
        self._file.finalize(self._header_bytes)


def _build_header(request: WriteRequest, dimensions: tuple[int, ...], dtype: np.dtype[Any] | str) -> Any:
    """Return the nibabel header of an output with `dimensions` (X, Y, Z, T) or (X, Y, Z, T, C)."""
    spec = request.spec
    axis_count = max([2, *(axis + 1 for axis, length in enumerate(dimensions) if length > 1)])
    if input_header := spec.like.metadata.get_header(NiftiHeader):
        header = _copy_header(input_header.fields, geometry_only=spec.kind != "image")
        axis_count = max(axis_count, min(len(header.get_data_shape()), 3))
    else:
        needs_nifti2 = max(dimensions) > _MAX_NIFTI1_SIDE_LENGTH
        header = nibabel.Nifti2Header() if needs_nifti2 else nibabel.Nifti1Header()
        if spacing := spec.like.metadata.spacing:
            _set_spacing(header, spacing, plane_count=dimensions[2])
        if isinstance(georeference := spec.like.georeference, VolumeGeoreference):
            header.set_sform(georeference.affine, "scanner")
            header.set_qform(georeference.affine, "scanner")
            if not np.allclose(header.get_qform(), georeference.affine, rtol=1e-5, atol=1e-4):
                header.set_qform(None)  # a qform cannot represent shear
        if time_step := spec.like.metadata.time_step:
            header["pixdim"][4] = time_step
            header.set_xyzt_units(header.get_xyzt_units()[0], "sec")
    pixel_dimensions = header["pixdim"].copy()  # `set_data_shape` resets those of the omitted axes
    header.set_data_shape(dimensions[:axis_count])
    header["pixdim"] = pixel_dimensions
    header.set_data_dtype(dtype)
    header.set_slope_inter(1, 0)
    header["cal_min"] = header["cal_max"] = 0
    header["magic"] = header.single_magic
    if spec.kind != "image":
        header.set_intent(_INTENTS_BY_KIND[spec.kind])
    header.extensions[:] = [extension for extension in header.extensions if not _is_provenance(extension)]
    if request.provenance:
        record = _PROVENANCE_PREFIX + serialize_provenance(request.provenance).encode()
        header.extensions.append(nibabel.nifti1.Nifti1Extension(_COMMENT_EXTENSION_CODE, record))
    return header


def _copy_header(source: Any, geometry_only: bool) -> Any:
    """Return a copy of a nibabel header in native byte order."""
    header = type(source)()
    for name in _GEOMETRY_FIELDS if geometry_only else source.keys():
        header[name] = source[name]
    if not geometry_only:
        header.extensions.extend(source.extensions)
    return header


def _set_spacing(header: Any, spacing: Spacing, plane_count: int) -> None:
    spacing = spacing.convert_unit(_NEAREST_NIFTI_UNITS.get(spacing.unit, spacing.unit))
    if spacing.z or plane_count == 1:
        header["pixdim"][1:4] = spacing.x, spacing.y, spacing.z or 1
        header.set_xyzt_units(_CODES_BY_UNIT[spacing.unit])
