"""The frames of a series that cannot be analyzed, such as dropped ones. Each costs only itself."""

from collections.abc import Callable, Iterable, Iterator

from brightcli.errors import DegenerateImageError, InconclusiveWarning


def analyze_frames[Frame, Result](
    frames: Iterable[Frame],
    analyze: Callable[[Frame], Result],
    skip: Callable[[Result, InconclusiveWarning], Result],
) -> Iterator[Result]:
    """Yield the result of `analyze` for each frame, or that of `skip` for a blank one.

    `skip` receives the result of another frame, as a template, and the reason.

    Raises:
        DegenerateImageError: Every frame is blank. It is raised before any result is yielded.
    """
    errors: list[DegenerateImageError] = []
    template: Result | None = None
    for frame in frames:
        results = []
        try:
            results.append(template := analyze(frame))
        except DegenerateImageError as error:
            errors.append(error)
        if template is not None:
            for each in errors:
                yield skip(
                    template, InconclusiveWarning(t"{each.message}; the frame was skipped", each.subject)
                )
            errors.clear()
            yield from results
    if errors:
        raise errors[0]
