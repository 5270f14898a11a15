"""The options that several commands share.

Each is an `Annotated` alias (Typer does not resolve `type` statements). To add one, declare its alias, add a
field of the same name to its group, and list it in the signature of each command that collects that group.
"""

from collections.abc import Sequence
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self, override

import typer

from brightcli.cli.command import BATCH, FILES, MEASUREMENT, METHOD, declare_argument, declare_option
from brightcli.commands.roles import Input, InputKey, Output
from brightcli.errors import require
from brightcli.settings import (
    DEFAULT_FDR,
    PairSettings,
    Tail,
    ThresholdSettings,
    TransformKind,
    validate_levels,
)
from brightcli.structures import internal_dataclass

if TYPE_CHECKING:
    from brightcli.commands.mask_output import MaskSettings

PaperOption = Annotated[bool, declare_option("--paper", "Use the published algorithm, unmodified.", METHOD)]


@internal_dataclass
class OptionGroup:
    """Parsed values that several commands pass on together."""

    @classmethod
    def from_context(cls, context: typer.Context) -> Self:
        """Collect the values of the command's parameters that have the names of the required fields."""
        return cls(
            **{field.name: context.params[field.name] for field in fields(cls) if field.default is MISSING}
        )


OutputOption = Annotated[
    str,
    declare_option(
        "-o --output PATH", "The output file; its suffix selects the format. For a batch, a directory."
    ),
]
OptionalOutputOption = Annotated[
    str | None,
    declare_option(
        "-o --output PATH", "The output file; for a batch, a directory. Default: only print the results."
    ),
]
MaskOption = Annotated[
    list[Path] | None,
    declare_option("--mask FILE", "Analyze only the pixels where FILE is nonzero. Repeatable."),
]
ExcludeOption = Annotated[
    list[str] | None,
    declare_option(
        "--exclude FILE",
        "Exclude the pixels where FILE is nonzero; FILE:bits=3,4 and FILE:values=0,8-10 read a quality "
        "band. Repeatable.",
    ),
]
FigureOption = Annotated[
    Path | None, declare_option("--figure FILE", "Draw the inputs and the result: .png, .svg or .pdf.")
]
JsonOption = Annotated[bool, declare_option("--json", "Print the report, and nothing else, on stdout.")]
QuietOption = Annotated[bool, declare_option("-q --quiet", "Show no summary and no progress.")]
ReportOption = Annotated[
    Path | None,
    declare_option("--report PATH", "Write the JSON report to PATH, not beside the output.", FILES),
]
NoReportOption = Annotated[bool, declare_option("--no-report", "Write no JSON report.", FILES)]
NodataOption = Annotated[
    str | None,
    declare_option("--nodata VALUE", "The value that marks invalid pixels: a number, nan or none.", FILES),
]
AxesOption = Annotated[
    str | None, declare_option("--axes AXES", "The axis order of the inputs, such as TYX, ZYX or CYX.", FILES)
]
IgnoreGridOption = Annotated[
    bool, declare_option("--ignore-grid", "Compare by pixel index, ignoring the files' coordinates.", FILES)
]
CompressOption = Annotated[
    bool, declare_option("--compress", "Deflate TIFF images and maps too, as masks are.", FILES)
]
JobsOption = Annotated[
    int | None,
    declare_option("-j --jobs N", "Cores to use: threads for one item, processes for several.", BATCH),
]
PairsOption = Annotated[
    Path | None,
    declare_option("--pairs FILE.csv", "Read the items from a manifest with a column for each input.", BATCH),
]
FormatOption = Annotated[
    str | None, declare_option("--format SUFFIX", "The format of the outputs, such as png.", BATCH)
]
UpdateOption = Annotated[
    bool, declare_option("--update", "Skip items whose inputs and settings have not changed.", BATCH)
]
OverwriteOption = Annotated[
    bool,
    declare_option(
        "--overwrite", "Also replace files that this command did not write, or that were edited.", BATCH
    ),
]
SummaryOption = Annotated[
    list[Path] | None,
    declare_option(
        "--summary FILE", "List the items: FILE.csv, or FILE.html with thumbnails. Repeatable.", BATCH
    ),
]
SchedulerOption = Annotated[
    str | None, declare_option("--scheduler ADDRESS", "Run the items on this Dask cluster.", BATCH)
]


@internal_dataclass
class CommonOptions(OptionGroup):
    """The options of every command. `is_gated` is whether a `--fail-*` option or `--stamp` is given."""

    output: str | None
    mask: list[Path] | None
    exclude: list[str] | None
    figure: Path | None
    json: bool
    quiet: bool
    report: Path | None
    no_report: bool
    nodata: str | None
    axes: str | None
    ignore_grid: bool
    compress: bool
    jobs: int | None
    pairs: Path | None
    format: str | None
    update: bool
    overwrite: bool
    summary: list[Path] | None
    scheduler: str | None
    is_gated: bool = False

    @classmethod
    @override
    def from_context(cls, context: typer.Context) -> Self:
        is_gated = any(
            value is not None and (name == "stamp" or name.startswith("fail_"))
            for name, value in context.params.items()
        )
        return replace(super().from_context(context), is_gated=is_gated)


