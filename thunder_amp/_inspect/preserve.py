"""Lets a report run the user's model several times, each from the same state, and leave no mark."""

import contextlib
import functools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from thunder_amp._inspect.observer import Observer
from thunder_amp._ir import tensors_in
from thunder_amp._torch.autograd import running_node
from thunder_amp._torch.dispatch import no_function_modes
from thunder_amp._torch.storage import storage_of
from thunder_amp._unobserved import plain_tensors

_LARGEST_CONTAINER = 10_000  # a longer one is a data set, not state


class Overwritten(NamedTuple):
    tensor: torch.Tensor
    memory: torch.Tensor  # where it lay then. A write through this leaves the graphs that saved the tensor valid
    values: torch.Tensor


def _location(x: torch.Tensor) -> tuple[Any, ...]:
    return storage_of(x), x.storage_offset(), x.shape, x.stride()


class OutsideTensors(Observer):
    """Learns from an eager run which tensors existed before it, and keeps a copy of each that it writes into."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, torch.Tensor] = {}  # by id, in the order in which the forward first uses them
        self.overwritten: dict[Any, Overwritten] = {}  # by location
        self._made: set[int] = set()

    def existed(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) not in self._made

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with no_function_modes():
            # lift_fresh is how torch.tensor([...]) first shows up.
            given = [] if operator is torch.ops.aten.lift_fresh.default else tensors_in((args, kwargs))
            if running_node() is None:
                self.tensors.update({id(x): x for x in given if self.existed(x)})
            for x in filter(self.existed, self.written_by(operator, args, kwargs)):
                if _location(x) not in self.overwritten:
                    self.overwritten[_location(x)] = Overwritten(x, x.data, x.clone())
            result = operator(*args, **kwargs)
            self._made |= set(map(storage_of, tensors_in(result))) - set(map(storage_of, given))
        return result

    def restore(self) -> None:
        with plain_tensors():
            for _, memory, values in reversed(self.overwritten.values()):
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(values)


def _undoers(value: Any, depth: int, seen: set[int]) -> Iterator[Callable[[], object]]:
    """For counters, rebound buffers, key-value caches and other state that Python objects hold."""
    if id(value) in seen or isinstance(value, torch.nn.Module | type | ModuleType | FunctionType):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_nested:
            yield functools.partial(_move_back, value, value.data)
    elif isinstance(value, torch.Generator):
        state = value.get_state()
        yield lambda: value.set_state(state)
    elif isinstance(value, list | dict | tuple | set | deque) and len(value) <= _LARGEST_CONTAINER:
        before = _contents(value)
        yield lambda: _refill(value, before)
        for item in before if depth else ():
            yield from _undoers(item, depth - 1, seen)
    elif isinstance(getattr(value, "__dict__", None), dict):
        yield from _undoers(vars(value), depth, seen)


def _move_back(tensor: torch.Tensor, memory: torch.Tensor) -> None:
    """After `resize_`, or an assignment to `.data`."""
    if _location(tensor) != _location(memory):
        tensor.data = memory


def _contents(container: Any) -> list[Any]:
    return [x for pair in container.items() for x in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, before: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, before)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(before[::2], before[1::2], strict=True)))  # a Counter would count bare pairs
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)


@contextlib.contextmanager
def preserved(outside: OutsideTensors, modules: Iterable[torch.nn.Module], arguments: Iterable[Any]) -> Iterator[None]:
    seen: set[int] = set()
    undoers = [undo for module in modules for undo in _undoers(vars(module), 2, seen)]
    undoers += [undo for argument in arguments for undo in _undoers(argument, 4, seen)]
    with contextlib.ExitStack() as stack:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for undo in (*undoers, outside.restore):
            stack.callback(undo)
        yield
