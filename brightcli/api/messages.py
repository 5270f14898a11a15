"""Issues the warnings of an operation through the `warnings` module."""

import warnings
from collections.abc import Iterable

from brightcli.errors import BrightcliWarning

# A warning is attributed to the first frame outside this package: the caller of the operation.
_PACKAGE_PREFIX = __file__.rpartition("api")[0]


def issue_warnings(diagnostics: Iterable[BrightcliWarning]) -> tuple[str, ...]:
    """Issue each warning, and return their texts for the result's `warnings`."""
    texts = []
    for warning in diagnostics:
        warnings.warn(warning, skip_file_prefixes=(_PACKAGE_PREFIX,))
        texts.append(str(warning))
    return tuple(texts)
