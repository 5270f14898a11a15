"""`brightcli fuse`."""

from pathlib import Path
from typing import Annotated, cast

import typer

from brightcli.cli import options
from brightcli.cli.command import Command, create_command_app, declare_argument, declare_option
from brightcli.cli.options import CommonOptions
from brightcli.commands.roles import Input, InputKey, NumberedInput
from brightcli.settings import FuseSettings, Window

EXAMPLES = """
    # Combine each pixel with its neighbors, to detect faint regions
    brightcli subtract sample_data/cells_before.tif sample_data/cells_after.tif -o map.tif
    brightcli fuse map.tif -o fused.tif --window 5
    # Combine the maps of an image's channels
    brightcli subtract sample_data/fields_before.png sample_data/fields_after.png -o rgb.tif --per-channel
    brightcli fuse rgb.tif -o color.tif
"""

app = create_command_app()


@app.command("fuse", cls=Command, epilog=EXAMPLES)
def run_fuse(
    context: typer.Context,
    *,
    maps: Annotated[
        list[Path] | None,
        declare_argument("MAP...", "Maps from subtract or fuse. Directories are paired by file name."),
    ] = None,
    window: Annotated[
        str | None,
        declare_option(
            "--window cross|N|none", "The neighborhood to combine. Default: cross for one map, else none."
        ),
    ] = None,
    in_plane: Annotated[
        bool, declare_option("--in-plane", "In a volume, combine only neighbors in the same plane.")
    ] = False,
    paper: options.PaperOption = False,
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
    """Combine the p-values of several maps, or of neighboring pixels.

    Uses Fisher's method. The result is again uniform where nothing changed, even if the noise is correlated.
    """
    from brightcli.cli.execute import execute_task
    from brightcli.commands.fuse import FuseTask

    settings = FuseSettings(
        window=int(window) if window and window.isdecimal() else cast(Window, window),
        paper=paper,
        in_plane=in_plane,
    )
    paths_by_map = [[path] for path in maps or ()] or [[]]
    inputs: dict[InputKey, list[Path]] = {
        NumberedInput(Input.MAP, number): paths for number, paths in enumerate(paths_by_map, 1)
    }
    task = FuseTask(settings, len(maps) if maps else 1)
    return execute_task(task, inputs, CommonOptions.from_context(context))
