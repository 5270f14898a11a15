import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "sample_data"


def load_image(path):
    return (tifffile.imread(path) if path.suffix == ".tif" else np.asarray(Image.open(path))).astype(float)


def list_images(directory):
    return sorted(
        path.relative_to(directory) for path in directory.rglob("*") if path.suffix in (".tif", ".png")
    )


def test_script_reproduces_committed_files(tmp_path):
    subprocess.run([sys.executable, SAMPLE_DIRECTORY / "draw.py", tmp_path], check=True)
    assert list_images(tmp_path) == list_images(SAMPLE_DIRECTORY)
    assert sum((SAMPLE_DIRECTORY / name).stat().st_size for name in list_images(SAMPLE_DIRECTORY)) < 1_950_000
    assert (tmp_path / "truth.json").read_text() == (SAMPLE_DIRECTORY / "truth.json").read_text()
    for name in list_images(SAMPLE_DIRECTORY):
        # Another NumPy version may generate different noise, but the scene is the same.
        assert (
            np.corrcoef(load_image(tmp_path / name).ravel(), load_image(SAMPLE_DIRECTORY / name).ravel())[
                0, 1
            ]
            > 0.99
        )


@pytest.mark.parametrize(
    ("key", "before", "after", "truth"),
    [
        ("cells", "cells_before.tif", "cells_after.tif", "cells_truth.png"),
        ("fields", "fields_before.png", "fields_after.png", "fields_truth.png"),
        ("head", "head_before.tif", "head_after.tif", "head_truth.tif"),
        ("boards", "board_template.png", "boards/board_3.png", "board_3_truth.png"),
    ],
)
def test_pair_follows_one_curve_outside_ground_truth_mask(key, before, after, truth):
    changed = load_image(SAMPLE_DIRECTORY / truth).ravel() > 0
    assert changed.sum() == json.loads((SAMPLE_DIRECTORY / "truth.json").read_text())[key]["changed_pixels"]
    x, y = (load_image(SAMPLE_DIRECTORY / name).reshape(changed.size, -1)[:, -1] for name in (before, after))
    x, y = np.sqrt(x), np.sqrt(y)  # stabilizes the variance of photon noise
    residual = y - np.polynomial.Polynomial.fit(x[~changed], y[~changed], 6)(x)
    noise = residual[~changed].std()
    assert abs(residual[~changed]).max() < 7 * noise < np.median(abs(residual[changed]))
