"""The `subtract` command."""

from dataclasses import dataclass
from typing import override

from brightcli.commands.base import Task
from brightcli.commands.context import JobContext
from brightcli.commands.map_output import write_maps
from brightcli.commands.map_writer import retry_on_unrelated_frame
from brightcli.commands.pair_input import PairFrame, describe_pair_settings, open_pair
from brightcli.commands.roles import Input, Output
from brightcli.engine.change.maps import PValueMap, create_skipped_map
from brightcli.engine.change.subtract import subtract
from brightcli.errors import require
from brightcli.reports.maps import MapResults
from brightcli.settings import SubtractSettings


@dataclass(frozen=True)
class SubtractTask(Task):
    """Computes the p-value map of two images."""

    settings: SubtractSettings

    command = "subtract"
    output_kind = "map"
    results_type = MapResults
    required_inputs = (Input.BEFORE, Input.AFTER)

    @override
    def run(self, context: JobContext) -> MapResults:
        inputs = open_pair(context, self.settings)
        grid_image, frames = inputs.grid_image, inputs.frames
        channel_count = frames[0].after.channel_count if self.settings.per_channel else 1
        context.check_output(Output.MAIN, "map", grid_image, channel_count=channel_count)
        require(
            not self.settings.paper or Output.DIFFERENCE not in context.item.outputs,
            "--difference requires the default method: --paper predicts no image",
        )

        def subtract_frame(frame: PairFrame) -> PValueMap:
            before, after, mask, bootstrap = frame
            return subtract(
                before, after, self.settings, mask=mask, bootstrap=bootstrap, spacing=grid_image.spacing
            )

        return retry_on_unrelated_frame(
            lambda has_unrelated_frame: write_maps(
                context,
                grid_image,
                inputs.compare_frames(subtract_frame, create_skipped_map, grid_image.spacing),
                describe_pair_settings(context, self.settings, paper=self.settings.paper),
                frames[0].after.channel_count,
                has_unrelated_frame=has_unrelated_frame,
            )
        )
