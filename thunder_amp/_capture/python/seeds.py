"""Lookasides for torch's generators. Seeding matters to the random ops around it, so it is a line of the trace."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from thunder_amp._capture.python.lookaside import Lookaside
from thunder_amp._capture.python.machine import Machine
from thunder_amp._capture.tensors.recorder import Recorder
from thunder_amp._errors import UnsupportedError

_CUDA_SETTERS = (torch.cuda.manual_seed, torch.cuda.manual_seed_all)


def _seed_device(index: int, seed: int) -> None:
    torch.cuda.default_generators[index].manual_seed(int(seed))


class Seeds:
    def __init__(self, machine: Machine, recorder: Recorder) -> None:
        self._machine, self._recorder = machine, recorder
        self._seeds: dict[int, Any] = {}  # those that the function has set, by the generator's id
        self._has_seeded_devices = False
        self._seed_of_devices: Any = None  # if the function has given them all the same

    def table(self) -> dict[Any, Lookaside]:
        return {
            torch.Generator: self._make,
            torch.Generator.manual_seed: self._seed_one,
            torch.manual_seed: self._seed_all,
            **{fn: functools.partial(self._seed_devices, fn) for fn in _CUDA_SETTERS},
            torch.Generator.initial_seed: self._seed_of,
            torch.initial_seed: lambda: self._seed_of(torch.default_generator),
            torch.cuda.initial_seed: lambda: self._ask_device(torch.cuda.initial_seed),
        }

    def _emit(self, fn: Callable[..., Any], *args: Any) -> None:
        self._machine.guards.escape(args, pin=True)
        self._recorder.emit(fn, args, None, name=self._recorder.names.like(fn.__name__), keep=True)

    def _make(self, *args: Any, **kwargs: Any) -> torch.Generator:
        generator = torch.Generator(*args, **kwargs)
        self._machine.created[id(generator)] = generator
        return self._seed_one(generator, generator.initial_seed())

    def _seed_one(self, generator: torch.Generator, seed: Any) -> torch.Generator:
        self._emit(torch.Generator.manual_seed, generator, seed)
        self._seeds[id(generator)] = seed
        if generator.device.type != "cpu" and id(generator) not in self._machine.created:
            self._has_seeded_devices, self._seed_of_devices = True, None
        return generator

    def _seed_all(self, seed: Any) -> torch.Generator:
        self._seed_devices(torch.manual_seed, seed)
        self._seeds[id(torch.default_generator)] = seed
        return torch.default_generator

    def _seed_devices(self, fn: Callable[..., Any], seed: Any) -> None:
        if fn is torch.cuda.manual_seed and torch.cuda.is_available():  # the function may have chosen the device
            self._emit(_seed_device, torch.cuda.current_device(), seed)
        else:
            self._emit(fn, seed)
        is_for_all = fn is not torch.cuda.manual_seed or torch.cuda.device_count() == 1
        self._has_seeded_devices, self._seed_of_devices = True, seed if is_for_all else None

    def _seed_of(self, generator: torch.Generator) -> Any:
        if generator.device.type != "cpu" and id(generator) not in self._machine.created:
            return self._ask_device(torch.Generator.initial_seed, generator)
        if id(generator) in self._seeds:
            return int(self._seeds[id(generator)]) % 2**64
        return self._machine.questions.ask(torch.Generator.initial_seed, (generator,), {})

    def _ask_device(self, fn: Callable[..., Any], *args: Any) -> Any:
        if self._seed_of_devices is not None:
            return int(self._seed_of_devices) % 2**64
        if self._has_seeded_devices:
            raise UnsupportedError("It reads the seed of a device, which it may have set itself.")
        return self._machine.questions.ask(fn, args, {})
