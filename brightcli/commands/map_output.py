"""The outputs of `subtract` and `fuse`: a p-value map and its figure."""

from collections.abc import Iterable
from contextlib import ExitStack

from brightcli.commands.context import JobContext
from brightcli.commands.difference_output import DifferenceWriter
from brightcli.commands.map_writer import MapWriter
from brightcli.commands.roles import Output
from brightcli.engine.change.histogram import EmpiricalCdf, PValueHistogram
from brightcli.engine.change.maps import PValueMap
from brightcli.engine.registration.alignment import AlignedPair
from brightcli.formats import Image
from brightcli.reports.maps import MapResults, MapStatistics, combine_map_statistics, measure_map


def write_maps(
    context: JobContext,
    grid_image: Image,
    maps: Iterable[tuple[PValueMap, AlignedPair | None]],
    settings: object,
    difference_channel_count: int = 1,
    *,
    has_unrelated_frame: bool = False,
) -> MapResults:
    """Write the map of each frame, and the figure of the most changed one.

    Args:
        context: The job.
        grid_image: The image whose grid and frame count the output takes.
        maps: For each frame, its map and the compared images, if any. Consumed one frame at a time.
        settings: The settings to report.
        difference_channel_count: The channel count of AFTER.
        has_unrelated_frame: See `MapWriter`.
    """
    figure_file = context.get_figure_file()
    frames: list[MapStatistics] = []
    max_fraction = -1.0
    with ExitStack() as open_files:
        difference_writer = DifferenceWriter(context, grid_image, difference_channel_count, open_files)
        for frame_index, (lazy_map, pair) in enumerate(maps):
            p_value_map = lazy_map.materialize() if figure_file else lazy_map
            if frame_index == 0:
                writer = MapWriter(
                    context,
                    Output.MAIN,
                    grid_image,
                    p_value_map,
                    open_files,
                    has_unrelated_frame=has_unrelated_frame,
                )
            cdf, histograms = EmpiricalCdf(), [PValueHistogram()] if figure_file else []
            writer.write_frame(p_value_map, frame_index, cdf, *histograms)
            difference_writer.write_frame(p_value_map, frame_index)
            statistics = measure_map(p_value_map, cdf, pair)
            warnings = p_value_map.warnings + (
                pair.list_warnings(statistics.compared_fraction) if pair else ()
            )
            context.add_warnings(warnings, frame_index if len(grid_image.frames) > 1 else None)
            frames.append(statistics)
            if figure_file and statistics.significant_fraction > max_fraction:
                max_fraction = statistics.significant_fraction
                figure_frame = p_value_map, histograms[0], pair
    if figure_file:
        from brightcli.reports.figures import draw_map

        p_value_map, histogram, pair = figure_frame
        draw_map(figure_file, p_value_map.source, histogram, (pair.before, pair.after) if pair else None)
    return MapResults(settings=settings, total=combine_map_statistics(frames), frames=frames)
