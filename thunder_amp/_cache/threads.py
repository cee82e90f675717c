"""Whether another thread may be writing to a tensor at this moment.

Torch does not mark a storage atomically: a write that meets the marking moves the storage, and frees the old memory
under whoever still reads it. No lock covers that, so the cache does not mark while another thread works with torch.
"""

import dis
import functools
import sys
import threading
import traceback
from types import CodeType, FrameType, ModuleType

from thunder_amp._torch.homes import COMPILE_WORKERS

_INDUCTORS = f"{COMPILE_WORKERS}."  # its thread lasts as long as the process, and waits in a way that no name shows
_WAITS = frozenset({"sleep", "input", "acquire", "wait", "recv", "accept"})


def others_may_write() -> bool:
    """A thread that compiles or is in a compiled call does not."""
    return _any_other_is_busy(("thunder_amp.", _INDUCTORS))


def others_may_call_torch() -> bool:
    return _any_other_is_busy((_INDUCTORS,))


def _any_other_is_busy(bystanders: tuple[str, ...]) -> bool:
    frames = sys._current_frames()
    # Under gevent the id is a greenlet's. This thread's frame then stays, and is judged like the others.
    frames.pop(threading.get_ident(), None)
    return any(_is_busy(frame, bystanders) for frame in frames.values())


def _is_busy(innermost: FrameType, bystanders: tuple[str, ...]) -> bool:
    """A thread is not if it waits, runs code that knows nothing of torch, or is in one of the modules `bystanders`."""
    stack = [frame for frame, _ in traceback.walk_stack(innermost)]
    if any(frame.f_globals.get("__name__", "").startswith(bystanders) for frame in stack):
        return False
    if any(frame.f_code is threading.Thread.start.__code__ for frame in stack):
        return True  # nothing is known yet of the thread that it starts
    if innermost.f_lineno in _waiting_lines(innermost.f_code):
        return False
    is_starting = all(frame.f_globals is vars(threading) for frame in stack)
    return is_starting or any(map(_is_torchs, list(innermost.f_globals.values())))


def _is_torchs(value: object) -> bool:
    kind = type(value)  # `isinstance` would wake a lazy proxy
    if not issubclass(kind, (ModuleType, type)):
        return False
    module = getattr(value, "__name__" if issubclass(kind, ModuleType) else "__module__", "")
    return str(module).partition(".")[0] == "torch"


@functools.lru_cache(maxsize=256)
def _waiting_lines(code: CodeType) -> frozenset[int | None]:
    starts, line, lines = dict(dis.findlinestarts(code)), None, set()
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset, line)
        if instruction.opcode in dis.hasname and instruction.argval in _WAITS:
            lines.add(line)
    return frozenset(lines)
