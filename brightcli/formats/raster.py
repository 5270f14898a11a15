"""The interface through which a driver provides pixels: one lazy array, in the file's axis order."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from brightcli.blocks import Array, RawFile
from brightcli.blocks.storage import InputFile
from brightcli.formats.errors import TRUNCATED_MESSAGE, UnreadableFileError
from brightcli.formats.limits import require_memory

# One slice per axis, each with an explicit start and stop.
type Index = tuple[slice, ...]
type SampleReader = Callable[[Index], Array]
type ValiditySource = Literal["alpha", "mask"] | None

# TIFF and EXIF share this tag.
ORIENTATION_TAG = 274


class RasterWindow(NamedTuple):
    """Part of a raster: `data` of shape (..., Y, X, S), and `alpha` (..., Y, X, 1), 0 at invalid pixels."""

    data: Array
    alpha: Array | None = None


class Raster(ABC):
    """A lazy array whose last three axes are rows, columns and samples, even if there is one sample.

    Attributes:
        axes: One letter per axis: T, Z, C, Y, X, S for samples, R for stage positions, Q for an axis that
            the file does not name, or any other letter for an additional series of frames.
        shape: The lengths of `axes`. Alpha is not counted as a sample.
        dtype: An integer or floating-point type, in either byte order.
        validity_source: The origin of the `alpha` that `read` returns, or None if it returns none.
        is_planar: Whether the file stores the sample axis before the rows.
    """

    def __init__(
        self,
        axes: str,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        validity_source: ValiditySource = None,
        is_planar: bool = False,
    ) -> None:
        self.axes = axes
        self.shape = shape
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.validity_source = validity_source
        self.is_planar = is_planar
        if self.dtype.kind not in "uif":
            description = "complex" if self.dtype.kind == "c" else "not scalar numbers"
            raise UnreadableFileError(f"the pixels are {description}; save their magnitude as a real image")

    def get_stored_raster(self) -> Raster:
        """Return the raster in which no sample is interpreted as color or alpha."""
        return self

    @abstractmethod
    def read(self, index: Index) -> RasterWindow:
        """Return all samples at `index`, which covers every axis except the last. Thread-safe."""


class CallbackRaster(Raster):
    """A raster that calls `read_samples`. If `has_alpha`, the last sample of `shape` is alpha."""

    def __init__(
        self,
        axes: str,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        read_samples: SampleReader,
        has_alpha: bool = False,
    ) -> None:
        super().__init__(axes, (*shape[:-1], shape[-1] - has_alpha), dtype, "alpha" if has_alpha else None)
        self._read_samples = read_samples

    def read(self, index: Index) -> RasterWindow:
        data = self._read_samples(index)
        return RasterWindow(data[..., :-1], data[..., -1:]) if self.validity_source else RasterWindow(data)


def create_in_memory_raster(
    axes: str, shape: tuple[int, ...], dtype: DTypeLike, decode: Callable[[], Array], has_alpha: bool = False
) -> Raster:
    """Return a raster that calls `decode` for the full image on the first read.

    Raises:
        UnreadableFileError: An array of `shape` and `dtype` exceeds the memory limit.
    """
    require_memory(math.prod(shape) * np.dtype(dtype).itemsize)
    return CallbackRaster(axes, shape, dtype, create_lazy_reader(lambda: decode().reshape(shape)), has_alpha)


def create_lazy_reader(load: Callable[[], Array | RawFile]) -> SampleReader:
    """Return a function that indexes the result of `load`. One thread calls `load` while the others wait."""
    load_once, lock = cache(load), threading.Lock()

    def read_samples(index: Index) -> Array:
        with lock:
            array = load_once()
        return array[index]

    return read_samples


def open_raw_array(file: InputFile, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int) -> RawFile:
    """Return the uncompressed array at byte `offset`. Raise `UnreadableFileError` if `file` is too short."""
    if file.size < offset + math.prod(shape) * dtype.itemsize:
        raise UnreadableFileError(TRUNCATED_MESSAGE)
    return RawFile(file, shape, dtype, offset)


def rescale_raster(stored: Raster, scale: float, offset: float, nodata: int | None = None) -> Raster:
    """Return `stored * scale + offset` in floating point, with NaN where `stored` equals `nodata`.

    The identity scaling returns `stored` itself.
    """
    if (scale, offset) == (1, 0):
        return stored
    dtype = np.promote_types(stored.dtype, np.float32)

    def read_samples(index: Index) -> Array:
        data = stored.read(index).data
        scaled: Array = data * np.float64(scale)
        values: Array = (scaled + offset).astype(dtype)
        return values if nodata is None else np.where(data == nodata, np.nan, values)

    return CallbackRaster(stored.axes, stored.shape, dtype, read_samples)


class _OrientedRaster(Raster):
    def __init__(self, stored: Raster, orientation: int) -> None:
        self.stored = stored
        self._transposes = orientation >= 5
        self._flips_rows = orientation in (3, 4, 6, 7)
        self._flips_columns = orientation in (2, 3, 7, 8)
        *stack_shape, height, width, sample_count = stored.shape
        shape = (*stack_shape, width, height, sample_count) if self._transposes else stored.shape
        super().__init__(stored.axes, shape, stored.dtype, stored.validity_source, stored.is_planar)

    def read(self, index: Index) -> RasterWindow:
        rows, columns = (index[-1], index[-2]) if self._transposes else index[-2:]
        height, width = self.stored.shape[-3:-1]
        if self._flips_rows:
            rows = slice(height - rows.stop, height - rows.start)
        if self._flips_columns:
            columns = slice(width - columns.stop, width - columns.start)
        data, alpha = self.stored.read((*index[:-2], rows, columns))
        return RasterWindow(self._transform(data), None if alpha is None else self._transform(alpha))

    def _transform(self, data: Array) -> Array:
        data = data[..., :: -1 if self._flips_rows else 1, :: -1 if self._flips_columns else 1, :]
        return data.swapaxes(-3, -2) if self._transposes else data


def apply_orientation(stored: Raster, orientation: object) -> Raster:
    """Return `stored` flipped and transposed as the Orientation tag specifies. Invalid values are ignored."""
    if isinstance(orientation, int) and 2 <= orientation <= 8:
        return _OrientedRaster(stored, orientation)
    return stored


def remove_orientation(raster: Raster) -> Raster:
    """Invert `apply_orientation`."""
    return raster.stored if isinstance(raster, _OrientedRaster) else raster


def is_gray(colors: Array) -> bool:
    """Return whether each row of `colors`, of shape (N, 3), has equal components."""
    return bool((colors == colors[:, :1]).all())


def cast_nodata(nodata: float | None, dtype: np.dtype[Any]) -> Any:
    """Return `nodata` as a scalar of `dtype`, or None if no finite value of `dtype` equals it."""
    if nodata is None or not math.isfinite(nodata):
        return None
    if dtype.kind == "f":
        maximum = float(np.finfo(dtype).max)
        # The extreme values are often written with too few digits to be parsed exactly.
        if math.isclose(abs(nodata), maximum, rel_tol=1e-5):
            return dtype.type(math.copysign(maximum, nodata))
        return dtype.type(nodata) if abs(nodata) < maximum else None
    limits = np.iinfo(dtype)
    if nodata == float(limits.max):
        return dtype.type(limits.max)
    return dtype.type(nodata) if nodata == int(nodata) and limits.min <= nodata <= limits.max else None
