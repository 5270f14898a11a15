"""`brightcli threshold`."""

from pathlib import Path
from typing import Annotated

import typer

from brightcli.cli import options
from brightcli.cli.command import Command, create_command_app, declare_argument
from brightcli.cli.options import CommonOptions, ThresholdOptions
from brightcli.commands.roles import Input

EXAMPLES = """
    # Regions and their volume, at a false discovery rate of 5%
    brightcli subtract sample_data/head_before.tif sample_data/head_after.tif -o map.tif
    brightcli threshold map.tif -o mask.tif --regions regions.csv
    # A fixed significance level, without small regions
    brightcli threshold map.tif -o mask.tif --level 0.001 --min-size 10
    # A table of volumes at three levels, without a mask
    brightcli threshold map.tif --level 0.01 --level 0.001 --level 0.0001
"""

app = create_command_app()


@app.command("threshold", cls=Command, epilog=EXAMPLES)
def run_threshold(
    context: typer.Context,
    *,
    maps: Annotated[
        list[Path] | None,
        declare_argument("MAP...", "A map from subtract or fuse, several of them, or a directory."),
    ] = None,
    level: options.LevelOption = None,
    fdr: options.FdrOption = None,
    split: options.SplitOption = False,
    min_size: options.MinSizeOption = 1,
    min_width: options.MinWidthOption = 0,
    regions: options.RegionsOption = None,
    labels: options.LabelsOption = None,
    pixel_size: options.PixelSizeOption = None,
    fail_above: options.FailAboveOption = None,
    fail_regions: options.FailRegionsOption = None,
    stamp: options.StampOption = None,
    output: options.OptionalOutputOption = None,
    mask: options.MaskOption = None,
    exclude: options.ExcludeOption = None,
    figure: options.FigureOption = None,
    json: options.JsonOption = False,
    quiet: options.QuietOption = False,
    report: options.ReportOption = None,
    no_report: options.NoReportOption = False,
    nodata: options.NodataOption = None,
    axes: options.AxesOption = None,
    ignore_grid: options.IgnoreGridOption = False,
    compress: options.CompressOption = False,
    jobs: options.JobsOption = None,
    pairs: options.PairsOption = None,
    format: options.FormatOption = None,
    update: options.UpdateOption = False,
    overwrite: options.OverwriteOption = False,
    summary: options.SummaryOption = None,
    scheduler: options.SchedulerOption = None,
) -> int:
    """Convert a map to a mask, regions and a volume.

    The mask is 255 where the p-value is at most the threshold, and 0 elsewhere.
    """
    from brightcli.cli.execute import execute_task
    from brightcli.commands.threshold import ThresholdTask

    threshold_options = ThresholdOptions.from_context(context)
    task = ThresholdTask(threshold_options.build_settings())
    auxiliary_outputs = threshold_options.get_auxiliary_outputs()
    return execute_task(task, {Input.MAP: maps or []}, CommonOptions.from_context(context), auxiliary_outputs)
