"""Creating an image file from the blocks of a scan."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from numpy.typing import DTypeLike

from brightcli.blocks import Block, Box, Consumer, Grid
from brightcli.formats.base import StrPath
from brightcli.formats.errors import wrap_write_errors
from brightcli.formats.format_writer import FormatWriter, WriteRequest
from brightcli.formats.image import Image
from brightcli.formats.metadata import Metadata
from brightcli.formats.nodata import fill_nodata, select_nodata
from brightcli.formats.output_spec import OutputKind, create_output_spec
from brightcli.provenance import Provenance


class ImageWriter:
    """An output file that is being written. Every frame must be scanned into its consumer."""

    def __init__(self, writer: FormatWriter) -> None:
        self._writer = writer

    def get_frame_consumer(self, number: int = 0) -> Consumer[None]:
        """Return the consumer that writes the first source of a scan as the frame with index `number`."""
        return _FrameConsumer(self._writer, number)


class _FrameConsumer(Consumer[None]):
    def __init__(self, writer: FormatWriter, frame_index: int) -> None:
        self._writer = writer
        self._frame_index = frame_index

    def start(self, grid: Grid) -> None:
        self._writer.start_frame(grid)

    def process_block(self, box: Box, block: Block, /, *others: Block) -> None:
        spec, nodata = self._writer.spec, self._writer.request.nodata
        valid = None if block.valid is None or block.valid.all() else block.valid
        block = Block(block.data.astype(spec.dtype, copy=False), valid)
        data = block.fill_invalid(0) if nodata is None else fill_nodata(block, nodata)
        # Masks and labels do not distinguish invalid pixels from background.
        filled = Block(data, valid if spec.kind not in ("mask", "labels") else None)
        with wrap_write_errors(spec.name):
            self._writer.write_block(self._frame_index, box, filled)


@contextmanager
def create_image(
    temporary_path: StrPath,
    final_path: StrPath,
    kind: OutputKind,
    like: Image,
    *,
    dtype: DTypeLike | None = None,
    channel_count: int | None = None,
    frame_count: int | None = None,
    compress: bool | None = None,
    provenance: Provenance | None = None,
    units_like: Image | None = None,
) -> Iterator[ImageWriter]:
    """Write an image file, which is complete when the `with` block exits normally.

    Args:
        temporary_path: The file to write. The caller renames it.
        final_path: The name that selects the format and appears in messages.
        kind: The meaning of the values.
        like: The input whose grid and metadata the output inherits.
        dtype: See `check_output`.
        channel_count: See `check_output`.
        frame_count: See `check_output`.
        compress: Whether a TIFF is compressed. By default, only masks and labels are.
        provenance: The record to store in a p-value map.
        units_like: The image in whose units the values of an "image" are: the reference of a normalization,
            or `like` itself if it contains the reference. The output gets its GDAL scale, offset and unit,
            FITS BUNIT, GAIN, SATURATE and MAGZERO, ImageJ calibration, or PNG and JPEG color space. With
            None the units are unknown, and the output declares none.

    Raises:
        BrightcliError: The format cannot store the output, or the file cannot be written.
    """
    spec = create_output_spec(final_path, kind, like, dtype, channel_count, frame_count)
    compress = kind in ("mask", "labels") if compress is None else compress
    if kind == "map":
        provenance = provenance or Provenance()
    with ExitStack() as resources:
        nodata = select_nodata(spec)
        units = units_like.metadata if units_like and kind == "image" else Metadata()
        request = WriteRequest(Path(temporary_path), spec, nodata, compress, provenance, units, resources)
        with wrap_write_errors(spec.name):
            writer: FormatWriter = spec.driver.load_module().Writer(request)
        yield ImageWriter(writer)
        with wrap_write_errors(spec.name):
            writer.finalize()
            resources.close()
