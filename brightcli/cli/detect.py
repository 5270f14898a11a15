"""`brightcli detect`."""

from pathlib import Path
from typing import Annotated

import typer

from brightcli.cli import options
from brightcli.cli.command import MEASUREMENT, Command, create_command_app, declare_option
from brightcli.cli.options import CommonOptions, PairOptions, ThresholdOptions
from brightcli.commands.roles import Output

EXAMPLES = """
    # What changed, with a figure
    brightcli detect sample_data/cells_before.tif sample_data/cells_after.tif -o mask.tif --figure change.png
    # The volume of each region that became brighter
    brightcli detect sample_data/head_before.tif sample_data/head_after.tif -o lesions.tif \\
        --tail brighter --regions lesions.csv
    # One template against a directory, with an HTML summary
    brightcli detect sample_data/board_template.png sample_data/boards -o masks --summary boards.html
"""

app = create_command_app()


@app.command("detect", cls=Command, epilog=EXAMPLES)
def run_detect(
    context: typer.Context,
    *,
    before: options.BeforeArgument = None,
    after: options.AfterArgument = None,
    tail: options.TailOption = "both",
    align: options.AlignOption = False,
    no_align: options.NoAlignOption = False,
    transform: options.TransformOption = None,
    smooth: options.SmoothOption = None,
    min_change: options.MinChangeOption = 0.0,
    difference: options.DifferenceOption = None,
    bootstrap: options.BootstrapOption = "auto",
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
    map_path: Annotated[
        Path | None, declare_option("--map FILE", "Also write the p-value map.", MEASUREMENT)
    ] = None,
    output: options.OutputOption,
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
    """Find what changed, where and how much.

    Runs the full pipeline from two images to a mask, with defaults that suit real pairs. If nothing changed,
    the mask is empty.
    """
    from brightcli.cli.execute import execute_task
    from brightcli.commands.detect import DetectTask

    pair_options = PairOptions.from_context(context)
    threshold_options = ThresholdOptions.from_context(context)
    task = DetectTask(pair_options.build_settings(), threshold_options.build_settings())
    auxiliary_outputs = threshold_options.get_auxiliary_outputs() | {
        Output.MAP: map_path,
        Output.DIFFERENCE: difference,
    }
    return execute_task(
        task, pair_options.get_inputs(), CommonOptions.from_context(context), auxiliary_outputs
    )
