"""Writes the p-value maps of all frames to one file, which has one provenance record."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from brightcli.blocks import Consumer, scan_blocks
from brightcli.commands.context import JobContext
from brightcli.commands.roles import Output
from brightcli.engine.change.maps import PValueMap
from brightcli.formats import Image


class _UnrelatedFrameError(Exception):
    """A frame is unrelated, but the header of the file already records `related` as true."""


class MapWriter:
    """The output `role`. Its record is the provenance of `first_map`, with `related` for all frames.

    `has_unrelated_frame` is the argument that `retry_on_unrelated_frame` passes.
    """

    def __init__(
        self,
        context: JobContext,
        role: Output,
        grid_image: Image,
        first_map: PValueMap,
        open_files: ExitStack,
        *,
        has_unrelated_frame: bool,
    ) -> None:
        self._is_related = first_map.provenance.related and not has_unrelated_frame
        self._writer = open_files.enter_context(
            context.create_output(
                role,
                "map",
                grid_image,
                channel_count=first_map.source.channel_count,
                provenance=replace(first_map.provenance, related=self._is_related),
            )
        )

    def write_frame(self, p_value_map: PValueMap, frame_index: int, *consumers: Consumer[Any]) -> None:
        """Write `p_value_map`, and pass its blocks to `consumers` in the same scan."""
        if self._is_related and not p_value_map.provenance.related:
            raise _UnrelatedFrameError
        frame_writer = self._writer.get_frame_consumer(frame_index)
        scan_blocks(p_value_map.source, frame_writer, *consumers, label="writing the map")


def retry_on_unrelated_frame[Result](write_frames: Callable[[bool], Result]) -> Result:
    """Return `write_frames(False)`, or `write_frames(True)` if a `MapWriter` receives an unrelated frame.

    A file's header is written before the later frames are compared. Computing the earlier frames again in
    this rare case is cheaper than buffering the maps of every series.
    """
    try:
        return write_frames(False)
    except _UnrelatedFrameError:
        pass  # Leaving the handler releases the traceback, and the frames that it references.
    return write_frames(True)
