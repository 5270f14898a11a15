"""The correspondence of named channels between two images."""

from collections.abc import Sequence

from brightcli.errors import ShapeMismatchError


def match_channels(
    names: Sequence[str] | None, target_names: Sequence[str] | None, subject: str, target: str
) -> list[int] | None:
    """Return the index in `target_names` of each of `names`, or None if channels correspond by position.

    Case is ignored. Position decides if an image lacks distinct names, or if the images use other names.

    Args:
        names: The channel names of the image `subject`.
        target_names: The channel names of `target`, which may have additional channels.
        subject: The name of the first image in messages.
        target: The name of the second.

    Raises:
        ShapeMismatchError: Only some names match, and their positions differ.
    """
    if not names or not target_names:
        return None
    keys = [name.casefold() for name in names]
    target_indices = {name.casefold(): index for index, name in enumerate(target_names)}
    if len(set(keys)) < len(keys) or len(target_indices) < len(target_names):
        return None
    indices = [target_indices.get(key, index) for index, key in enumerate(keys)]
    if target_indices.keys() >= set(keys):
        return None if indices == list(range(len(target_names))) else indices
    if indices != list(range(len(keys))):
        raise ShapeMismatchError(
            f"the channels are {', '.join(names)}, but those of {target} are {', '.join(target_names)}, "
            "so they correspond neither by name nor by position; select the same channels in both",
            subject,
        )
    return None
