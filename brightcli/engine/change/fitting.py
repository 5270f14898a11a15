"""The fit that `subtract` and `detect` share: the model of a pair, its segmenter and its inliers."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from brightcli.blocks import Array, Block, Box, Mask, ShapeZYX, Source, intersect_valid_masks, map_blocks
from brightcli.blocks.sampling import sample_patches
from brightcli.engine.change.inputs import Pair, join_names
from brightcli.engine.change.line import is_related
from brightcli.engine.change.maps import UNRELATED_MESSAGE, PValueMap
from brightcli.engine.change.model import Comparison, ModelParameters
from brightcli.engine.change.model_fitting import fit_model
from brightcli.engine.change.segmentation import SegmentationParameters, Segmenter
from brightcli.engine.change.training import TrainingSample
from brightcli.errors import InconclusiveWarning
from brightcli.provenance import Provenance
from brightcli.settings import PairSettings
from brightcli.structures import internal_dataclass

# Inliers lie at least this far from any change, whose faint margin would otherwise lengthen the tail.
INLIER_DISTANCE = 3


@internal_dataclass
class PairFit:
    """A pair and what was fitted to its sample.

    Attributes:
        pair: The images.
        sample: Their training sample.
        comparison: The residuals of the sample.
        segmenter: The rule for changed pixels, which holds the model.
        mask: [Z, Y, X]: the changed pixels of the sample.
        inliers: [Z, Y, X]: the pixels of the sample that give the null distribution; never empty.
        provenance: The record of a map that is calibrated on `inliers`.
        excluded_fraction: The fraction of the valid pixels that are not inliers.
    """

    pair: Pair
    sample: TrainingSample
    comparison: Comparison
    segmenter: Segmenter
    mask: Mask
    inliers: Mask
    provenance: Provenance
    excluded_fraction: float

    def map_comparisons(
        self,
        kernel: Callable[[Box, Comparison], Array],
        halo: ShapeZYX,
        channel_count: int = 1,
        dtype: DTypeLike = np.float32,
    ) -> Source:
        """Return the lazy source whose blocks [C, Z, Y, X] are `kernel` of each block's residuals."""
        model = self.segmenter.model

        def compare_blocks(box: Box, before: Block, after: Block) -> Block:
            return Block(
                kernel(box, model.compare([box], [before, after])), intersect_valid_masks(before, after)
            )

        return map_blocks(
            compare_blocks,
            self.pair.before,
            self.pair.after,
            halo=halo,
            channel_count=channel_count,
            dtype=dtype,
        )

    def create_difference(self) -> Source:
        """Return AFTER minus its prediction, lazily, with the channels of the original AFTER."""
        channels = self.pair.after_channels

        def compute_difference(_: Box, comparison: Comparison) -> Array:
            values = comparison.difference
            return np.stack(
                [np.zeros_like(values[0]) if index is None else values[index] for index in channels]
            )

        return self.map_comparisons(compute_difference, self.segmenter.model.prediction_halo, len(channels))

    def create_map(self, p_values: Source) -> PValueMap:
        """Return the map with the given `p_values`, and with this fit's records."""
        subject = join_names(self.pair.before, self.pair.after)
        return PValueMap(
            p_values,
            self.provenance,
            excluded_fraction=self.excluded_fraction,
            warnings=() if self.provenance.related else (InconclusiveWarning(UNRELATED_MESSAGE, subject),),
            difference=self.create_difference(),
            detection_limit=self.segmenter.compute_detection_limit(),
        )


def fit_pair_model(pair: Pair, settings: PairSettings, training_mask: Source | None) -> PairFit:
    """Fit the model to a sample of `pair`, within `training_mask` if that is given."""
    sample = pair.read_sample(training_mask)
    comparison = fit_model(sample, ModelParameters())
    segmenter = Segmenter.fit(comparison, sample.informative, settings, SegmentationParameters())
    segmenter = replace(segmenter, has_alpha=pair.has_alpha)
    mask = segmenter.find_mask(comparison)
    inliers = sample.core
    if settings.bootstrap and training_mask is None:
        # A change that the settings do not count is still no sample of the null distribution.
        is_filtered = settings.tail != "both" or settings.min_change
        changed = replace(segmenter, settings=PairSettings()).find_mask(comparison) if is_filtered else mask
        unchanged = inliers & ~comparison.pair.filters.dilate(changed, INLIER_DISTANCE)
        inliers = unchanged if unchanged.any() else inliers
    count = int(np.count_nonzero(inliers))
    provenance = Provenance(
        basic=not settings.bootstrap and training_mask is None,
        learnt_from=count,
        related=comparison.model.is_exact
        or is_related(comparison.pair, sample.points, comparison.model.parameters.line),
    )
    excluded_fraction = 1 - count / int(np.count_nonzero(sample.core))
    if training_mask is not None:
        excluded_fraction = measure_excluded_fraction(pair, training_mask)
    return PairFit(pair, sample, comparison, segmenter, mask, inliers, provenance, excluded_fraction)


def measure_excluded_fraction(pair: Pair, training_mask: Source) -> float:
    """Return the fraction of the valid pixels of `pair` that lie outside `training_mask`."""
    *images, mask = sample_patches(pair.before, pair.after, training_mask, budget=1 << 19)
    is_inside = mask.fill_invalid(0).any(axis=0)
    valid = intersect_valid_masks(*images)
    return 1 - float(np.mean(is_inside if valid is None else is_inside[valid[0]]))
