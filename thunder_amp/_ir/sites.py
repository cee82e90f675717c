"""Where a line of a trace came from, and what decided its dtypes."""

import enum
from dataclasses import dataclass, field

from thunder_amp._state import AutocastState


class Rule(enum.Enum):
    """What decided the dtypes of a torch call."""

    AUTOCAST = "torch's policy"
    OVERRIDE = "an override"
    UNAFFECTED = "follows its inputs"
    DISABLED = "autocast is off"
    OTHER_DEVICE = "autocast is on for another device"


@dataclass(frozen=True)
class Site:
    """The torch call that an op belongs to. An op of the backward has the site of its forward."""

    call: str = ""
    filename: str | None = None
    line: int | None = None
    module: str | None = None  # its path; "" is the compiled module itself
    rule: Rule = Rule.UNAFFECTED
    override: str | None = None  # the key of the Policy that applied
    autocast: AutocastState | None = field(default=None, compare=False)  # None if it was off for every device

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}" if self.filename else "an unknown line"


@dataclass(frozen=True)
class CastReason:
    """Marks a cast as autocast's, not the user's."""

    text: str
    cache_enabled: bool
    may_be_cached: bool  # if what it casts is a weight
