"""The assignment of a file's axes to time, channel, depth, row and column."""

import math
from collections.abc import Sequence

import numpy as np

from brightcli.blocks import Array, Box
from brightcli.formats.errors import UnreadableFileError
from brightcli.formats.raster import Index, Raster

BLOCK_AXES = "CZYX"
# Pages of at most this width may be the rows of an array that was saved with shape (Y, X, channels).
_MAX_INFERRED_CHANNEL_COUNT = 32


class AxisLayout:
    """The mapping between blocks with axes (C, Z, Y, X) and a stored array.

    Attributes:
        axes: One letter per stored axis. C may occur twice, "-" is an axis of length 1, and any letter
            outside `BLOCK_AXES` is an axis of frames. Of these, the stage position R varies slowest.
        shape: The shape of the stored array.
        frame_count: The product of the lengths of the frame axes.
        frame_shape: The shape (C, Z, Y, X) of one frame.
    """

    def __init__(self, axes: str, shape: Sequence[int]) -> None:
        self.axes = axes
        self.shape = tuple(shape)
        groups = [[axis for axis, name in enumerate(axes) if name == letter] for letter in BLOCK_AXES]
        self._frame_axes = [axis for axis, letter in enumerate(axes) if letter not in BLOCK_AXES]
        self._frame_axes.sort(key=lambda axis: axes[axis] != "R")
        self._block_order = self._frame_axes + [axis for group in groups for axis in group]
        self._stored_order = [self._block_order.index(axis) for axis in range(len(axes))]
        self._spatial_axes = [(axis, box_axis) for box_axis, group in enumerate(groups[1:]) for axis in group]
        self.frame_count = math.prod(shape[axis] for axis in self._frame_axes)
        self.frame_shape = tuple(math.prod(shape[axis] for axis in group) for group in groups)

    def get_index(self, frame_index: int, box: Box) -> Index:
        """Return the index into the stored array of all channels of `box` in one frame."""
        index = [slice(0, length) for length in self.shape]
        for axis in reversed(self._frame_axes):
            frame_index, position = divmod(frame_index, self.shape[axis])
            index[axis] = slice(position, position + 1)
        for axis, box_axis in self._spatial_axes:
            index[axis] = slice(box.start[box_axis], box.stop[box_axis])
        return tuple(index)

    def to_block_order(self, stored: Array, box: Box) -> Array:
        """Return the stored values of `box` with axes (C, Z, Y, X)."""
        return stored.transpose(self._block_order).reshape(-1, *box.shape)

    def to_stored_order(self, data: Array, index: Index) -> Array:
        """Return `data`, with axes (C, Z, Y, X), in the shape of the stored array at `index`."""
        shape = [index[axis].stop - index[axis].start for axis in self._block_order]
        stored = np.transpose(data.reshape(shape), self._stored_order)
        if self.axes[-1] != "C":
            return stored
        # NumPy interleaves three times as fast when it copies one channel at a time.
        interleaved = np.empty(stored.shape, stored.dtype)
        for channel in range(stored.shape[-1]):
            interleaved[..., channel] = stored[..., channel]
        return interleaved


def get_file_axis_order(raster: Raster) -> list[int]:
    """Return the indices of the raster's axes in the order in which the file stores them."""
    *stack_axes, y_axis, x_axis, sample_axis = range(len(raster.axes))
    if raster.is_planar:
        return [*stack_axes, sample_axis, y_axis, x_axis]
    return [*stack_axes, y_axis, x_axis, sample_axis]


def resolve_axes(raster: Raster, user_axes: str | None, allow_reversed: bool, warnings: list[str]) -> str:
    """Return an `AxisLayout` letter for each axis of `raster`.

    Args:
        raster: The pixels, with the axis names that the file declares.
        user_axes: The value of `--axes`, or None to infer the axes that the file does not name.
        allow_reversed: Whether `user_axes` may list the axes fastest first, as in XYT.
        warnings: Receives a message if the inference is uncertain.

    Raises:
        UnreadableFileError: The axes are ambiguous, or `user_axes` does not match the file.
    """
    axis_indices = [
        axis for axis in get_file_axis_order(raster) if raster.shape[axis] > 1 or raster.axes[axis] in "YX"
    ]
    file_axes = "".join(raster.axes[axis] for axis in axis_indices)
    shape = [raster.shape[axis] for axis in axis_indices]
    if user_axes:
        axes = _apply_user_axes(file_axes, shape, user_axes, allow_reversed)
    else:
        axes = _infer_axes(file_axes, shape, warnings)
    letters = dict(zip(axis_indices, axes.replace("S", "C"), strict=True))
    return "".join(letters.get(axis, "-") for axis in range(len(raster.axes)))


def _infer_axes(file_axes: str, shape: list[int], warnings: list[str]) -> str:
    if (
        file_axes == "QYX"
        and shape[2] <= _MAX_INFERRED_CHANNEL_COUNT
        and min(shape[:2]) >= max(4 * shape[2], 32)
    ):
        warnings.append(f"the last axis is read as {shape[2]} channels; for a stack, specify --axes ZYX")
        return "YXC"
    if (unnamed_count := file_axes.count("Q")) > 1:
        example = "TZC"[:unnamed_count] + file_axes.replace("Q", "").replace("S", "C")
        raise UnreadableFileError(
            f"the file does not name its axes ({_format_shape(shape)}); specify them, as in --axes {example}"
        )
    return file_axes.replace("Q", "T" if "Z" in file_axes else "Z")


def _apply_user_axes(file_axes: str, shape: list[int], user_axes: str, allow_reversed: bool) -> str:
    axes = user_axes.upper().replace("S", "C")
    if len(set(axes)) < len(axes) or not {"Y", "X"} <= set(axes) <= set("TCZYX"):
        raise UnreadableFileError(f"--axes {user_axes} must have Y and X, and may have T, Z and C, each once")
    if allow_reversed and axes.startswith("XY"):
        axes = axes[::-1]
    # A 2-D image, such as the mask of a stack, is accepted as one plane of any stack.
    if file_axes in ("YX", "YXS") and axes.removesuffix("C").endswith("YX"):
        return file_axes
    # The color axis may be omitted, and C may be specified for a file that has one channel.
    if "S" in file_axes and "C" not in axes and len(axes) == len(file_axes) - 1:
        sample_axis = file_axes.index("S")
        return axes[:sample_axis] + "C" + axes[sample_axis:]
    if len(axes) == len(file_axes) + 1 and "C" in axes and not {"C", "S"} & set(file_axes):
        return axes.replace("C", "")
    if len(axes) != len(file_axes):
        raise UnreadableFileError(
            f"--axes {user_axes} names {len(axes)} axes, "
            f"but the file has {len(file_axes)} ({_format_shape(shape)})"
        )
    return axes


def _format_shape(shape: list[int]) -> str:
    return " x ".join(map(str, shape))
