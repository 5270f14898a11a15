"""Print the calibration tables, as Markdown: `python -m tests.benchmarks.calibration`."""

import argparse
import warnings

import numpy as np

from brightcli import fuse, threshold
from tests.benchmarks.calibration.measurements import (
    RATIO_BOUNDS,
    SIGNIFICANCE_LEVELS,
    compute_false_positive_ratios,
    compute_null_maps,
    detect,
    has_empty_mask,
    measure_volume_error,
    subtract,
)
from tests.support.pairs import CONDITIONS, make_pair

CHANGED_FRACTIONS = (0.02, 0.10, 0.25)
MAX_VOLUME_ERRORS = {"8 sigma": 0.05, "8 sigma, cross": 0.10, "8 sigma, 5 x 5": 0.10, "3 sigma": 0.15}
MIN_SUCCESS_RATE = 0.9


def format_cell(text, meets_target):
    return text if meets_target else f"**{text}**"


def format_success_count(successes):
    return format_cell(f"{sum(successes)}/{len(successes)}", np.mean(successes) >= MIN_SUCCESS_RATE)


def measure_uniformity(condition, seeds):
    """No change. False positive rate divided by the significance level: the range over maps and seeds."""
    ratios, is_empty = [], {"empty mask": [], "after fuse": [], "by detect": []}
    for seed in seeds:
        maps = compute_null_maps(condition, seed)
        ratios.append([compute_false_positive_ratios(null_map) for null_map in maps.values()])
        is_empty["empty mask"].append(has_empty_mask(maps["subtract"]))
        is_empty["after fuse"].append(has_empty_mask(maps["cross"]))
        is_empty["by detect"].append(not detect(*make_pair(condition, seed)[:2]).mask.any())
    row = {}
    for command, map_slice in (("subtract", np.s_[:3]), ("fuse", np.s_[3:])):
        for index, (level, (lower, upper)) in enumerate(zip(SIGNIFICANCE_LEVELS, RATIO_BOUNDS, strict=True)):
            level_ratios = np.array(ratios)[:, map_slice, index]
            minimum, maximum = level_ratios.min(), level_ratios.max()
            meets_target = lower <= minimum and maximum <= upper
            row[f"{command} at {level}"] = format_cell(f"{minimum:.2f} to {maximum:.2f}", meets_target)
    return row | {name: format_success_count(successes) for name, successes in is_empty.items()}


def measure_volumes(condition, seeds):
    """Patches over 2%, 10% and 25%. Error of changed_pixels: the median and the worst over all runs."""
    runs = {name: [] for name in MAX_VOLUME_ERRORS}
    for seed in seeds:
        for changed_fraction in CHANGED_FRACTIONS:
            before, after, truth = make_pair(condition, seed, changed_fraction)
            pixel_map = subtract(before, after)
            runs["8 sigma"].append(measure_volume_error(pixel_map, truth))
            runs["8 sigma, cross"].append(measure_volume_error(fuse(pixel_map), truth))
            runs["8 sigma, 5 x 5"].append(measure_volume_error(fuse(pixel_map, window=5), truth))
            if not condition.noise_blur_sigma and not condition.jpeg_quality:
                before, after, truth = make_pair(condition, seed, changed_fraction, sigmas=3)
                runs["3 sigma"].append(measure_volume_error(subtract(before, after), truth))
    row = dict.fromkeys(runs, "")
    for name, results in runs.items():
        if errors := [error for error, _ in results]:
            worst_error = max(errors, key=abs)
            meets_target = abs(worst_error) <= MAX_VOLUME_ERRORS[name]
            row[name] = format_cell(f"{np.median(errors):+.1%}, {worst_error:+.1%}", meets_target)
    coverage = [is_covered for results in runs.values() for _, is_covered in results]
    return row | {"interval coverage": format_success_count(coverage)}


def select_defect_center(scene):
    """Return the index of a central pixel at the lower quartile of intensity, where no change is clipped."""
    central_slices = tuple(slice(size * 2 // 5, size * 3 // 5) for size in scene.shape)
    patch = scene[central_slices]
    offsets = np.unravel_index(np.argsort(patch, axis=None)[patch.size // 4], patch.shape)
    return tuple(axis.start + offset for axis, offset in zip(central_slices, offsets, strict=True))


def measure_defects(condition, seeds):
    """One square of 10 sigma. Runs in which the default mask contains its center."""
    row = {}
    for side, changed_image in ((3, "after"), (3, "before"), (40, "before")):
        threshold_hits, detect_hits = [], []
        for seed in seeds:
            scene = make_pair(condition, seed)[0][0].squeeze()
            center = select_defect_center(scene)
            truth = np.zeros(scene.shape, bool)
            truth[tuple(slice(max(index - side // 2, 0), index + (side + 1) // 2) for index in center)] = True
            before, after, _ = make_pair(condition, seed, sigmas=10, truth=truth, changed_image=changed_image)
            threshold_hits.append(threshold(subtract(before, after)).mask.squeeze()[center])
            detect_hits.append(detect(before, after).mask.squeeze()[center])
        cell = f"{format_success_count(threshold_hits)}, detect {format_success_count(detect_hits)}"
        row[f"{side} x {side} in {changed_image.upper()}"] = cell
    return row


TABLES = {"uniformity": measure_uniformity, "volumes": measure_volumes, "defects": measure_defects}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conditions", nargs="*", default=list(CONDITIONS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", choices=TABLES)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # they would interrupt the tables
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for measure_row in [TABLES[arguments.only]] if arguments.only else TABLES.values():
        print(f"\n{measure_row.__doc__} Bold misses its target.\n")
        for index, name in enumerate(arguments.conditions):
            row = {"condition": name} | measure_row(CONDITIONS[name], seeds)
            if index == 0:
                print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
            print(f"| {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
