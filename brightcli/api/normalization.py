"""Brightness normalization of arrays."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from brightcli.api.arrays import ArrayLayout
from brightcli.api.messages import issue_warnings
from brightcli.api.results import Coefficients, JointResult, NormalizeResult, Result
from brightcli.blocks import Array, BlockCollector, Box, Source, collect_blocks
from brightcli.engine.normalization.frames import fit_frames
from brightcli.engine.normalization.joint import fit_joint
from brightcli.engine.normalization.latent import compute_latent_image
from brightcli.engine.normalization.registered import fit_registered_pair
from brightcli.engine.normalization.result import ImageFit
from brightcli.engine.normalization.settings import Method, NormalizeSettings, OutputType
from brightcli.engine.normalization.transform import apply_fits, compute_difference
from brightcli.errors import Parameter, ShapeMismatchError, require
from brightcli.reports.fits import FitSettingsRecord
from brightcli.reports.stored_fits import StoredFits
from brightcli.settings import TransformKind

type Weights = ArrayLike | Literal["reference"] | None


def normalize(
    reference: ArrayLike,
    image: ArrayLike,
    *,
    channel_axis: int | None = None,
    mask: ArrayLike | None = None,
    method: Method = "ols",
    weights: Weights = None,
    ignore_below: float | None = None,
    ignore_above: float | None = None,
    local: float | None = None,
    align: bool = False,
    transform: TransformKind | None = None,
    bayer_pattern: str | None = None,
    paper: bool = False,
    dtype: DTypeLike | None = None,
    difference: bool = False,
) -> NormalizeResult:
    """Match `image` to the brightness of `reference`, as `a * image + b` in each channel.

    With `method="ols"`, a = cov(reference, image) / var(image) and b = mean(reference) - a mean(image).

    Args:
        reference: An image (y, x) or a volume (z, y, x). NaN, infinite and masked values are invalid.
        image: The image to transform, with the shape of `reference`.
        channel_axis: The axis of the channels, if the arrays have one.
        mask: Nonzero where pixels are fitted. Every valid pixel is transformed.
        method: "ols", "robust", "orthogonal", "irmad", "contrast" or "moments".
        weights: A weight for each pixel, or "reference" for the values of `reference`.
        ignore_below: Pixels where `reference` is lower are excluded from the fit.
        ignore_above: Pixels where `reference` is higher are excluded from the fit.
        local: Let the gain and offset vary smoothly over about this many pixels.
        align: Register `reference` to `image` by content, for the fit only. Their shapes may then differ.
        transform: The most general registration allowed: "shift", "rigid", "affine" or "perspective".
        bayer_pattern: For a Bayer mosaic, the colors of its first 2 x 2 pixels in row-major order, such as
            "RGGB". Each color gets a line.
        paper: Use the published algorithm, which includes saturated pixels in the fit.
        dtype: The output type; by default that of `reference`. Values are clipped to its range, with a
            `ClippingWarning` if over 1% are, and rounded if it is an integer type.
        difference: Whether to compute the result's `difference`.

    Raises:
        BrightcliError: A parameter is invalid, the shapes differ, or the images are constant or unrelated.
    """
    layout = ArrayLayout.from_arrays(reference, image, channel_axis=channel_axis)
    settings = NormalizeSettings(
        method=method,
        paper=paper,
        ignore_below=ignore_below,
        ignore_above=ignore_above,
        local=local,
        align=align,
        transform=transform,
        bayer_pattern=bayer_pattern,
    )
    settings, weight_source = _resolve_weights(settings, weights, layout)
    reference_source, source = layout.to_source(reference, "reference"), layout.to_source(image, "image")
    output_dtype = _resolve_dtype(dtype, reference_source)
    mask_source = layout.to_mask_source(mask, "mask")
    fit, reference_source, applied_transform = fit_registered_pair(
        reference_source, source, settings, mask=mask_source, weights=weight_source
    )
    result = _create_result(
        [source], [fit], settings, output_dtype, layout, masked=np.ma.isMaskedArray(image)
    )
    result = replace(result, transform=applied_transform)
    return _add_difference(result, [source], [fit], reference_source, layout) if difference else result


def normalize_frames(
    frames: Sequence[ArrayLike] | ArrayLike,
    *,
    reference_frame: int | None = None,
    channel_axis: int | None = None,
    mask: ArrayLike | None = None,
    method: Method | None = None,
    weights: Weights = None,
    ignore_below: float | None = None,
    ignore_above: float | None = None,
    bayer_pattern: str | None = None,
    paper: bool = False,
    dtype: DTypeLike | None = None,
    difference: bool = False,
) -> NormalizeResult:
    """Match each frame of a series to the brightness of one of them, as in bleaching correction.

    The parameters not listed are those of `normalize`. `channel_axis`, `mask` and `weights` refer to one
    frame. A blank frame is left unchanged, with a warning.

    Args:
        frames: Two or more frames along the first axis.
        reference_frame: The index of the frame to match; by default the first with adequate contrast.
        method: By default "contrast", which tolerates noise, outliers and moving content.

    Raises:
        BrightcliError: A parameter is invalid, the reference frame is blank, or a frame cannot be fitted.
    """
    stack = _convert_frames(frames)
    require(
        stack.ndim > 2 and len(stack) > 1,
        f"expected several frames along the first axis, got shape {stack.shape}",
    )
    layout = ArrayLayout.from_arrays(stack[0], channel_axis=channel_axis)
    settings = NormalizeSettings(
        mode="per-frame",
        method=method,
        paper=paper,
        ignore_below=ignore_below,
        ignore_above=ignore_above,
        bayer_pattern=bayer_pattern,
    )
    settings, weight_source = _resolve_weights(settings, weights, layout)
    sources = [layout.to_source(frame, "frames") for frame in stack]
    mask_source = layout.to_mask_source(mask, "mask")
    output_dtype = _resolve_dtype(dtype, sources[0])
    fits, reference_frame, blank_frames = fit_frames(
        sources,
        reference_frame,
        settings,
        mask=[mask_source] if mask_source else None,
        weights=[weight_source] if weight_source else None,
    )
    result = _create_result(sources, fits, settings, output_dtype, layout, masked=np.ma.isMaskedArray(stack))
    result = replace(
        result, settings=replace(result.settings, reference_frame=reference_frame), blank_frames=blank_frames
    )
    return _add_difference(result, sources, fits, sources[reference_frame], layout) if difference else result


def normalize_joint(
    images: Sequence[ArrayLike],
    *,
    channel_axis: int | None = None,
    mask: ArrayLike | None = None,
    method: Literal["ols", "moments"] = "ols",
    weights: ArrayLike | None = None,
    ignore_below: float | None = None,
    ignore_above: float | None = None,
    bayer_pattern: str | None = None,
    dtype: DTypeLike | None = None,
) -> JointResult:
    """Match all `images` to one latent image, which has their median brightness and contrast.

    The parameters not listed are those of `normalize`.

    Args:
        images: Two or more images of one shape.
        dtype: The output type; by default the common type of `images`.

    Raises:
        BrightcliError: A parameter is invalid, the shapes differ, an image is constant, or the images
            are unrelated or do not overlap.
    """
    require(len(images) > 1, f"normalize_joint needs at least two images, got {len(images)}")
    layout = ArrayLayout.from_arrays(*images, channel_axis=channel_axis)
    settings = NormalizeSettings(
        mode="joint",
        method=method,
        ignore_below=ignore_below,
        ignore_above=ignore_above,
        bayer_pattern=bayer_pattern,
    )
    sources = [layout.to_source(image, f"images[{index}]") for index, image in enumerate(images)]
    openers = [_create_opener(source) for source in sources]
    output_dtype = _resolve_dtype(dtype, *sources)
    joint = fit_joint(
        openers,
        settings,
        mask=layout.to_mask_source(mask, "mask"),
        weights=layout.to_optional_source(weights, "weights"),
    )
    results = [
        _create_result([source], [fit], settings, output_dtype, layout, masked=np.ma.isMaskedArray(image))
        for source, fit, image in zip(sources, joint.fits, images, strict=True)
    ]
    image_warnings = [warning for result in results for warning in result.warnings]
    return JointResult(
        results=results,
        latent=layout.to_image(collect_blocks(compute_latent_image(openers, joint)), masked=False),
        outliers=joint.outliers,
        warnings=(*issue_warnings(joint.warnings), *image_warnings),
    )


def apply_coefficients(
    coefficients: NormalizeResult | JointResult | Mapping[str, Any] | str | PathLike[str],
    image: ArrayLike,
    *,
    name: str | int | None = None,
    channel_axis: int | None = None,
    dtype: DTypeLike | None = None,
) -> NormalizeResult:
    """Transform `image` by stored coefficients, without fitting.

    Args:
        coefficients: A result of the `normalize` functions, a report as a dictionary, or its path.
        image: An image or a volume. For the coefficients of a series, its frames along the first axis.
        name: Selects the image in a joint fit: its name in a report, or its index.
        channel_axis: The axis of the channels in one frame, if there is one.
        dtype: The output type; by default the stored one, or else that of `image`.

    Raises:
        BrightcliError: The coefficients are invalid or local, or have another channel or frame count.
    """
    if isinstance(coefficients, str | PathLike):
        stored = StoredFits.read(Path(coefficients))
    else:
        document = coefficients.to_dict() if isinstance(coefficients, Result) else coefficients
        stored = StoredFits(document, "coefficients")
    require(
        name is not None or not stored.is_joint,
        t"the coefficients are those of a joint fit; select an image with {Parameter('name')}",
    )
    fits, array = stored.select_fits(str(name)), _convert_frames(image)
    frames = array if len(fits) > 1 else [array]
    require(
        len(fits) == 1 or (array.ndim > 2 and len(array) == len(fits)),
        f"expected {len(fits)} frames along the first axis, like the coefficients, got shape {array.shape}",
    )
    layout = ArrayLayout.from_arrays(frames[0], channel_axis=channel_axis)
    sources = [layout.to_source(frame, "image") for frame in frames]
    output_dtype = _resolve_dtype(stored.dtype if dtype is None else dtype, sources[0])
    return _create_result(sources, fits, None, output_dtype, layout, masked=np.ma.isMaskedArray(array))


def _convert_frames(frames: Sequence[ArrayLike] | ArrayLike) -> Array:
    """Return `frames` as one array. Unlike `np.asanyarray`, this keeps the masks of a list's items."""
    if not isinstance(frames, list | tuple) or not frames:
        return np.asanyarray(frames)
    arrays = [np.asanyarray(frame) for frame in frames]
    for index, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ShapeMismatchError(
                f"frame {index} has shape {array.shape}, but frame 0 has {arrays[0].shape}"
            )
    return _stack_arrays(arrays)


