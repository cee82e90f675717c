"""Takes over the calls of some modules, on one thread and for a while.

Only `nn.Module.__call__` sees the attribute that does it, and it is gone when the last such thread is done. The
modules keep their identity, their class, their hooks and their children.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from thunder_amp._torch.frames import CALL_OVERRIDE, module_called_in
from thunder_amp._torch.modules import plain_call_of

Handler = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class _Thread(threading.local):
    handler: Handler | None = None


this_thread = _Thread()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class _Detour:
    __slots__ = ("module", "users")

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.users = module, 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return plain_call_of(self.module)(*args, **kwargs)
        # A replica for `data_parallel` has a copy of the module's `__dict__`, and so this very detour.
        module = module_called_in(sys._getframe(1), default=self.module)
        if this_thread.handler is None or module is not self.module:
            return plain_call_of(module)(*args, **kwargs)
        return this_thread.handler(module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module has none


def is_detour(value: Any) -> bool:
    return type(value) is _Detour


@contextlib.contextmanager
def detoured(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Calls of these go to `this_thread.handler`. One that its own `compile()` has taken over stays as it is."""
    detours: list[_Detour] = []
    try:
        with _lock:
            for module in modules:
                if vars(module).get(CALL_OVERRIDE) is None:
                    module.__dict__[CALL_OVERRIDE] = _Detour(module)
                if isinstance(found := vars(module)[CALL_OVERRIDE], _Detour):
                    found.users += 1
                    detours.append(found)
        yield
    finally:
        with _lock:
            for detour in detours:
                detour.users -= 1
                if not detour.users and detour.module.__dict__.get(CALL_OVERRIDE) is detour:
                    del detour.module.__dict__[CALL_OVERRIDE]
