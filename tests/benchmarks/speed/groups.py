"""The benchmark groups. Each yields tables, and generates its inputs only when it is selected."""

import importlib.util
import shutil
import subprocess

from tests.benchmarks.speed.workspace import (
    BRIGHTCLI,
    Row,
    Table,
    build_brightcli_command,
    build_floor_row,
    build_script_command,
)

OPERATIONS = ("normalize", "subtract", "fuse", "threshold", "detect")
PAIR_OPERATIONS = ("normalize", "subtract", "detect")
SMALL, MEDIUM, LARGE, HUGE = 512, 4096, 8192, 25888
# Multiples of the floor, in the order of OPERATIONS.
TARGETS = {LARGE: (2, 4, 2.2, 3, 10), SMALL: (1.5, 2.7, 1.8, 2.2, 4)}
# A fraction of the time of a peer that does the same job.
PEER_TARGET = 0.5


def format_size(side, kind="uint16"):
    return f"{side} x {side} {kind}"


def build_core_tables(workspace):
    """every command at 8192 and 512 pixels a side, --help, and detect on bands and a volume"""
    for nominal_side, targets in TARGETS.items():
        side = workspace.scale_side(nominal_side)
        rows = [
            workspace.build_row(name, side, target=target)
            for name, target in zip(OPERATIONS, targets, strict=True)
        ]
        yield Table(
            format_size(side),
            rows + ([Row("--help", (BRIGHTCLI, "--help"))] if nominal_side == SMALL else []),
        )
    depth = workspace.scale_count(200)
    cases = [
        ("rgb", workspace.scale_side(MEDIUM), 1, "8-bit RGB", 12),
        ("bands6", workspace.scale_side(2048), 1, "x 6 bands", 10),
        ("volume", workspace.scale_side(256), depth, f"x {depth} planes", 20),
        ("spectral", workspace.scale_side(256), depth, f"x {depth} bands", 20),
    ]
    rows = [
        workspace.build_row(
            "detect",
            side,
            kind=kind,
            count=count,
            label=f"detect, {format_size(side, description)}",
            target=target,
        )
        for kind, side, count, description, target in cases
    ]
    yield Table("Bands and volumes", rows)


def prepare_siril_command(workspace, before, after):
    """Siril takes its reference only as FITS, so it converts the pair first, untimed."""

    def build_siril_command(name, directory, *lines):
        path = workspace.temporary_directory / f"{name}.ssf"
        path.write_text("\n".join(["requires 1.0.0", "setext fit", *lines, ""]))
        return ("siril-cli", "-i", settings, "-d", directory, "-s", path)

    # Siril saves its settings, and the user's must not be modified.
    settings = workspace.temporary_directory / "siril.config"
    settings.touch()
    convert = build_siril_command(
        "convert",
        workspace.temporary_directory,
        f'load "{before}"',
        "save before",
        f'load "{after}"',
        "save after",
    )
    if shutil.which("siril-cli"):
        subprocess.run(convert, capture_output=True)
    return build_siril_command(
        "match",
        workspace.temporary_directory / "out",
        "load ../after",
        "linear_match ../before 0 0.92",
        "save out",
    )


