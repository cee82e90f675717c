"""Puts into words why a call does not fit a compilation."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from thunder_amp._capture import Check, GuardStep, in_running_order, is_literal

GONE = Check("something that the function read is gone")  # stands for a guard that raised


def count_held(guards: Sequence[GuardStep], failed: Check) -> int:
    """How many of the guards are known to have held before it."""
    checks = (step.check for step in in_running_order(guards) if step.check)
    return next((count for count, check in enumerate(checks) if check is failed), 0)


def describe_change(guards: Sequence[GuardStep], failed: Check, variables: dict[str, Any]) -> str:
    """What has changed, with the new value if there is one to show. The guards are run again, on `variables`."""
    if failed.now is None and failed is not GONE:
        return failed.text
    assignments: list[str] = []
    for step in in_running_order(guards):
        if step.check is None:
            assignments.append(step.code)
        elif step.check is failed or failed is GONE:
            try:
                exec("\n".join([*assignments, f"({step.code})"]), variables)
            except Exception:
                return f"{step.check.text}: it is gone"
            assignments.clear()
            if step.check is failed:
                return _with_new_value(failed, eval(str(failed.now), variables))
    return failed.text


def _with_new_value(failed: Check, now: Any) -> str:
    if failed.keys is not None:
        changes = [f"{key} is new" for key in now if key not in failed.keys]
        changes += [f"{key} is gone" for key in failed.keys if key not in now]
        return f"{failed.text}: {', '.join(changes) or f'their order is no longer {failed.keys}, but {now}':.400}"
    if str(failed.now).startswith("{"):  # the symbols in a condition
        return f"{failed.text}: {', '.join(f'{name} is {value}' for name, value in now.items())}"
    return f"{failed.text}, but {_shown(now)}"


def _shown(value: Any) -> str:
    if isinstance(value, type):
        return f"a {value.__name__}"
    if isinstance(value, (list, torch.Size)):
        return f"[{', '.join(map(_shown, value[:32])):.200}]"
    if isinstance(value, torch.device):
        return str(value)
    if inspect.isroutine(value) or inspect.ismodule(value):
        return str(getattr(value, "__name__", "another function"))
    return f"{value!r:.60}" if is_literal(value) else _shown(type(value))
