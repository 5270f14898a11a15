"""A directory of DICOM slices, read through pydicom as one volume. Only pixels and geometry are kept."""

import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom.pixels import apply_modality_lut

from brightcli.blocks import Array, RawFile, get_runtime
from brightcli.formats.base import ReadRequest
from brightcli.formats.dicom_files import classify_files, list_dicom_files
from brightcli.formats.drivers.dicom_codecs import find_decoder
from brightcli.formats.errors import UnreadableFileError, wrap_read_errors
from brightcli.formats.metadata import Metadata
from brightcli.formats.raster import CallbackRaster, Raster, create_lazy_reader
from brightcli.spatial.georeference import VolumeGeoreference
from brightcli.spatial.spacing import Spacing

_CONVERSION_REMEDY = "convert the series with dcm2niix"
# Scanners round positions, so a slice may be this fraction of the spacing from its regular position.
_POSITION_TOLERANCE = 0.1
_MIN_SPACING_MILLIMETERS = 1e-3
# DICOM's axes point left, posterior and superior, and NIfTI's right, anterior and superior.
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


class _Slice(NamedTuple):
    """The header of one file. `position` and `steps` [2, 3], along a row and a column, are in millimeters."""

    path: Path
    series_uid: str | None
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    position: Array
    steps: Array
    thickness: float


def open_raster(request: ReadRequest) -> tuple[Raster, Metadata]:
    """Open the series in the directory `request.path`, with each slice's rescaling applied."""
    paths = list_dicom_files(request.path)
    slices = _sort_slices([header for path in paths if (header := _read_header(path))])
    affine = _build_affine(slices)
    metadata = Metadata(
        georeference=VolumeGeoreference(_LPS_TO_RAS @ affine, "mm"),
        spacing=Spacing.from_affine(affine, "mm"),
        sidecar_paths=paths,
    )
    if other_names := classify_files(request.path)[1]:
        metadata.warnings.append(
            f"only its DICOM files are read, not other images such as {min(other_names)}"
        )
    shape, dtype = (len(slices), *slices[0].shape, 1), np.result_type(*{item.dtype for item in slices})
    # A block spans many slices, so all are decoded once, into a temporary file.
    file = request.resources.enter_context(tempfile.TemporaryFile(dir=get_runtime().temporary_directory))  # noqa: SIM115

    def decode_slices() -> RawFile:
        file.seek(0)
        for item in slices:
            with wrap_read_errors(str(item.path)), warnings.catch_warnings(action="ignore"):
                dataset = _read_dataset(item.path)
                pixels, _ = find_decoder(dataset.file_meta.TransferSyntaxUID).as_array(dataset)
                values = apply_modality_lut(pixels, dataset).astype(dtype)
            file.write(values.reshape(item.shape).tobytes())
        file.flush()
        return RawFile(file, shape, dtype, 0)

    return CallbackRaster("ZYXS", shape, dtype, create_lazy_reader(decode_slices)), metadata


def _read_dataset(path: Path, stop_before_pixels: bool = False) -> Any:
    # Old files have neither a preamble nor a transfer syntax, which is then DICOM's default.
    dataset = pydicom.dcmread(path, stop_before_pixels=stop_before_pixels, force=True)
    dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    return dataset