BeforeArgument = Annotated[
    Path | None, declare_argument("BEFORE", "The earlier image, or a directory of them.")
]
AfterArgument = Annotated[
    list[Path] | None, declare_argument("AFTER...", "The later image, several of them, or a directory.")
]
TailOption = Annotated[
    Tail, declare_option("--tail SIDE", "both (default), or only where AFTER is brighter or darker.")
]
AlignOption = Annotated[
    bool,
    declare_option("--align", "Correct a misalignment, as by default, even in screenshots.", METHOD),
]
NoAlignOption = Annotated[bool, declare_option("--no-align", "Do not register AFTER by its content.")]
TransformOption = Annotated[
    TransformKind | None,
    declare_option(
        "--transform KIND", "The most general alignment allowed: shift, rigid, affine or perspective.", METHOD
    ),
]
SmoothOption = Annotated[
    float | None,
    declare_option("--smooth SIGMA", "First apply a Gaussian blur of SIGMA pixels to both images."),
]
MinChangeOption = Annotated[
    float, declare_option("--min-change V", "Treat a difference under V, in AFTER's units, as no change.")
]
DifferenceOption = Annotated[
    Path | None, declare_option("--difference FILE", "Also write AFTER minus its prediction, as float32.")
]
BootstrapOption = Annotated[
    str,
    declare_option(
        "--bootstrap auto|none|FILE",
        "The training pixels: those classified as unchanged (default), all, or where FILE is nonzero.",
        METHOD,
    ),
]


@internal_dataclass
class PairOptions(OptionGroup):
    """The inputs and options of the commands that compare two images."""

    before: Path | None
    after: list[Path] | None
    tail: Tail
    align: bool
    no_align: bool
    transform: TransformKind | None
    smooth: float | None
    min_change: float
    bootstrap: str

    def build_settings(self) -> PairSettings:
        """Return the validated settings."""
        require(not (self.align and self.no_align), "choose one of --align and --no-align")
        return PairSettings(
            bootstrap=self.bootstrap != "none",
            tail=self.tail,
            smooth=self.smooth,
            align=self.align if self.align or self.no_align else None,
            transform=self.transform,
            min_change=self.min_change,
        )

    def get_inputs(self) -> dict[InputKey, Sequence[Path]]:
        """Return the input paths by role."""
        training_masks = [] if self.bootstrap in ("auto", "none") else [Path(self.bootstrap)]
        return {
            Input.BEFORE: to_path_list(self.before),
            Input.AFTER: self.after or [],
            Input.BOOTSTRAP: training_masks,
        }


LevelOption = Annotated[
    list[float] | None,
    declare_option(
        "--level P",
        "Flag the pixels whose p-value is at most the significance level P. Repeat it for a table of "
        "volumes; the first makes the mask.",
    ),
]
FdrOption = Annotated[
    float | None,
    declare_option("--fdr Q", f"Limit the false discovery rate to Q (threshold's default, {DEFAULT_FDR})."),
]
SplitOption = Annotated[
    bool, declare_option("--split", "Select the threshold automatically (detect's default).")
]
MinSizeOption = Annotated[int, declare_option("--min-size N", "Remove regions of fewer than N pixels.")]
MinWidthOption = Annotated[
    float, declare_option("--min-width PX", "Remove structures narrower than PX, such as misaligned edges.")
]
RegionsOption = Annotated[
    Path | None,
    declare_option("--regions FILE", "Write all regions as a .csv table or .geojson polygons.", MEASUREMENT),
]
LabelsOption = Annotated[
    Path | None, declare_option("--labels FILE", "Write a label image of the regions.", MEASUREMENT)
]
PixelSizeOption = Annotated[
    str | None,
    declare_option(
        "--pixel-size X,Y[,Z]", "With a unit, as in 0.5,0.5,3mm. Default: from the file.", MEASUREMENT
    ),
]
FailAboveOption = Annotated[
    float | None,
    declare_option(
        "--fail-above FRACTION", "Exit 1 if a larger fraction of the pixels is flagged.", MEASUREMENT
    ),
]
FailRegionsOption = Annotated[
    int | None, declare_option("--fail-regions N", "Exit 1 if there are more than N regions.", MEASUREMENT)
]
StampOption = Annotated[
    Path | None,
    declare_option("--stamp FILE", "A file that exists only after a pass, for Make.", MEASUREMENT),
]


@internal_dataclass
class ThresholdOptions(OptionGroup):
    """The options of the commands that produce a mask."""

    level: list[float] | None
    fdr: float | None
    split: bool
    min_size: int
    min_width: float
    regions: Path | None
    labels: Path | None
    pixel_size: str | None
    fail_above: float | None
    fail_regions: int | None
    stamp: Path | None

    def build_settings(self) -> MaskSettings:
        """Return the validated settings."""
        from brightcli.commands.mask_output import MaskSettings
        from brightcli.spatial.pixel_size import parse_pixel_size

        levels = validate_levels(self.level or ())
        settings = ThresholdSettings(
            level=levels[0] if levels else None,
            fdr=self.fdr,
            split=self.split,
            min_size=self.min_size,
            min_width=self.min_width,
        )
        return MaskSettings(
            threshold=settings,
            levels=levels,
            pixel_size=parse_pixel_size(self.pixel_size) if self.pixel_size else None,
            fail_above=self.fail_above,
            fail_regions=self.fail_regions,
        )

    def get_auxiliary_outputs(self) -> dict[Output, Path | None]:
        """Return the paths of the optional outputs by role."""
        return {Output.REGIONS: self.regions, Output.LABELS: self.labels, Output.STAMP: self.stamp}


def to_path_list(path: Path | None) -> list[Path]:
    """Return `[path]`, or an empty list for None."""
    return [] if path is None else [path]
