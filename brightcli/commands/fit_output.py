"""The outputs of `normalize`: the transformed image, its difference from the reference, and the figure."""

from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import DTypeLike

from brightcli.blocks import Source, scan_blocks
from brightcli.commands.context import JobContext
from brightcli.commands.roles import MemberFile, Output, OutputKey
from brightcli.engine.normalization.result import ImageFit
from brightcli.engine.normalization.transform import apply_fits, compute_difference, transform_source
from brightcli.formats import Image
from brightcli.reports.figure_file import FigureFile
from brightcli.reports.fits import CoefficientRecord, compute_gain_deviation, create_coefficient_records


class FitWriter(NamedTuple):
    """Writes the outputs of `image`, which is the member `member_name` if the job is joint."""

    context: JobContext
    image: Image
    dtype: DTypeLike
    member_name: str | None = None

    def check_outputs(self) -> None:
        """Raise if the format of an output cannot store it. Call before fitting."""
        self.context.check_output(self._get_key(Output.MAIN), "image", self.image, dtype=self.dtype)
        self.context.check_output(self._get_key(Output.DIFFERENCE), "difference", self.image)

    def write_images(
        self, fits: Sequence[ImageFit], references: Sequence[Source], units_like: Image | None
    ) -> list[CoefficientRecord]:
        """Write the transformed image and, if requested, the difference.

        Args:
            fits: One for each frame, or for each z plane of each frame.
            references: The reference of each fit. Only the difference needs them.
            units_like: The image in whose units the result is, if it is known.
        """
        context, image, frames = self.context, self.image, self.image.frames
        with context.create_output(
            self._get_key(Output.MAIN), "image", image, dtype=self.dtype, units_like=units_like
        ) as writer:
            consumers = [writer.get_frame_consumer(index) for index in range(len(frames))]
            applied = apply_fits(frames, fits, self.dtype, consumers)
        context.add_warnings(applied.warnings)
        if (key := self._get_key(Output.DIFFERENCE)) in context.temporary_paths:
            fits_per_frame = len(fits) // len(frames)
            with context.create_output(key, "difference", image) as writer:
                for index, frame in enumerate(frames):
                    start = index * fits_per_frame
                    difference = compute_difference(
                        frame, fits[start : start + fits_per_frame], references[start]
                    )
                    scan_blocks(difference, writer.get_frame_consumer(index), label="writing the difference")
        return create_coefficient_records(fits, applied.clipped_counts, image.channel_names)

    def _get_key(self, role: Output) -> OutputKey:
        return role if self.member_name is None else MemberFile(role, self.member_name)


def find_most_changed_fit(fits: Sequence[ImageFit]) -> int:
    """Return the index of the fit with the gain whose ratio to 1 is largest."""
    deviations = [max(compute_gain_deviation(channel.a) for channel in fit.channels) for fit in fits]
    return deviations.index(max(deviations))


def draw_fit(
    file: FigureFile, reference: Source | None, image: Source, fit: ImageFit, dtype: DTypeLike
) -> None:
    """Draw `image` before and after `fit`, beside `reference` if there is one."""
    from brightcli.reports.figures import draw_normalization
    from brightcli.reports.figures.applied import draw_applied_fit

    result = transform_source(image, fit, dtype)
    if reference is None:
        draw_applied_fit(file, image, result)
    else:
        gains, offsets = [channel.a for channel in fit.channels], [channel.b for channel in fit.channels]
        draw_normalization(file, reference, image, result, gains, offsets, fit.bayer_pattern)