def build_alternatives_tables(workspace):
    """plain and IR-MAD scripts, and Siril, vips, gdal_calc and ImageMagick where installed"""
    side = workspace.scale_side(LARGE)
    inputs = {name: workspace.prepare_inputs(name, "uint16", side) for name in OPERATIONS}
    before, after = inputs["subtract"]
    gdal_options = ("--calc=B.astype('f4')-A", "--type=Float32", "--outfile=out.tif", "--quiet")
    magick_options = ("-compose", "difference", "-composite", "-compress", "none", "out.tif")
    magick = "magick" if shutil.which("magick") else "convert"
    peers = [
        *(
            (name, "plain script", build_script_command("reference", name, *inputs[name]))
            for name in OPERATIONS
        ),
        ("normalize", "Siril linear_match, on FITS copies", prepare_siril_command(workspace, before, after)),
    ]
    # These compute no p-values, so they have no target.
    differences = [
        ("subtract", "vips, a bare difference", ("vips", "subtract", after, before, "out.tif")),
        (
            "subtract",
            "gdal_calc, a bare difference",
            ("gdal_calc.py", "-A", before, "-B", after, *gdal_options),
        ),
        ("subtract", "ImageMagick, a bare difference", (magick, before, after, *magick_options)),
    ]
    rows = [
        Row(f"{name}: {tool}", build_brightcli_command(name, inputs[name]), command, target)
        for cases, target in ((peers, PEER_TARGET), (differences, None))
        for name, tool, command in cases
        if shutil.which(command[0])
    ]
    yield Table(f"Other tools, {format_size(side)}", rows, "other tool")
    rows = []
    side = workspace.scale_side(2048)  # At 8192 pixels a side, the script takes minutes.
    for kind, description in (("uint16", "uint16"), ("bands6", "x 6 bands")):
        pair = workspace.generate_pair(kind, side)
        commands = build_brightcli_command("detect", pair), build_script_command("irmad", *pair)
        rows.append(Row(f"detect: IR-MAD script, {format_size(side, description)}", *commands, PEER_TARGET))
    yield Table("IR-MAD", rows, "other tool")


def build_batch_tables(workspace):
    """200 pairs of 512 x 512 against a shell loop of vips subtract"""
    side, count = workspace.scale_side(SMALL), workspace.scale_count(200)
    directories = workspace.generate_pair("batch", side, count)
    loop = 'for path in "$0"/*; do name=${path##*/}; vips subtract "$1/$name" "$path" "$name" || exit; done'
    baseline = ("sh", "-c", loop, *directories) if shutil.which("vips") else None
    rows = [
        Row(
            name,
            build_brightcli_command(name, directories, output="out"),
            baseline,
            target if baseline else None,
        )
        for name, target in zip(PAIR_OPERATIONS, (1 / 3, 1, None), strict=True)
    ]
    yield Table(f"{count} pairs of {format_size(side)}", rows, "vips loop")


def build_growth_tables(workspace):
    """commands against themselves at a tenth of the size, or on an ordinary input"""

    def build_apply_command(file_count):
        directory = workspace.generate_files("exposures", 64, file_count)["exposures"]
        report = (
            workspace.prepare_output(f"joint-{file_count}", "normalize", [directory], "--joint")
            / "joint.json"
        )
        return build_brightcli_command("normalize", [directory], "--apply", report, output="out")

    def build_pair_command(operation, kind, side, count, *options):
        return build_brightcli_command(operation, workspace.generate_pair(kind, side, count), *options)

    file_count, depth = workspace.scale_count(200), workspace.scale_count(30)
    side, cube_side = workspace.scale_side(1024), workspace.scale_side(128)
    rows = [
        Row(
            f"normalize --apply joint.json, {10 * file_count:,} and {file_count} files",
            *map(build_apply_command, (10 * file_count, file_count)),
            target=10,
        ),
        *(
            Row(
                f"subtract, 64 x 64 x {10 * depth} and {depth} {unit}",
                *(build_pair_command("subtract", kind, 64, count) for count in (10 * depth, depth)),
                target=10,
            )
            for kind, unit in (("spectral", "bands"), ("volume", "planes"))
        ),
        Row(
            f"detect, {side**2:,} pixels in one column and in a square",
            *(build_pair_command("detect", kind, side, 1) for kind in ("column", "uint16")),
            target=2,
        ),
        *(
            Row(
                f"{name} --smooth 30 and 3, {format_size(cube_side, f'x {cube_side} planes')}",
                *(
                    build_pair_command(name, "volume", cube_side, cube_side, "--smooth", sigma)
                    for sigma in ("30", "3")
                ),
                target=10,
            )
            for name in ("subtract", "detect")
        ),
    ]
    yield Table("Growth", rows, "second case")


