"""`brightcli normalize`."""

from pathlib import Path
from typing import Annotated

import typer

from brightcli.cli import options
from brightcli.cli.command import (
    FILES,
    MEASUREMENT,
    METHOD,
    Command,
    create_command_app,
    declare_argument,
    declare_option,
)
from brightcli.cli.options import CommonOptions
from brightcli.commands.roles import Input, InputKey, Output
from brightcli.engine.normalization.settings import Method, NormalizeSettings, OutputType
from brightcli.errors import require

EXAMPLES = """
    # Match the second image to the first, although part of the scene changed
    brightcli normalize sample_data/fields_before.png sample_data/fields_after.png -o out.png --method robust
    # Reuse the coefficients
    brightcli normalize --apply out.png.json sample_data/fields_after.png -o again.png
    # Correct photobleaching
    brightcli normalize --per-frame sample_data/bleaching.tif -o corrected.tif --figure corrected.png
    # Match all images of a directory to a common brightness
    brightcli normalize --joint sample_data/boards -o matched --latent latent.tif
"""

app = create_command_app()


@app.command("normalize", cls=Command, epilog=EXAMPLES)
def run_normalize(
    context: typer.Context,
    *,
    images: Annotated[
        list[Path] | None,
        declare_argument(
            "[REFERENCE] IMAGE...",
            "The reference image, then the images to transform: files or directories. "
            "No REFERENCE with --joint, --per-frame or --apply.",
        ),
    ] = None,
    method: Annotated[
        Method | None,
        declare_option(
            "--method NAME",
            "ols (default); robust or irmad if part of the scene changed; orthogonal (reduced major axis) "
            "if both images are noisy; contrast if the content moves (default with --per-frame); moments for "
            "the plain mean and standard deviation.",
        ),
    ] = None,
    local: Annotated[
        float | None,
        declare_option(
            "--local SIZE", "Let the gain and offset vary over about SIZE pixels of the coarser image."
        ),
    ] = None,
    align: Annotated[
        bool, declare_option("--align", "Register REFERENCE to IMAGE by content, for the fit only.")
    ] = False,
    transform: options.TransformOption = None,
    per_frame: Annotated[
        bool, declare_option("--per-frame", "Match each frame of a stack to a reference frame.")
    ] = False,
    reference_frame: Annotated[
        int | None,
        declare_option(
            "--reference-frame N",
            "With --per-frame: the index of that frame. Default: the first with adequate contrast.",
        ),
    ] = None,
    joint: Annotated[
        bool, declare_option("--joint", "Match all images to one latent image; -o is a directory.")
    ] = False,
    latent: Annotated[
        Path | None, declare_option("--latent FILE", "With --joint: write the latent image.")
    ] = None,
    apply: Annotated[
        Path | None, declare_option("--apply REPORT", "Reuse the coefficients in a report.")
    ] = None,
    weights: Annotated[
        str | None,
        declare_option(
            "--weights FILE|reference", "Weight each pixel by FILE, or by the reference's value.", METHOD
        ),
    ] = None,
    ignore_below: Annotated[
        float | None,
        declare_option("--ignore-below V", "Exclude from the fit where the reference is below V.", METHOD),
    ] = None,
    ignore_above: Annotated[
        float | None,
        declare_option("--ignore-above V", "Exclude from the fit where the reference is above V.", METHOD),
    ] = None,
    paper: options.PaperOption = False,
    dtype: Annotated[
        OutputType | None,
        declare_option(
            "--dtype TYPE", "The output data type, such as uint8 or float32. Default: the reference's.", FILES
        ),
    ] = None,
    output: options.OutputOption,
    mask: options.MaskOption = None,
    exclude: options.ExcludeOption = None,
    difference: Annotated[
        Path | None,
        declare_option("--difference FILE", "Write the normalized image minus the reference, as float32."),
    ] = None,
    fail_r2: Annotated[
        float | None, declare_option("--fail-r2 R", "Exit with 1 if any fit has an r2 below R.", MEASUREMENT)
    ] = None,
    stamp: options.StampOption = None,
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
    """Match brightness and contrast: IMAGE becomes a * IMAGE + b.

    Each channel, or color of a Bayer mosaic, has its own gain a and offset b.
    The fit excludes invalid and clipped pixels. Masks and
    weights affect only the fit: every valid pixel is transformed.
    """
    from brightcli.batch.planner import plan_joint_job
    from brightcli.cli.execute import execute_task
    from brightcli.commands.normalize import ApplyTask, JointTask, PairTask, PerFrameTask

    require(joint + per_frame + bool(apply) <= 1, "choose one of --joint, --per-frame and --apply")
    require(joint or not latent, "--latent needs --joint")
    require(per_frame or reference_frame is None, "--reference-frame needs --per-frame")
    require(fail_r2 is None or 0 <= fail_r2 <= 1, f"--fail-r2 must be between 0 and 1, got {fail_r2}")
    common_options = CommonOptions.from_context(context)
    settings = NormalizeSettings(
        mode="joint" if joint else "per-frame" if per_frame else "pair",
        method=method,
        paper=paper,
        weight_by_reference=weights == "reference",
        ignore_below=ignore_below,
        ignore_above=ignore_above,
        local=local,
        align=align,
        transform=transform,
    )
    outputs = {Output.DIFFERENCE: difference, Output.STAMP: stamp}
    images = images or []
    weight_paths = [Path(weights)] if weights and not settings.weight_by_reference else []
    if apply:
        require(
            settings == NormalizeSettings() and not weight_paths and not mask and not exclude,
            "--apply fits nothing, so omit --method, --local, --align, --paper, --mask, --exclude, --weights "
            "and --ignore-*",
        )
        require(
            not difference and fail_r2 is None, "--apply has no reference, so omit --difference and --fail-r2"
        )
        require(not apply.is_dir(), f"{apply}: is a directory; --apply takes one report")
        return execute_task(
            ApplyTask(settings, dtype, None),
            {Input.COEFFICIENTS: [apply], Input.IMAGE: images},
            common_options,
            outputs,
        )
    inputs: dict[InputKey, list[Path]] = {Input.IMAGE: images, Input.WEIGHTS: weight_paths}
    if joint:
        require(bool(images), "--joint needs IMAGE... (see brightcli normalize --help)")
        return execute_task(
            JointTask(settings, dtype, fail_r2),
            inputs,
            common_options,
            {Output.LATENT: latent, **outputs},
            create_plan=plan_joint_job,
        )
    if per_frame:
        return execute_task(
            PerFrameTask(settings, dtype, fail_r2, reference_frame), inputs, common_options, outputs
        )
    inputs = {Input.REFERENCE: images[:1], Input.IMAGE: images[1:], Input.WEIGHTS: weight_paths}
    return execute_task(PairTask(settings, dtype, fail_r2), inputs, common_options, outputs)
