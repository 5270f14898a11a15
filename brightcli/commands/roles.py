"""The keys of a job's files. `str(key)` is the name in reports and in `--pairs` headers."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple


class Input(StrEnum):
    """The role of an input file."""

    BEFORE = auto()
    AFTER = auto()
    REFERENCE = auto()
    IMAGE = auto()
    MAP = auto()
    MASK = auto()
    EXCLUDE = auto()
    BOOTSTRAP = auto()
    WEIGHTS = auto()
    COEFFICIENTS = auto()


# The repeatable inputs whose intersection is the mask.
MASK_ROLES = (Input.MASK, Input.EXCLUDE)
OVERLAY_ROLES = (*MASK_ROLES, Input.BOOTSTRAP, Input.WEIGHTS)


class Output(StrEnum):
    """The role of an output file. Each value is also the name of the option that sets its path."""

    MAIN = "output"
    REPORT = auto()
    FIGURE = auto()
    REGIONS = auto()
    LABELS = auto()
    MAP = auto()
    DIFFERENCE = auto()
    LATENT = auto()
    STAMP = auto()


class NumberedInput(NamedTuple):
    """One of several inputs with the same role, such as the maps of `fuse`. `number` counts from 1."""

    role: Input
    number: int

    def __str__(self) -> str:
        return f"{self.role}{self.number}"


@dataclass(frozen=True)
class MemberFile[Role: Input | NumberedInput | Output]:
    """The file of one member of a set that is processed as one job, as by `normalize --joint`."""

    role: Role
    member_name: str

    def __str__(self) -> str:
        return f"{self.role}:{self.member_name}"


type InputKey = Input | NumberedInput | MemberFile[Input | NumberedInput]
type OutputKey = Output | MemberFile[Output]


def get_input_role(key: InputKey) -> Input:
    """Return the role of `key`, without its number or member name."""
    return key if isinstance(key, Input) else get_input_role(key.role)


def create_repeated_key(role: Input, number: int) -> Input | NumberedInput:
    """Return the key of occurrence `number`, from 1, of a repeatable option: mask, mask2 and so on."""
    return role if number == 1 else NumberedInput(role, number)