def build_pairs_tables(workspace):
    """pairs that are registered or resampled, a series, one small change, and an edited copy"""
    side = workspace.scale_side(MEDIUM)
    cases = [
        ("misaligned", "rotated and shifted", ("subtract", "detect")),
        ("regridded", "another pixel size", PAIR_OPERATIONS),
        ("reprojected", "another projection", PAIR_OPERATIONS),
        ("frames", "one BEFORE against 4 frames", ("subtract", "detect")),
        ("sparse", "one small change", ("subtract", "threshold", "detect")),
        ("edited", "a noise-free edited copy", ("subtract", "detect")),
    ]
    rows = [
        workspace.build_row(name, side, kind=kind, label=f"{name}, {description}")
        for kind, description, names in cases
        for name in names
    ]
    rows += [
        workspace.build_row(
            "normalize", side, "--align", kind="misaligned", label="normalize --align, rotated and shifted"
        ),
        workspace.build_row(
            "detect",
            side,
            "--regions",
            "out.geojson",
            kind="regridded",
            label="detect, georeferenced, to GeoJSON",
        ),
    ]
    yield Table(f"Pairs, {format_size(side)}", rows)


def build_formats_tables(workspace):
    """PNG, JPEG, float32, six bands, compressed tiles and 3-D NIfTI"""
    cases = [
        ("png", 2048, "8-bit RGB PNG"),
        ("jpeg", 2048, "8-bit RGB JPEG"),
        ("float32", MEDIUM, "float32"),
        ("bands6", 2048, "uint16, six bands"),
        ("tiles", MEDIUM, "uint16, deflated tiles"),
        *([("nifti", 256, "uint16 NIfTI cube")] if importlib.util.find_spec("nibabel") else []),
    ]
    rows = [
        workspace.build_row(
            name,
            workspace.scale_side(nominal_side),
            kind=kind,
            label=f"{name}, {format_size(workspace.scale_side(nominal_side), description)}",
            streamed=kind not in ("png", "jpeg"),
        )
        for kind, nominal_side, description in cases
        for name in PAIR_OPERATIONS
    ]
    side = workspace.scale_side(MEDIUM)
    rows += [
        workspace.build_row(
            name, side, output="out.png", label=f"{name}, {format_size(side)}, to PNG", streamed=False
        )
        for name in ("normalize", "subtract", "threshold")
    ]
    yield Table("Formats", rows)


def build_methods_tables(workspace):
    """every normalization method"""
    side = workspace.scale_side(2048)
    rows = [
        workspace.build_row("normalize", side, "--method", name, kind="bands4")
        for name in ("ols", "robust", "orthogonal", "irmad", "contrast", "moments")
    ]
    rows.append(workspace.build_row("normalize", side, "--joint", kind="bands4", output="out"))
    stack = (workspace.generate_files("series", side)["series"],)
    per_frame = build_brightcli_command("normalize", stack, "--per-frame")
    rows.append(build_floor_row("normalize --per-frame, 8 frames of one band", per_frame, stack))
    pair = workspace.generate_pair("bands4", side)
    report = workspace.prepare_output("fitted.tif", "normalize", pair).with_suffix(".tif.json")
    apply = build_brightcli_command("normalize", pair[1:], "--apply", report)
    rows.append(build_floor_row("normalize --apply", apply, pair[1:]))
    yield Table(f"Methods, {format_size(side, 'uint16, four bands')}", rows)


