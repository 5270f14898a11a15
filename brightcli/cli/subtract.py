"""`brightcli subtract`."""

from typing import Annotated

import typer

from brightcli.cli import options
from brightcli.cli.command import METHOD, Command, create_command_app, declare_option
from brightcli.cli.options import CommonOptions, PairOptions
from brightcli.commands.roles import Output
from brightcli.settings import SubtractSettings

EXAMPLES = """
    # A p-value for each pixel
    brightcli subtract sample_data/cells_before.tif sample_data/cells_after.tif -o map.tif --figure map.png
    # Only where AFTER is brighter than expected
    brightcli subtract sample_data/head_before.tif sample_data/head_after.tif -o brighter.tif --tail brighter
    # One template against a directory
    brightcli subtract sample_data/board_template.png sample_data/boards -o maps
"""

app = create_command_app()


@app.command("subtract", cls=Command, epilog=EXAMPLES)
def run_subtract(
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
    per_channel: Annotated[
        bool, declare_option("--per-channel", "Write a map for each channel.", METHOD)
    ] = False,
    paper: options.PaperOption = False,
    bins: Annotated[
        int | None,
        declare_option("--bins N", "With --paper: the number of histogram bins on each axis.", METHOD),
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
    """Compute each pixel's p-value under the hypothesis of no change.

    A low value is evidence of change. The images may differ in brightness in any way, linear or not. Where
    nothing changed, a fraction P of the pixels has a value of at most P.
    """
    from brightcli.cli.execute import execute_task
    from brightcli.commands.subtract import SubtractTask

    pair_options = PairOptions.from_context(context)
    settings = SubtractSettings(
        **vars(pair_options.build_settings()), paper=paper, bins=bins, per_channel=per_channel
    )
    return execute_task(
        SubtractTask(settings),
        pair_options.get_inputs(),
        CommonOptions.from_context(context),
        {Output.DIFFERENCE: difference},
    )
