import io
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tifffile
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from brightcli.blocks import ArraySource, scan_blocks
from brightcli.engine.change.histogram import PValueHistogram
from brightcli.engine.labeling import find_regions
from brightcli.reports.figure_file import FigureFile
from brightcli.reports.figures import draw_detection, draw_map, draw_normalization, render_thumbnail
from brightcli.reports.figures.colors import NODATA_COLOR, OUTLINE_COLOR, P_VALUE_COLORMAP
from brightcli.reports.figures.view import find_peak_slices
from brightcli.spatial.resampling import resample_source
from tests.support.cli import run_in_subprocess

pytestmark = pytest.mark.filterwarnings("error")


def create_noise_image(shape, name="image"):
    return ArraySource(np.random.default_rng(0).normal(100, 10, shape), name=name)


def create_map(spatial_shape, *significant_indices):
    p_values = np.random.default_rng(1).uniform(0.01, 1, spatial_shape).astype(np.float32)
    for index in significant_indices:
        p_values[index] = 1e-20
    return ArraySource(p_values[None])


def create_detection(p_values):
    return SimpleNamespace(
        map=SimpleNamespace(source=p_values),
        level=0.001,
        changed_pixels_interval=None,
        valid_pixels=p_values.pixel_count,
        regions=find_regions(p_values, 0.001),
    )


def compute_histogram(p_values):
    histogram = PValueHistogram()
    scan_blocks(p_values, histogram)
    return histogram


def record_figure(path, function, *arguments):
    """Call `function`, check that it wrote a PNG to `path`, and return the matplotlib figure."""
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as savefig:
        function(*arguments)
    with Image.open(path) as image:
        assert image.format == "PNG"
    return savefig.call_args.args[0]


@pytest.fixture
def draw_figure(tmp_path):
    path = tmp_path / "figure.part"
    return lambda function, *arguments: record_figure(path, function, FigureFile(path), *arguments)


@pytest.fixture
def run_with_figure(brightcli):
    def run_command(command_line):
        assert brightcli(f"{command_line} --figure figure.png").status == 0

    return lambda command_line: record_figure("figure.png", run_command, command_line)


def list_texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def get_panel(figure, title_prefix):
    return next(axes for axes in figure.axes if axes.get_title().startswith(title_prefix))


def get_panel_rgb(figure, title_prefix):
    return np.asarray(get_panel(figure, title_prefix).images[0].get_array(), int)


