"""The `fuse` command."""

from dataclasses import dataclass, replace
from typing import ClassVar, override

from brightcli.commands.base import Task
from brightcli.commands.context import JobContext, select_grid_reference
from brightcli.commands.frames import analyze_frames
from brightcli.commands.map_output import write_maps
from brightcli.commands.roles import Input, InputKey, NumberedInput, Output, get_input_role
from brightcli.engine.change.fusion import fuse
from brightcli.engine.change.maps import PValueMap, create_skipped_map, to_p_value_map
from brightcli.reports.maps import MapResults
from brightcli.settings import FuseSettings


@dataclass(frozen=True)
class FuseTask(Task):
    """Combines p-value maps into one. A `--pairs` manifest may give an item more than `min_map_count`."""

    settings: FuseSettings
    min_map_count: int

    command = "fuse"
    output_kind = "map"
    results_type = MapResults
    column_aliases: ClassVar = {
        "map": NumberedInput(Input.MAP, 1),
        "before": NumberedInput(Input.MAP, 1),
        "after": NumberedInput(Input.MAP, 2),
    }

    @property
    @override
    def required_inputs(self) -> tuple[InputKey, ...]:
        return tuple(NumberedInput(Input.MAP, number) for number in range(1, self.min_map_count + 1))

    @override
    def run(self, context: JobContext) -> MapResults:
        images = [context.open_map(key) for key in context.item.inputs if get_input_role(key) is Input.MAP]
        grid_image = select_grid_reference(images)
        relations = [context.relate_grids(grid_image, image) for image in images]
        context.check_output(Output.MAIN, "map", grid_image)
        window = self.settings.resolve_window(sum(image.channel_count for image in images))
        settings = replace(self.settings, window=window)

        masks = context.open_overlay(Input.MASK, grid_image)

        def fuse_frame(frame_index: int) -> PValueMap:
            frame_maps = []
            for image, relation in zip(images, relations, strict=True):
                frame_map = to_p_value_map(image.frames[frame_index], image.provenance)
                if relation:  # An interpolated p-value would not be uniform under the null hypothesis.
                    frame_map = replace(frame_map, source=relation.resample_nearest(frame_map.source))
                frame_maps.append(frame_map)
            return fuse(frame_maps, settings, mask=masks[frame_index])

        maps = (
            (result, None) for result in analyze_frames(range(len(masks)), fuse_frame, create_skipped_map)
        )
        return write_maps(context, grid_image, maps, settings)
