"""The `--difference` output of `subtract` and `detect`."""

from contextlib import ExitStack

from brightcli.blocks import scan_blocks
from brightcli.commands.context import JobContext
from brightcli.commands.roles import Output
from brightcli.engine.change.maps import PValueMap, create_invalid_source
from brightcli.formats import Image


class DifferenceWriter:
    """Writes AFTER minus its prediction for each frame, if that output was requested."""

    def __init__(
        self, context: JobContext, grid_image: Image, channel_count: int, open_files: ExitStack
    ) -> None:
        self._channel_count = channel_count
        self._writer = None
        if Output.DIFFERENCE in context.temporary_paths:
            context.check_output(Output.DIFFERENCE, "difference", grid_image, channel_count=channel_count)
            self._writer = open_files.enter_context(
                context.create_output(
                    Output.DIFFERENCE, "difference", grid_image, channel_count=channel_count
                )
            )

    def write_frame(self, p_value_map: PValueMap, frame_index: int) -> None:
        """Write the difference of `p_value_map`; NaN for a frame that was not compared."""
        if self._writer:
            difference = p_value_map.difference or create_invalid_source(
                p_value_map.source, self._channel_count
            )
            scan_blocks(
                difference, self._writer.get_frame_consumer(frame_index), label="writing the difference"
            )