def _create_opener(source: Source) -> Callable[[], nullcontext[Source]]:
    return lambda: nullcontext(source)


def _resolve_weights(
    settings: NormalizeSettings, weights: Weights, layout: ArrayLayout
) -> tuple[NormalizeSettings, Source | None]:
    if not isinstance(weights, str):
        return settings, layout.to_optional_source(weights, "weights")
    require(weights == "reference", f'weights must be an array or "reference", got {weights!r}')
    return replace(settings, weight_by_reference=True), None


def _resolve_dtype(dtype: DTypeLike | None, *sources: Source) -> DTypeLike:
    if dtype is None:
        return np.result_type(*{source.dtype for source in sources})
    name, supported_names = repr(dtype), get_args(OutputType)
    with suppress(TypeError):
        name = np.dtype(dtype).name
    require(name in supported_names, f"dtype must be one of {', '.join(supported_names)}, got {name}")
    return name


def _create_result(
    frames: Sequence[Source],
    fits: Sequence[ImageFit],
    settings: NormalizeSettings | None,
    dtype: DTypeLike,
    layout: ArrayLayout,
    *,
    masked: bool,
) -> NormalizeResult:
    """Apply one fit to each frame. Several frames are stacked along a new first axis."""
    collectors = [
        BlockCollector(frame.channel_count, Box.from_shape(frame.spatial_shape), dtype) for frame in frames
    ]
    applied = apply_fits(frames, fits, dtype, collectors)
    clipped_counts = applied.clipped_counts.tolist()
    return NormalizeResult(
        image=_stack_frames([layout.to_image(collector.block, masked=masked) for collector in collectors]),
        settings=FitSettingsRecord.from_settings(settings, fits[0], dtype),
        coefficients=[
            Coefficients(
                **vars(channel_fit), channel=channel, frame=frame, clipped=clipped_counts[frame][channel]
            )
            for frame, fit in enumerate(fits)
            for channel, channel_fit in enumerate(fit.channels)
        ],
        convergence=[fit.convergence for fit in fits if fit.convergence],
        warnings=issue_warnings(applied.warnings),
    )


def _add_difference(
    result: NormalizeResult,
    frames: Sequence[Source],
    fits: Sequence[ImageFit],
    reference: Source,
    layout: ArrayLayout,
) -> NormalizeResult:
    blocks = [
        collect_blocks(compute_difference(frame, [fit], reference))
        for frame, fit in zip(frames, fits, strict=True)
    ]
    return replace(
        result, difference=_stack_frames([layout.to_image(block, masked=False) for block in blocks])
    )


def _stack_frames(images: Sequence[Array]) -> Array:
    return images[0] if len(images) == 1 else _stack_arrays(images)


def _stack_arrays(images: Sequence[Array]) -> Array:
    stack: Array = np.ma.stack(images) if any(map(np.ma.isMaskedArray, images)) else np.stack(images)
    return stack
