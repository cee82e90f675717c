"""What the frames of torch's own Python functions say about the code that runs below them."""

from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils.checkpoint

MODULE_CALL = torch.nn.Module._call_impl.__code__
# An attribute that `nn.Module.__call__` calls, if it is set, in place of the hooks and `forward`.
CALL_OVERRIDE = "_compiled_call_impl"

_CALLS_OVERRIDE = torch.nn.Module._wrapped_call_impl.__code__
_CHECKPOINTS = vars(torch.utils.checkpoint)  # releases differ in which of its functions drives the generator
_REENTRANT_CHECKPOINT = torch.utils.checkpoint.CheckpointFunction.forward.__code__
_DISABLED = torch.compiler.disable(lambda: None).__code__
_DISABLED_BY_TORCH = torch.utils.checkpoint.checkpoint.__code__


def outward(frame: FrameType | None, until: CodeType | None = None) -> Iterator[FrameType]:
    """A frame and its callers, as far as the last one inside a call of `until`."""
    while frame is not None and frame.f_code is not until:
        yield frame
        frame = frame.f_back


def module_called_in(frame: FrameType, default: torch.nn.Module) -> torch.nn.Module:
    """The module whose `CALL_OVERRIDE` is being called from this frame, if that is the one of `nn.Module.__call__`."""
    return frame.f_locals["self"] if frame.f_code is _CALLS_OVERRIDE else default


def recomputations(frames: Sequence[FrameType]) -> Iterator[tuple[int, Any, str]]:
    """For each checkpoint: its index in `frames`, and the object and the attribute that hold what it will run again."""
    for index, frame in enumerate(frames):
        if frame.f_code is _REENTRANT_CHECKPOINT:
            yield index, frame.f_locals["ctx"], "run_function"
        elif frame.f_globals is _CHECKPOINTS and (generator := frame.f_locals.get("gen")) is not None:
            if generator.gi_frame is not None:
                yield index, generator.gi_frame.f_locals["new_frame"], "recompute_fn"


def is_compiling_disabled(frames: Sequence[FrameType]) -> bool:
    """Whether one of them is the user's `torch.compiler.disable`."""
    callers = (frame.f_back for frame in frames if frame.f_code is _DISABLED)
    return any(caller is None or caller.f_code is not _DISABLED_BY_TORCH for caller in callers)
