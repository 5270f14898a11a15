"""The `detect` command."""

from dataclasses import dataclass
from typing import override

from brightcli.commands.base import Task
from brightcli.commands.context import JobContext
from brightcli.commands.map_writer import retry_on_unrelated_frame
from brightcli.commands.mask_output import (
    MaskSettings,
    describe_mask_settings,
    resolve_calibration,
    write_masks,
)
from brightcli.commands.pair_input import PairFrame, describe_pair_settings, open_pair
from brightcli.commands.roles import Input
from brightcli.engine.change.detect import detect
from brightcli.engine.change.threshold import DetectionResult, create_skipped_result
from brightcli.reports.masks import MaskResults
from brightcli.settings import PairSettings


@dataclass(frozen=True)
class DetectTask(Task):
    """Computes the change mask of two images, and measures it."""

    pair_settings: PairSettings
    mask_settings: MaskSettings

    command = "detect"
    output_kind = "mask"
    results_type = MaskResults
    required_inputs = (Input.BEFORE, Input.AFTER)

    @override
    def run(self, context: JobContext) -> MaskResults:
        inputs = open_pair(context, self.pair_settings)
        grid_image, frames = inputs.grid_image, inputs.frames
        spacing = resolve_calibration(context, grid_image, self.mask_settings).spacing

        def detect_frame(frame: PairFrame) -> DetectionResult:
            return detect(
                frame.before,
                frame.after,
                self.pair_settings,
                self.mask_settings.threshold,
                mask=frame.mask,
                bootstrap=frame.bootstrap,
                spacing=spacing,
            )

        reported_settings = describe_pair_settings(context, self.pair_settings)
        reported_settings |= describe_mask_settings(self.mask_settings, split=True)
        return retry_on_unrelated_frame(
            lambda has_unrelated_frame: write_masks(
                context,
                grid_image,
                inputs.compare_frames(detect_frame, create_skipped_result, spacing),
                self.mask_settings,
                reported_settings,
                frames[0].after.channel_count,
                has_unrelated_frame=has_unrelated_frame,
            )
        )
