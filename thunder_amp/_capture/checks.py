"""A compilation's guards as data, and the lines of Python that run them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    """What it means when a guard fails."""

    text: str
    about_shape: bool = False
    now: str | None = None  # code, over the guards' variables, for what is there instead
    error: Exception | None = None  # the guards held, but the computation failed before it had changed anything
    about_float: bool = False  # one that could be a symbol
    keys: Sequence[str] | None = None  # if `now` gives a list of names, those that there were


@dataclass(frozen=True)
class GuardStep:
    """A condition if it has a `check`; else an assignment to one of the guards' variables."""

    code: str
    check: Check | None = field(default=None, compare=False)
    member: str | None = None  # the variable of a parameter or buffer whose dtype, layout or the like it tests
    tensor: str | None = None  # the same for another tensor, whose conditions follow each other


def in_running_order(steps: Sequence[GuardStep]) -> list[GuardStep]:
    """The conditions on parameters and buffers come last."""
    return sorted(steps, key=lambda step: step.member is not None)


def guard_lines(steps: Sequence[GuardStep]) -> list[str]:
    """They see `fn`, `args` and `kwargs`, and return `failed[i]` when the i-th condition of `steps` fails.

    The conditions on a tensor, and those on all members of modules, are skipped while one quick test shows no change.
    """
    numbers = itertools.count()
    lines: list[str] = []
    on_members: list[str] = []
    for tensor, run in itertools.groupby(steps, lambda step: step.tensor):
        own: list[str] = []
        for step in run:
            line = f"if not ({step.code}): return failed[{next(numbers)}]" if step.check else step.code
            (on_members if step.member else own).append(line)
        lines += own if tensor is None else _unless_alike(likeness_name(tensor), tensor, own)
    if variables := ", ".join(dict.fromkeys(step.member for step in steps if step.member)):
        lines += _unless_alike("members", variables, on_members)
    return lines


def likeness_name(variable: str) -> str:
    """Of the `Likeness` that the guards' constants must hold for that tensor."""
    return f"last_{variable}"


def _unless_alike(likeness: str, variables: str, lines: Sequence[str]) -> list[str]:
    body = [*lines, f"{likeness}.remember({variables})"]
    return [f"if not {likeness}.are_alike({variables}):", *(f"  {line}" for line in body)]
