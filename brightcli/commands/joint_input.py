"""The inputs of `normalize --joint`: a set of files, of which few are open at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from brightcli.blocks import Source, apply_mask
from brightcli.blocks.downsampling import select_channels
from brightcli.commands.context import JobContext, repeat_frames
from brightcli.commands.roles import Input, MemberFile
from brightcli.engine.normalization.bands import match_channels
from brightcli.engine.normalization.frames import split_frames
from brightcli.errors import BrightcliError, Parameter, ParameterError, require
from brightcli.formats import Image


class MemberReader:
    """Opens the members of a set by name. Opening one closes the previous one.

    Attributes:
        names: The names of the members, in order.
        first_image: The first member, which defines the grid and stays open until the job ends.
        channel_order: For each channel of the open member, the index of the channel with its name in
            `first_image`. None if they correspond by position.
    """

    def __init__(self, context: JobContext) -> None:
        member_keys = [key for key in context.item.inputs if isinstance(key, MemberFile)]
        require(
            all(key.role is not Input.WEIGHTS for key in member_keys),
            t"{Parameter('joint')} takes one {Parameter('weights')} file, not a directory",
        )
        self.names = [key.member_name for key in member_keys if key.role is Input.IMAGE]
        self.first_image = context.open_image(MemberFile(Input.IMAGE, self.names[0]))
        self.channel_order: list[int] | None = None
        self._context = context
        self._open_files = ExitStack()
        self._open_name: str | None = None

    def open_member(self, name: str) -> Image:
        """Return the image of member `name`, which is valid until another member is opened."""
        if name != self._open_name:
            self.close()
            context, enter = self._context, self._open_files.enter_context
            self._image = image = enter(context.open_input(MemberFile(Input.IMAGE, name)))
            longer, shorter = sorted([self.first_image, image], key=lambda member: -len(member.frames))
            if context.relate_grids(longer, shorter, broadcast=True):
                raise BrightcliError(
                    t"grids differ: {Parameter('joint')} requires that of {self.first_image.name}; to match "
                    t"overlapping tiles, normalize them to a REFERENCE that covers them all",
                    image.name,
                )
            self._frames = split_frames(image.frames) if len(image.frames) > 1 else [*image.frames]
            first = self.first_image
            self.channel_order = match_channels(
                image.channel_names, first.channel_names, image.name, first.name
            )
            if order := match_channels(first.channel_names, image.channel_names, first.name, image.name):
                self._frames = [select_channels(frame, order) for frame in self._frames]
            relate_grid = partial(context.relate_grids, image, broadcast=True)
            if masks := context.open_overlay_frames(
                Input.MASK, relate_grid, member_name=name, resources=self._open_files
            ):
                mask_frames = repeat_frames(masks, len(image.frames))
                self._frames = list(map(apply_mask, self._frames, mask_frames, strict=True))
            self._open_name = name
        return self._image

    @contextmanager
    def open_frame(self, name: str, frame_index: int) -> Iterator[Source]:
        """Yield one frame of member `name`, with its mask applied, in the channel order of `first_image`."""
        self.open_member(name)
        yield self._frames[frame_index]

    def open_common_overlay(self, role: Input) -> Source | None:
        """Return the single-frame mask or weight image that applies to all members, if there is one."""
        sources = self._context.open_overlay(role, self.first_image)
        if len(set(sources)) > 1:
            raise ParameterError(
                t"{Parameter('joint')} takes one frame for {Parameter(role)}",
                sources[0].name if sources[0] else None,
            )
        return sources[0]

    def close(self) -> None:
        """Close the member that is open."""
        self._open_name = None
        self._open_files.close()
