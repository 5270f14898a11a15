"""The interface through which a driver receives the blocks of an output."""

import tempfile
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from brightcli.blocks import Array, Block, Box, Grid, intersect_valid_masks
from brightcli.errors import BrightcliError
from brightcli.formats.metadata import Metadata
from brightcli.formats.output_spec import OutputSpec
from brightcli.provenance import Provenance
from brightcli.structures import internal_dataclass


@internal_dataclass
class WriteRequest:
    """The argument of a driver's `Writer`.

    Attributes:
        path: The temporary path to write. Its suffix has no meaning.
        spec: The format, shape and data type of the output.
        nodata: The value of invalid pixels, if they have one.
        compress: Whether to compress, if the format makes that optional.
        provenance: The record to store in a p-value map.
        units: The metadata from which the units and the color space of the values are copied.
        resources: Closed when the output is complete or abandoned.
    """

    path: Path
    spec: OutputSpec
    nodata: float | None
    compress: bool
    provenance: Provenance | None
    units: Metadata
    resources: ExitStack

    def open_output_file(self) -> IO[bytes]:
        """Create `path`, and return it as an unbuffered file that `resources` closes."""
        return self.resources.enter_context(self.path.open("w+b", buffering=0))

    def open_temporary_file(self) -> IO[bytes]:
        """Return an anonymous unbuffered file on the output's file system that `resources` closes."""
        return self.resources.enter_context(tempfile.TemporaryFile(dir=self.path.parent, buffering=0))


class FormatWriter(ABC):
    """Writes one file from blocks that arrive on any thread, in any order."""

    def __init__(self, request: WriteRequest) -> None:
        self.request = request
        self.spec = request.spec

    def start_frame(self, grid: Grid) -> None:  # noqa: B027
        """Prepare for a frame whose blocks are those of `grid`."""

    @abstractmethod
    def write_block(self, frame_index: int, box: Box, block: Block) -> None:
        """Store `block`. Its invalid pixels already equal `request.nodata`, or 0 if that is None."""

    @abstractmethod
    def finalize(self) -> None:
        """Complete the file after the last block."""

    def reject_unmarked_pixels(self, block: Block) -> None:
        """Raise `BrightcliError` if `block` has invalid pixels and the output has no nodata value."""
        if block.valid is None or self.request.nodata is not None:
            return
        spec = self.spec
        supports_nan = spec.capabilities.dtypes is None or "float32" in spec.capabilities.dtypes
        remedy = "specify --dtype float32" if supports_nan else "use .png or .tif"
        raise BrightcliError(
            f"the image has invalid pixels, which {spec.dtype.name} {spec.driver.name} cannot mark; {remedy}",
            spec.name,
        )

    def compute_alpha(self, frame_index: int, box: Box, block: Block, dtype: np.dtype[Any]) -> Array:
        """Return alpha of shape (1, Z, Y, X): 0 at invalid pixels, else the input's, scaled to `dtype`."""
        like = self.spec.like
        opaque = np.iinfo(dtype).max
        alpha = np.full((1, *box.shape), opaque, dtype)
        has_alpha = like.validity_source == "alpha" and frame_index < len(like.frames)
        input_alpha = like.frames[frame_index].read_alpha(box) if has_alpha else None
        if input_alpha is not None and input_alpha.dtype.kind == "u":
            input_alpha = input_alpha[:1]
            scale = opaque / np.iinfo(input_alpha.dtype).max
            scaled = input_alpha if scale == 1 else np.ceil(input_alpha * scale)
            np.copyto(alpha, scaled, "unsafe", where=input_alpha > 0)
        valid = intersect_valid_masks(block)
        return alpha if valid is None else alpha * valid
