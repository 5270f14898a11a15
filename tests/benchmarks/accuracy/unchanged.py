"""False positives on a pair in which nothing changed, and the recovery of disks implanted in it."""

import numpy as np
from scipy import ndimage

from brightcli.blocks import collect_blocks
from brightcli.formats import open_image

DISK_RADII = (3, 4, 5, 6, 8, 10, 12, 14, 16)
# The step of a disk, in local standard deviations of the pair's difference.
DISK_SIGMAS = 8
NOISE_WINDOW_SIDE = 33


def read_channels(path):
    """Return the first frame of an image file as [C, Z, Y, X]."""
    with open_image(path) as image:
        return collect_blocks(image.frames[0]).data


def implant_disks(before, after, seed=0):
    """Return `after` [C, Y, X] with a disk in each cell of a 3 x 3 grid, and the disks' masks [9, Y, X].

    Each disk steps toward the middle of its channel's range, so that clipping does not hide it.
    """
    rng = np.random.default_rng(seed)
    cell_shape = np.array(after.shape[1:]) / 3
    centers = ((np.array(list(np.ndindex(3, 3))) + rng.uniform(0.35, 0.65, (9, 2))) * cell_shape).astype(int)
    radii = np.minimum(rng.permutation(DISK_RADII), cell_shape.min() / 4)
    rows, columns = np.indices(after.shape[1:], sparse=True)
    disks = np.array([np.hypot(rows - y, columns - x) for y, x in centers]) <= radii[:, None, None]
    is_integer = after.dtype.kind != "f"
    implanted = after.astype(float)
    for source, target in zip(before.astype(float), implanted, strict=True):
        design = np.stack([source.ravel(), np.ones(source.size)], axis=1)
        gain, offset = np.linalg.lstsq(design, target.ravel())[0]
        variances = ndimage.uniform_filter(np.square(target - gain * source - offset), NOISE_WINDOW_SIDE)
        midrange = (target.min() + target.max()) / 2
        for disk, (y, x) in zip(disks, centers, strict=True):
            # The noise of an integer image counts as at least one quantization step.
            step = DISK_SIGMAS * np.sqrt(max(variances[y, x], is_integer))
            target[disk] += step if target[disk].mean() < midrange else -step
    if is_integer:
        implanted = implanted.round().clip(np.iinfo(after.dtype).min, np.iinfo(after.dtype).max)
    return implanted.astype(after.dtype), disks


def score_implants(mask, report, disks):
    """Return the fraction of `disks` that are at least half flagged, and the areas over their true area."""
    true_count = int(disks.sum())
    scores = {
        "disk recall": np.mean([mask[disk].mean() >= 0.5 for disk in disks]),
        "flagged / true": report["flagged_pixels"] / true_count,
    }
    if report["changed_pixels"] is not None:
        low, high = report["changed_pixels_interval"]
        scores["estimated / true"] = report["changed_pixels"] / true_count
        scores["interval covers"] = low <= true_count <= high
    return scores
