"""Dataclasses that are cheap to define. Generating their methods is a large part of a small run."""

from dataclasses import dataclass, field
from typing import dataclass_transform


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def internal_dataclass[T](cls: type[T]) -> type[T]:
    """Return `cls` as a dataclass with only `__init__`, which takes a quarter of the time of a frozen one.

    The type checker treats it as frozen. Instances compare by identity.
    """
    return dataclass(eq=False, repr=False)(cls)
