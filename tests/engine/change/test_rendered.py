"""Noise-free images, in which exactly the edited pixels are flagged."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from brightcli import detect, subtract, threshold
from tests.support.changes import create_square_mask, generate_arrays

COLORS = {"page": (255, 255, 255), "header": (40, 60, 120), "button": (30, 90, 220), "text": (0, 0, 0)}


def render_page(**colors):
    colors = COLORS | colors
    image = np.full((120, 160, 3), colors["page"], np.uint8)
    image[:20] = colors["header"]
    image[90:110, 20:70] = colors["button"]
    image[30:80][np.random.default_rng(0).random((50, 160)) < 0.2] = colors["text"]
    return image


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "colors",
    [{"button": (220, 40, 30)}, {"button": (30, 90, 221)}, {"header": (120, 60, 40)}, {"text": (200, 0, 0)}],
    ids=str,
)
def test_recolored_element_is_flagged_exactly(colors, order):
    pair = (render_page(), render_page(**colors))[::order]
    expected = (pair[0] != pair[1]).any(axis=-1)
    result = detect(*pair, channel_axis=-1)
    np.testing.assert_array_equal(result.mask, expected)
    assert result.changed_pixels_interval == (expected.sum(), expected.sum())
    np.testing.assert_array_equal(threshold(subtract(*pair, channel_axis=-1)).mask, expected)


@pytest.mark.parametrize(("level", "flagged_count"), [(200, 0), (90, 48 * 48)])
def test_two_constant_images_differ_nowhere_or_everywhere(level, flagged_count):
    before = np.full((48, 48), 200, np.uint8)
    assert detect(before, np.full_like(before, level)).flagged_pixels == flagged_count


@pytest.mark.parametrize("order", [1, -1])
def test_square_on_constant_image_is_flagged_exactly(order):
    truth = create_square_mask(48, 10, 6)
    pair = np.full(truth.shape, 255, np.uint8), np.uint8(255 - 200 * truth)
    np.testing.assert_array_equal(detect(*pair[::order]).mask, truth)


@pytest.mark.parametrize("is_rendered", [True, False])
def test_change_of_opacity_is_flagged(brightcli, is_rendered):
    images = [render_page()] * 2 if is_rendered else np.moveaxis(generate_arrays("color", side=96)[:2], 1, -1)
    truth = np.zeros(images[0].shape[:2], bool)
    truth[5:25, 30:60] = True
    for name, image, step in zip(("a.png", "b.png"), images, (0, 60), strict=True):
        Image.fromarray(np.dstack([image, np.uint8(255 - step * truth)])).save(name)
    assert brightcli("detect a.png b.png -o m.tif --fail-regions 0").status == 1
    np.testing.assert_array_equal(tifffile.imread("m.tif") > 0, truth)
