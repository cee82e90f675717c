"""Lookasides for the built-ins and the standard library, where C code would call Python or read state unseen."""

from typing import Any

from thunder_amp._capture.python.builtins.callables import Callables
from thunder_amp._capture.python.builtins.consumers import Consumers
from thunder_amp._capture.python.builtins.environment import Environment
from thunder_amp._capture.python.builtins.introspection import Introspection
from thunder_amp._capture.python.builtins.iteration import Iteration
from thunder_amp._capture.python.builtins.objects import Objects
from thunder_amp._capture.python.builtins.output import Output
from thunder_amp._capture.python.builtins.plain import Plain
from thunder_amp._capture.python.builtins.scalars import Scalars
from thunder_amp._capture.python.builtins.threads import Threads
from thunder_amp._capture.python.effects import Effect
from thunder_amp._capture.python.lookaside import Lookaside, LookasideTable
from thunder_amp._capture.python.machine import Machine


class Builtins:
    def __init__(self, machine: Machine) -> None:
        self._callables, self._environment = Callables(machine), Environment(machine)
        self._iteration, self.threads, self.plain = Iteration(machine), Threads(machine), Plain(machine)
        self._consumers = Consumers(machine)
        self._table = LookasideTable(
            Objects(machine).table(),
            Introspection(machine).table(),
            Scalars(machine).table(),
            Output(machine).table(),
            self._iteration.table(),
            self._consumers.table(),
            self._environment.table(),
            self.threads.table(),
            self.plain.table(),
        )

    def find(self, fn: Any, args: tuple[Any, ...]) -> Lookaside | None:
        return (
            self._table.get(fn)
            or self._callables.find(fn, args)
            or self._iteration.find(fn, args)
            or self._consumers.find(fn, args)
        )

    def net_context_changes(self) -> list[Effect]:
        return self._environment.net_context_changes()