def decode_png(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def find_color(rgb, color):
    return (rgb == color).all(axis=-1)


def test_regions_are_outlined_on_pixel_edges_and_labeled_by_size(draw_figure):
    p_values = create_map((1, 60, 80), np.s_[0, 10:14, 5:9], np.s_[0, 30:50, 40:70])
    pair = create_noise_image((3, 1, 60, 80)), create_noise_image((1, 1, 60, 80))
    figure = draw_figure(draw_detection, create_detection(p_values), pair)
    axes = get_panel(figure, "after")
    corners = {tuple(point) for point in axes.lines[0].get_xydata() if np.isfinite(point).all()}
    assert corners == {(5, 10), (9, 10), (5, 14), (9, 14), (40, 30), (70, 30), (40, 50), (70, 50)}
    assert {text.get_text(): text.xy[1] for text in axes.texts} == {"1": 30, "2": 10}
    assert {"2 regions: 616 pixels, 12.8% of those compared", "region 2: 16 pixels"} <= set(
        list_texts(figure)
    )


def test_single_pixel_region_survives_downsampling(draw_figure):
    p_values = create_map((1, 2000, 3000), np.s_[0, 1500, 700])
    detection = create_detection(p_values)
    (label,) = get_panel(draw_figure(draw_detection, detection, None), "mask").texts
    assert label.xy == pytest.approx((700, 1500), abs=5)
    map_thumbnail = decode_png(render_thumbnail(p_values, is_map=True, size=150))
    assert np.argwhere(find_color(map_thumbnail, P_VALUE_COLORMAP[-1])).tolist() == [[75, 35]]
    outlined_thumbnail = decode_png(render_thumbnail(p_values, detection.regions.mask, size=150))
    assert np.argwhere(find_color(outlined_thumbnail, OUTLINE_COLOR)).mean(axis=0).tolist() == [75, 35]


def test_volume_figure_shows_the_peak_slice_of_each_region(draw_figure):
    p_values = create_map((12, 30, 30), np.s_[2:7, :9, :9], np.s_[4, :12, :12], np.s_[10, 20:22, 20:22])
    pair = (create_noise_image((1, 12, 30, 30)),) * 2
    figure = draw_figure(draw_detection, create_detection(p_values), pair)
    titles = [text for text in list_texts(figure) if text.startswith("after")]
    assert titles == ["after: image, z = 4", "after: image, z = 10"]


def test_empty_mask_selects_the_central_slice():
    assert find_peak_slices(ArraySource(np.zeros((1, 12, 30, 30), np.uint8)), 3) == [6]


def test_invalid_border_of_the_after_image_has_the_nodata_color(draw_figure):
    detection = create_detection(create_map((1, 20, 20)))
    before = create_noise_image((1, 1, 20, 20))
    after = resample_source(before, (1, 20, 20), np.array([[1, 0, -3], [0, 1, 0], [0, 0, 1]]))
    figure = draw_figure(draw_detection, detection, (before, after))
    is_nodata = find_color(get_panel_rgb(figure, "after"), NODATA_COLOR)
    assert is_nodata.sum(axis=0).tolist() == [20] * 3 + [0] * 17
    assert "No pixel is flagged" in list_texts(figure)


def test_file_names_are_escaped_and_not_parsed_as_mathtext(draw_figure):
    names = "in/$\\bad{x$.tif", "図\x1b\udcff.tif"
    p_values = create_map((1, 20, 20))
    pair = tuple(create_noise_image((1, 1, 20, 20), name) for name in names)
    figure = draw_figure(draw_map, p_values, compute_histogram(p_values), pair)
    assert {"before: $\\bad{x$.tif", "after: 図\\x1b\\udcff.tif"} <= set(list_texts(figure))


def test_histogram_is_a_density(draw_figure):
    values = np.r_[np.full(1000, 1e-9), np.linspace(0, 1, 3001)[1:]].astype(np.float32)
    p_values = ArraySource(values.reshape(1, 1, 50, 80))
    figure = draw_figure(draw_map, p_values, compute_histogram(p_values), None)
    densities = [bar.get_height() for bar in get_panel(figure, "histogram").patches]
    assert densities == pytest.approx([5.75] + [0.75] * 19, abs=0.02)


def test_each_channel_is_plotted_with_its_gain_and_offset(draw_figure):
    data = np.random.default_rng(0).normal(100, 10, (2, 1, 30, 30))
    reference = ArraySource(data * np.reshape([2, 0.5], (2, 1, 1, 1)) - 7)
    figure = draw_figure(draw_normalization, reference, ArraySource(data), reference, [2, 0.5], [-7, -7])
    x, y = get_panel(figure, "channel 1 before").lines[0].get_data()
    assert y == pytest.approx(0.5 * x - 7)
    assert "2 · image - 7" in list_texts(figure)


def test_residual_is_red_where_brighter_blue_where_darker_and_white_elsewhere(draw_figure):
    data = np.random.default_rng(0).normal(100, 10, (2, 1, 30, 30))
    result = data.copy()
    result[0, 0, :5], result[1, 0, -5:] = data[0, 0, :5] + 20, data[1, 0, -5:] - 20
    sources = map(ArraySource, (data, result, result))
    figure = draw_figure(draw_normalization, *sources, [1, 1], [0, 0])
    rgb = get_panel(figure, "result - reference").images[0].get_array()
    assert (rgb[0, 0].argmax(), rgb[-1, 0].argmax()) == (0, 2)
    assert rgb[15].min() > 240


@pytest.mark.parametrize(
    "data",
    [
        np.zeros((1, 1, 1, 1), np.uint8),
        np.full((2, 3, 2, 900), np.nan, np.float32),
        np.resize(np.array([-3.4e38, 1, 3.4e38], np.float32), (5, 1, 1400, 3)),
    ],
    ids=["one pixel", "only nodata", "extreme values"],
)
def test_degenerate_images_are_drawn_without_warnings(draw_figure, data):
    image, p_values = ArraySource(data), create_map(data.shape[1:], np.s_[0, 0])
    pair, ones = (image, image), [1.0] * len(data)
    assert get_panel(draw_figure(draw_normalization, image, image, image, ones, ones), "result").images
    assert get_panel(draw_figure(draw_map, p_values, compute_histogram(p_values), pair), "after").images
    assert get_panel(draw_figure(draw_detection, create_detection(p_values), pair), "after").lines
    assert max(decode_png(render_thumbnail(image)).shape) <= 192


def test_thumbnail_preserves_8_bit_rgb():
    data = np.random.default_rng(0).integers(50, 200, (3, 1, 20, 30), np.uint8)
    assert np.array_equal(decode_png(render_thumbnail(ArraySource(data))), np.moveaxis(data[:, 0], 0, -1))


def test_thumbnail_outlines_a_full_mask_along_the_image_border():
    mask = ArraySource(np.ones((1, 1, 5, 6), np.uint8))
    thumbnail = decode_png(render_thumbnail(create_noise_image(mask.shape), mask))
    expected = np.pad(np.zeros((3, 4), bool), 1, constant_values=True)
    assert np.array_equal(find_color(thumbnail, OUTLINE_COLOR), expected)


def test_thumbnail_does_not_import_matplotlib():
    script = (
        "import sys, numpy; from brightcli.blocks import ArraySource;"
        "from brightcli.reports.figures import render_thumbnail;"
        "image = ArraySource(numpy.ones((1, 1, 9, 9))); render_thumbnail(image, image);"
        "sys.exit('matplotlib' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.fixture
def changed_square(brightcli):
    """Write before.tif and after.tif, and return the mask of the square that is brighter in the latter."""
    rng = np.random.default_rng(0)
    y, x = np.indices((64, 80))
    scene = 2000 + 1500 * np.sin(x / 7) * np.cos(y / 9)
    mask = (y >= 20) & (y < 28) & (x >= 30) & (x < 38)
    for name, image in (("before.tif", scene), ("after.tif", scene / 2 + 900 * mask)):
        tifffile.imwrite(name, (image + rng.normal(0, 10, mask.shape)).astype(np.uint16))
    return mask


def test_subtract_figure_shows_the_inputs_and_the_significant_pixels(run_with_figure, changed_square):
    figure = run_with_figure("subtract before.tif after.tif -o map.tif")
    for role in ("before", "after"):
        displayed = get_panel_rgb(figure, f"{role}: {role}.tif")[..., 0]
        assert np.corrcoef(displayed.ravel(), tifffile.imread(f"{role}.tif").ravel())[0, 1] > 0.99
    is_darkest = find_color(get_panel_rgb(figure, "p-value"), P_VALUE_COLORMAP[-1])
    assert np.array_equal(is_darkest, tifffile.imread("map.tif") <= 1e-6)
    assert is_darkest[changed_square].mean() > 0.9


@pytest.mark.usefixtures("changed_square")
def test_detect_figure_outlines_the_changed_square_in_the_png(run_with_figure):
    figure = run_with_figure("detect before.tif after.tif -o mask.tif --min-size 9")
    axes = get_panel(figure, "after")
    corners = axes.lines[0].get_xydata()
    assert np.nanmin(corners, axis=0) == pytest.approx((30, 20), abs=1)
    assert np.nanmax(corners, axis=0) == pytest.approx((38, 28), abs=1)
    with Image.open("figure.png") as image:
        assert find_color(np.asarray(image.convert("RGB")), OUTLINE_COLOR).any()


@pytest.fixture
def normalization_inputs(brightcli):
    """Write reference.tif, which is 2 * image.tif + 100, and stack.tif, which has both as time points."""
    y, x = np.indices((64, 64))
    image = np.rint(500 + 300 * np.sin(x / 7) * np.cos(y / 9)).astype(np.uint16)
    tifffile.imwrite("image.tif", image)
    tifffile.imwrite("reference.tif", 2 * image + 100)
    tifffile.imwrite("stack.tif", np.stack([2 * image + 100, image]), photometric="minisblack")


@pytest.mark.usefixtures("normalization_inputs")
@pytest.mark.parametrize(
    "arguments",
    [
        "reference.tif image.tif -o result.tif",
        "--per-frame stack.tif -o result.tif",
        "--joint reference.tif image.tif -o results",
    ],
)
def test_normalize_figure_shows_a_result_that_matches_the_reference(run_with_figure, arguments):
    figure = run_with_figure(f"normalize {arguments}")
    image, result, reference = (get_panel_rgb(figure, title) for title in ("image", "result", "reference"))
    assert np.abs(result - reference).max() <= 1
    assert np.abs(image - reference).mean() > 20


@pytest.mark.usefixtures("normalization_inputs")
def test_applied_fit_figure_shows_both_images_in_the_display_range_of_the_result(brightcli, run_with_figure):
    assert brightcli("normalize reference.tif image.tif -o fitted.tif").status == 0
    figure = run_with_figure("normalize --apply fitted.tif.json image.tif -o result.tif")
    reference = tifffile.imread("reference.tif")
    low, high = np.quantile(reference, (0.001, 0.999))
    for title, values in (("result", reference), ("image", tifffile.imread("image.tif"))):
        expected = 255 * np.clip((values - low) / (high - low), 0, 1)
        assert np.abs(get_panel_rgb(figure, title)[..., 0] - expected).max() <= 1


def test_scattergram_includes_a_single_extreme_pixel(draw_figure):
    before = np.random.default_rng(0).normal(100, 10, (1, 1, 700, 900))
    after = before.copy()
    after[0, 0, 333, 444] = 1000
    p_values = create_map((1, 700, 900), np.s_[0, 333, 444])
    pair = ArraySource(before), ArraySource(after)
    axes = get_panel(draw_figure(draw_map, p_values, compute_histogram(p_values), pair), "scattergram")
    ((x, y),) = axes.lines[0].get_xydata()
    assert (x, y) == pytest.approx((before[0, 0, 333, 444], 1000), rel=0.01)
    assert axes.get_ylim()[1] > 1000
    assert np.nansum(np.exp(axes.images[0].get_array())) == pytest.approx(before.size)


def test_volume_curve_has_the_counts_of_the_map_in_physical_units(run_with_figure):
    p_values = (1 - np.random.default_rng(0).random((64, 80))).astype(np.float32)
    p_values[20:30, 30:40] = 1e-5
    tifffile.imwrite("p.tif", p_values)
    figure = run_with_figure("threshold p.tif --level 0.001 --level 0.02 --pixel-size 2mm")
    axes = get_panel(figure, "volume against level")
    exponents, volumes = axes.lines[0].get_data()
    assert list(volumes) == [4 * np.count_nonzero(p_values <= 10 ** float(value)) for value in exponents]
    assert 10 ** np.take(exponents, axes.lines[0].get_markevery()) == pytest.approx([0.001, 0.02])
    assert axes.get_ylabel() == "volume (mm2)"


@pytest.mark.parametrize(("suffix", "signature"), [("svg", b"<?xml"), ("PDF", b"%PDF")])
def test_vector_figure_is_deterministic_and_has_no_host_data(brightcli, tmp_path, suffix, signature):
    line = f"detect {tmp_path}/a.tif {tmp_path}/b.tif -o m.tif --figure"
    assert brightcli(f"{line} first.{suffix}").status == 0
    assert run_in_subprocess(f"{line} second.{suffix}").status == 0
    content = (tmp_path / f"first.{suffix}").read_bytes()
    assert content.startswith(signature)
    assert content == (tmp_path / f"second.{suffix}").read_bytes()
    for text in (str(tmp_path), "Matplotlib v", "CreationDate", "dc:date"):
        assert text.encode() not in content