def _read_header(path: Path) -> _Slice | None:
    """Return the header of a slice, or None for a DICOM object that is no image, such as a report."""
    with wrap_read_errors(str(path)), warnings.catch_warnings(action="ignore"):
        dataset = _read_dataset(path, stop_before_pixels=True)
        if "Rows" not in dataset:
            storage_class = dataset.file_meta.get("MediaStorageSOPClassUID")
            if "SOPClassUID" in dataset and storage_class and "Image Storage" not in storage_class.name:
                return None
            raise UnreadableFileError("not a DICOM image, or its header is damaged")
        if (dataset.get("NumberOfFrames") or 1) > 1 or "MOSAIC" in (dataset.get("ImageType") or ()):
            raise UnreadableFileError(f"the file has several slices; {_CONVERSION_REMEDY}")
        if not dataset.PhotometricInterpretation.startswith("MONOCHROME"):
            raise UnreadableFileError(f"color DICOM is not supported; {_CONVERSION_REMEDY}")
        for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
            if not dataset.get(keyword):
                raise UnreadableFileError(f"has no {keyword}, so it is no slice; {_CONVERSION_REMEDY}")
        find_decoder(dataset.file_meta.TransferSyntaxUID)
        dtype = np.dtype(f"{'i' if dataset.PixelRepresentation else 'u'}{max(dataset.BitsAllocated // 8, 1)}")
        scaling = dataset.get("RescaleSlope", 1), dataset.get("RescaleIntercept", 0)
        if scaling != (1, 0) or "ModalityLUTSequence" in dataset:
            dtype = np.promote_types(dtype, np.float32)
        directions = np.array(dataset.ImageOrientationPatient, float).reshape(2, 3)
        # PixelSpacing gives the distance between rows first.
        steps = directions * np.array(dataset.PixelSpacing, float)[::-1, None]
        position = np.array(dataset.ImagePositionPatient, float).reshape(3)
        if not (np.isfinite(position).all() and np.isfinite(steps).all() and np.cross(*steps).any()):
            raise UnreadableFileError("its position, orientation or pixel spacing is invalid")
        shape, thickness = (dataset.Rows, dataset.Columns), abs(float(dataset.get("SliceThickness") or 1))
        return _Slice(path, dataset.get("SeriesInstanceUID"), shape, dtype, position, steps, thickness)


def _compute_normal(item: _Slice) -> Array:
    normal = np.cross(*item.steps)
    return np.asarray(normal / np.linalg.norm(normal))


def _sort_slices(slices: list[_Slice]) -> list[_Slice]:
    """Return `slices` in order along their normal. Raise unless they are parallel slices of one series."""
    if not slices:
        raise UnreadableFileError("none of its DICOM files is an image")
    first = slices[0]
    step_tolerance = _POSITION_TOLERANCE * np.linalg.norm(first.steps, axis=1).min() / max(first.shape)
    for item in slices:
        names = f"{first.path.name} and {item.path.name}"
        if item.series_uid != first.series_uid:
            raise UnreadableFileError(f"{names} are in different DICOM series; give each series a directory")
        if item.shape != first.shape or not np.allclose(item.steps, first.steps, rtol=0, atol=step_tolerance):
            raise UnreadableFileError(f"{names} differ in size or orientation; {_CONVERSION_REMEDY}")
    normal = _compute_normal(first)
    return sorted(slices, key=lambda item: float(item.position @ normal))


def _build_affine(slices: list[_Slice]) -> Array:
    """Return the matrix from (x, y, z, 1) to DICOM's patient coordinates. Gantry tilt makes it a shear."""
    first, normal = slices[0], _compute_normal(slices[0])
    slice_step = normal * first.thickness
    if len(slices) > 1:
        positions = np.array([item.position for item in slices])
        distances = np.diff(positions @ normal)
        slice_step = (positions[-1] - positions[0]) / len(distances)

        def format_names(index: np.intp) -> str:
            return f"{slices[index].path.name} and {slices[index + 1].path.name}"

        if distances.min() < _MIN_SPACING_MILLIMETERS:
            raise UnreadableFileError(
                f"{format_names(distances.argmin())} have the same position, as duplicates, echoes or "
                f"time points do; {_CONVERSION_REMEDY}"
            )
        expected_positions = positions[0] + np.outer(np.arange(len(slices)), slice_step)
        errors = np.linalg.norm(positions - expected_positions, axis=1)
        if errors.max() > _POSITION_TOLERANCE * distances.mean():
            raise UnreadableFileError(
                f"its slices are unevenly spaced: {format_names(distances.argmax())} are "
                f"{distances.max():.4g} mm apart, and others {distances.min():.4g} mm; add any missing slices"
            )
    affine = np.eye(4)
    affine[:3] = np.column_stack([*first.steps, slice_step, first.position])
    return affine
