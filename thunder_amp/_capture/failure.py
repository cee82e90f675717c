"""What is left of a capture that did not reach its end."""

from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

import torch

from thunder_amp._capture.checks import GuardStep
from thunder_amp._errors import USE_DYNAMO, UnsupportedError
from thunder_amp._ir import Site


@dataclass
class Failure:
    error: Exception  # an UnsupportedError, the function's own error, or one that only fake tensors cause
    site: Site = Site()
    guards: list[GuardStep] = field(default_factory=list)  # of all that was read until then
    constants: dict[str, Any] = field(default_factory=dict)
    modules: dict[str, torch.nn.Module] = field(default_factory=dict)  # the outermost ones that were called

    def drop_traceback(self) -> None:
        """It leads back to this object, and the cycle would keep the call's arguments until the next collection."""
        self.error.__traceback__ = self.error.__context__ = self.error.__cause__ = None

    def for_the_user(self) -> Exception:
        """The error to raise where running eagerly is not wanted."""
        error = self.error
        if isinstance(error, UnsupportedError):
            line = "" if self.site.filename is None else f"{self.site}: "
            error = type(error)(f"{line}{error.cause} {USE_DYNAMO}")
            error.__cause__ = self.error.__cause__
        return error.with_traceback(_users_frames(self.error.__traceback__))


def _users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback without the interpreter's frames, of which there are ten for each of the user's."""
    kept = []
    while traceback is not None:
        filename = traceback.tb_frame.f_code.co_filename.replace("\\", "/")
        is_interpreters = filename.endswith(("thunder/core/interpreter.py", "_patches/interpreter.py"))
        if traceback.tb_next is None or not (is_interpreters or "/_capture/python/" in filename):
            kept.append(traceback)
        traceback = traceback.tb_next
    result = None
    for entry in reversed(kept):
        result = TracebackType(result, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return result