def build_options_tables(workspace):
    """masks, weights and every option that affects the computation"""
    side = workspace.scale_side(MEDIUM)
    files = workspace.generate_files("extras", side)
    mask, weights, (second_map,) = (
        files["mask"],
        files["weights"],
        workspace.prepare_inputs("fuse", "float32", side),
    )
    difference_options = [("--difference", "difference.tif"), ("--min-change", "2000")]
    cases = {
        "normalize": [
            *[("--weights", weights), ("--weights", "reference"), ("--ignore-below", "5000")],
            *[("--paper",), ("--dtype", "float32"), ("--nodata", "5000")],
            *[("--local", "50"), ("--local", "500"), ("--difference", "difference.tif")],
        ],
        "subtract": [
            *[("--paper",), ("--bootstrap", "none"), ("--bootstrap", mask), ("--tail", "brighter")],
            *[("--smooth", "1.5"), ("--smooth", "8"), ("--align",), ("--per-channel",), ("--jobs", "1")],
            *difference_options,
        ],
        "fuse": [("--paper",), ("--window", "3"), ("--window", "15"), (second_map,)],
        "threshold": [
            *[("--level", "0.001"), ("--split",), ("--min-size", "20"), ("--min-width", "5")],
            ("--regions", "out.csv", "--labels", "labels.tif"),
            ("--regions", "out.geojson"),
        ],
        "detect": [
            *[("--fdr", "0.05"), ("--smooth", "3"), ("--align",), ("--no-align",), ("--map", "map.tif")],
            *[("--regions", "out.geojson"), *difference_options],
        ],
    }
    rows = [
        workspace.build_row(name, side, *arguments)
        for name, specific_options in cases.items()
        for arguments in [
            (),
            ("--mask", mask),
            *([] if name in ("threshold", "detect") else [("--compress",)]),
            *specific_options,
        ]
    ]
    yield Table(f"Options, {format_size(side)}", rows)


def build_figures_tables(workspace):
    """--figure on every command"""
    for side in (workspace.scale_side(SMALL), workspace.scale_side(LARGE)):
        rows = [workspace.build_row(name, side, "--figure", "out.png") for name in OPERATIONS]
        yield Table(f"Figures, {format_size(side)}", rows)


def build_regions_tables(workspace):
    """a million regions: a uniform map thresholded at 0.016"""
    side = workspace.scale_side(LARGE)
    extras = [(), ("--min-size", "5"), ("--labels", "labels.tif"), ("--regions", "out.csv")]
    rows = [workspace.build_row("threshold", side, "--level", "0.016", *arguments) for arguments in extras]
    yield Table(f"Many regions, {format_size(side, 'map')}", rows)


def build_api_tables(workspace):
    """the Python functions, between reading and writing with tifffile"""
    for side in (workspace.scale_side(LARGE), workspace.scale_side(SMALL)):
        inputs = {name: workspace.prepare_inputs(name, "uint16", side) for name in OPERATIONS}
        rows = [
            build_floor_row(name, build_script_command("library", name, *files), files, streamed=False)
            for name, files in inputs.items()
        ]
        yield Table(f"Python, {format_size(side)}", rows)


def build_huge_tables(workspace):
    """every command at 670 megapixels against itself at 67 (8 GB of disk)"""
    large, side = workspace.scale_side(LARGE), workspace.scale_side(HUGE)
    rows = [
        Row(name, workspace.build_row(name, side).command, workspace.build_row(name, large).command, 10)
        for name in OPERATIONS
    ]
    yield Table(
        f"{format_size(side)}, {(side / large) ** 2:.1f} times the pixels", rows, f"{large} x {large}"
    )


def build_scaling_tables(workspace):
    """1,000 and 10,000 pairs of 128 x 128, with one worker and two"""
    side = workspace.scale_side(128)
    for count in (workspace.scale_count(1000), workspace.scale_count(10000)):
        directories = workspace.generate_pair("batch", side, count)
        rows = []
        for name in PAIR_OPERATIONS:
            serial, parallel = (
                build_brightcli_command(name, directories, "--jobs", jobs, output="out") for jobs in "12"
            )
            rows += [Row(f"{name} --jobs 1", serial), Row(f"{name} --jobs 2", parallel, serial)]
        yield Table(f"{count:,} pairs of {format_size(side)}", rows, "one worker")


GROUPS = {
    "core": build_core_tables,
    "alternatives": build_alternatives_tables,
    "batch": build_batch_tables,
    "growth": build_growth_tables,
    "pairs": build_pairs_tables,
    "formats": build_formats_tables,
    "methods": build_methods_tables,
    "options": build_options_tables,
    "figures": build_figures_tables,
    "regions": build_regions_tables,
    "api": build_api_tables,
    "huge": build_huge_tables,
    "scaling": build_scaling_tables,
}
DEFAULT_GROUPS = ("core", "alternatives", "batch")
