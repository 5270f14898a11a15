"""Score `brightcli detect`: python -m tests.benchmarks.accuracy [--pairs DIR] [--unchanged DIR] [OPTIONS]

Each directory contains a subdirectory for each pair, with before.*, after.* and optionally mask.*. A pair's
family is its name up to the first underscore. OPTIONS are passed to `detect`.

--pairs: each pair also has truth.* (255 changed, 0 unchanged, anything else unlabeled). The directory may
contain baselines.csv, with the kappas of other methods in a row for each pair.
--unchanged: nothing changed, so each flagged pixel is a false positive. Each 2-D pair without a mask is then
compared again, with disks implanted in AFTER.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import tifffile
from PIL import Image

from tests.benchmarks.accuracy.unchanged import implant_disks, read_channels, score_implants
from tests.support.metrics import compute_auc, compute_f1, compute_kappa


def read_image(path):
    if ".nii" in path.suffixes:
        return np.asarray(nibabel.load(path).dataobj)
    return tifffile.imread(path) if path.suffix == ".tif" else np.array(Image.open(path).convert("L"))


def find_files(directory):
    """Return the files of a pair by their role, such as "before". The shortest name is not a sidecar's."""
    return {path.name.split(".")[0]: path for path in sorted(directory.iterdir(), reverse=True)}


def run_detect(files, options):
    """Return the report of `detect` on `files`."""
    command = [Path(sys.executable).with_name("brightcli"), "detect", files["before"], files["after"]]
    command += ["--json", *options, *(["--mask", files["mask"]] if "mask" in files else [])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def get_output_suffix(files):
    return ".nii" if ".nii" in files["before"].suffixes else ".tif"


def score_labeled_pair(files, output_directory, options):
    mask_path, map_path = (output_directory / f"{name}{get_output_suffix(files)}" for name in ("mask", "map"))
    run_detect(files, ["-o", mask_path, "--map", map_path, *options])
    truth = read_image(files["truth"])
    is_labeled = (truth == 0) | (truth == 255)
    changed, flagged = truth[is_labeled] == 255, read_image(mask_path)[is_labeled] > 0
    scores = -np.nan_to_num(read_image(map_path)[is_labeled], nan=1)
    return {
        "kappa": compute_kappa(changed, flagged),
        "F1": compute_f1(changed, flagged),
        "AUC": compute_auc(changed, scores),
    }


def score_unchanged_pair(files, output_directory, options):
    report = run_detect(files, ["-o", output_directory / f"unchanged{get_output_suffix(files)}", *options])
    percent = 100 * report["flagged_pixels"] / report["valid_pixels"]
    scores = {"flagged %": percent, "at most 0.05%": percent <= 0.05, "over 0.5%": percent > 0.5}
    before, after = read_channels(files["before"]), read_channels(files["after"])
    if before.shape != after.shape or after.shape[1] > 1 or "mask" in files:
        return scores
    implanted, disks = implant_disks(before[:, 0], after[:, 0])
    paths = {name: output_directory / f"{name}.tif" for name in ("before", "after")}
    for path, image in zip(paths.values(), (before[:, 0], implanted), strict=True):
        tifffile.imwrite(path, image, ome=True, photometric="minisblack", metadata={"axes": "CYX"})
    mask_path = output_directory / "implanted.tif"
    report = run_detect(paths, ["-o", mask_path, *options])
    return scores | score_implants(read_image(mask_path) > 0, report, disks)


def score_directory(directory, required_role, score_pair, options):
    """Return the scores of each subdirectory that has a file of `required_role`, by its name."""
    rows = {}
    for pair_directory in sorted({path.parent for path in directory.glob(f"*/{required_role}.*")}):
        with tempfile.TemporaryDirectory() as output_directory:
            rows[pair_directory.name] = score_pair(
                find_files(pair_directory), Path(output_directory), options
            )
    if not rows:
        sys.exit(f"{directory} contains no subdirectory with a file {required_role}.*")
    return rows


def read_baselines(path):
    if not path.exists():
        return {}
    with path.open(newline="", encoding="utf-8") as file:
        rows = {
            row.pop("pair"): {name: float(value) for name, value in row.items() if value}
            for row in csv.DictReader(file)
        }
    return {pair: row | {"best baseline": max(row.values())} for pair, row in rows.items() if row}


def compute_means(rows):
    """Return the mean of each column over the `rows` that have it."""
    columns = dict.fromkeys(name for row in rows for name in row)
    return {name: np.mean([row[name] for row in rows if name in row]) for name in columns}


def print_tables(rows):
    """Print Markdown tables of the pairs and of their families, each with its mean."""
    families = {}
    for pair, row in rows.items():
        families.setdefault(pair.split("_")[0], []).append(row)
    family_rows = {f"{name} ({len(members)})": compute_means(members) for name, members in families.items()}
    for title, table in (("pair", rows), ("family (pairs)", family_rows)):
        means = compute_means(table.values())
        print(f"| {title} | {' | '.join(means)} |\n|---|{'---|' * len(means)}")
        for label, row in (*table.items(), ("mean", means)):
            print(f"| {label} | {' | '.join(f'{row[name]:.3f}' if name in row else '' for name in means)} |")
        print()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--pairs", type=Path)
    parser.add_argument("--unchanged", type=Path)
    arguments, options = parser.parse_known_args()
    if not arguments.pairs and not arguments.unchanged:
        parser.error("specify --pairs, --unchanged or both")
    if arguments.pairs:
        baselines = read_baselines(arguments.pairs / "baselines.csv")
        rows = score_directory(arguments.pairs, "truth", score_labeled_pair, options)
        print_tables({pair: row | baselines.get(pair, {}) for pair, row in rows.items()})
    if arguments.unchanged:
        print_tables(score_directory(arguments.unchanged, "before", score_unchanged_pair, options))


if __name__ == "__main__":
    main()
