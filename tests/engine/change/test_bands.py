"""Images of many bands, which are compared by their principal components."""

import numpy as np
import pytest

from brightcli import detect, subtract
from tests.support.changes import create_square_mask
from tests.support.pairs import generate_noise_field

BAND_COUNT, SIDE, NOISE = 60, 128, 5.0
TRUTH = create_square_mask(SIDE, 40, 20)


def generate_cubes(change, seed=0):
    """Return BEFORE and AFTER [C, Y, X]: mixtures of four spectra, with a gain and offset for each band."""
    rng = np.random.default_rng(seed)
    abundances = np.array([generate_noise_field(rng, (SIDE, SIDE), sigma) for sigma in (2, 3, 4, 6)])
    scene = 1000 + np.einsum("ck,kyx->cyx", rng.uniform(20, 80, (BAND_COUNT, 4)), abundances)
    gains, offsets = rng.uniform(0.8, 1.2, (BAND_COUNT, 1, 1)), rng.uniform(-50, 50, (BAND_COUNT, 1, 1))
    after = gains * scene + offsets + np.multiply.outer(change, TRUTH)
    return [np.float32(image + rng.normal(0, NOISE, scene.shape)) for image in (scene, after)]


@pytest.mark.parametrize("seed", range(3))
def test_unchanged_cubes_give_an_empty_mask_and_a_uniform_map(seed):
    pair = generate_cubes(np.zeros(BAND_COUNT), seed)
    assert detect(*pair, channel_axis=0).flagged_pixels == 0
    assert np.mean(subtract(*pair, channel_axis=0).map <= 0.01) == pytest.approx(0.01, rel=0.25)


@pytest.mark.parametrize(
    "change",
    [
        np.full(BAND_COUNT, 3 * NOISE),
        15 * NOISE * np.eye(BAND_COUNT)[17],
        4 * NOISE * np.sin(np.arange(BAND_COUNT)),
    ],
    ids=["all bands", "one band", "zero mean"],
)
def test_change_is_flagged_and_its_spectrum_is_recovered(change):
    result = detect(*generate_cubes(change), channel_axis=0, difference=True)
    assert np.count_nonzero(result.mask != TRUTH) < 0.15 * TRUTH.sum()
    np.testing.assert_allclose(result.difference[:, TRUTH].mean(axis=1), change, atol=0.1 * change.max() + 2)


@pytest.mark.parametrize(("tail", "is_flagged"), [("brighter", True), ("darker", False)])
def test_tail_selects_the_sign_of_the_band_mean(tail, is_flagged):
    pair = generate_cubes(np.full(BAND_COUNT, 4 * NOISE))
    assert detect(*pair, channel_axis=0, tail=tail).mask[TRUTH].mean() == pytest.approx(
        int(is_flagged), abs=0.05
    )
    assert (np.median(subtract(*pair, channel_axis=0, tail=tail).map[TRUTH]) < 1e-3) == is_flagged


def test_edit_of_one_value_in_a_copy_is_flagged_exactly():
    before = generate_cubes(np.zeros(BAND_COUNT))[0].astype(np.uint16)
    after = before.copy()
    after[31, 70, 90] += 1
    assert np.argwhere(detect(before, after, channel_axis=0).mask).tolist() == [[70, 90]]
