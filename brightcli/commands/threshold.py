"""The `threshold` command."""

from dataclasses import dataclass, replace
from typing import override

from brightcli.blocks import Source
from brightcli.commands.base import Task
from brightcli.commands.context import JobContext
from brightcli.commands.frames import analyze_frames
from brightcli.commands.mask_output import MaskSettings, describe_mask_settings, write_masks
from brightcli.commands.roles import Input
from brightcli.engine.change.maps import UNRELATED_MESSAGE, to_p_value_map
from brightcli.engine.change.threshold import DetectionResult, create_skipped_result, threshold
from brightcli.errors import InconclusiveWarning
from brightcli.reports.masks import MaskResults
from brightcli.settings import DEFAULT_FDR


@dataclass(frozen=True)
class ThresholdTask(Task):
    """Converts a p-value map to a mask, and measures it."""

    settings: MaskSettings

    command = "threshold"
    output_kind = "mask"
    results_type = MaskResults
    required_inputs = (Input.MAP,)

    @override
    def run(self, context: JobContext) -> MaskResults:
        image = context.open_map(Input.MAP)
        provenance = image.provenance
        if provenance and not provenance.related and len(image.frames) > 1:
            # The record does not identify the frames, so one warning replaces that of each frame.
            message = f"in at least one frame, {UNRELATED_MESSAGE}"
            context.add_warnings([InconclusiveWarning(message, image.name)])
            provenance = replace(provenance, related=True)

        def threshold_frame(sources: tuple[Source, Source | None]) -> DetectionResult:
            p_value_map = to_p_value_map(sources[0], provenance, image.map_resolution)
            return threshold(p_value_map, self.settings.threshold, mask=sources[1])

        frames = zip(image.frames, context.open_overlay(Input.MASK, image), strict=True)
        detections = (
            (result, None) for result in analyze_frames(frames, threshold_frame, create_skipped_result)
        )
        reported_settings = describe_mask_settings(self.settings, fdr=DEFAULT_FDR)
        return write_masks(context, image, detections, self.settings, reported_settings)
