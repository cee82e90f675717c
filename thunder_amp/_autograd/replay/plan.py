"""How a replay gets each value of the forward without running it all again from inputs that may be gone."""

import enum
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch

from thunder_amp._capture import Capture, OpaqueCall, OpStep, get_random_state
from thunder_amp._ir import Number, Op, Value
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.overloads import is_random

aten = torch.ops.aten

_READ_NO_VALUES = (aten.empty_like.default, aten.zeros_like.default, aten.ones_like.default, aten.rand_like.default)


class Way(enum.Enum):
    COMPUTE = enum.auto()
    SUPPLY = enum.auto()  # autograd sees the op, but its results are the saved ones, or else blanks


@dataclass
class Plan:
    ways: dict[Op, Way]
    supplied: set[str]  # the saved values that stand for their ops' results
    missing: set[str]  # blanks that a derivative reads
    blind: set[Op]  # the ops that get a blank


def operator_of(op: Op) -> OpOverload | None:
    operator = getattr(op.target, "operator", op.target)  # a custom one may be wrapped in its autocast region
    return operator if isinstance(operator, OpOverload) else None


def opaque_call_of(op: Op) -> OpaqueCall | None:
    call = getattr(op.target, "__self__", None)
    return call if isinstance(call, OpaqueCall) else None


def _draws(op: Op) -> bool:
    return opaque_call_of(op) is not None or is_random(operator_of(op))


class Planner:
    def __init__(self, capture: Capture) -> None:
        self._ops = [step.op for step in capture.script.steps if isinstance(step, OpStep)]
        self._values = {x.name: x for x in (*capture.forward.args, *(x for op in self._ops for x in op.outputs))}
        self._base: dict[str, str] = {}
        self._last_write: dict[str, int] = {}  # into each memory
        self._made_at: dict[str, int] = {}
        # Batch norm updates these, but in training neither its result nor its derivatives depend on them.
        self._statistics: set[str] = set()
        for position, op in enumerate(self._ops):
            self._base.update({view: self._memory(base) for view, base in op.views.items()})
            self._made_at.update(dict.fromkeys(op.writes, position))
            self._last_write.update(dict.fromkeys(map(self._memory, op.mutates), position))
            if "batch_norm" in op.sym.name:
                self._statistics.update(op.mutates)
        first_order = {x.name for x in capture.forward.results[1] if isinstance(x, Value)}
        self._needed = (first_order | capture.script.saved) - self._statistics

    def _memory(self, name: str) -> str:
        return self._base.get(name, name)

    def knows(self, name: str) -> bool:
        return name in self._values

    def _is_final(self, name: str) -> bool:
        """Whether a value is still what it was when it was made, once the forward has ended."""
        return self._last_write.get(self._memory(name), -1) <= self._made_at.get(name, -1)

    def plan(self, available: Collection[str], knows_random_state: bool) -> Plan:
        """`available` names the inputs and saved values at hand."""
        plan = Plan({}, {name for name in available if name in self._values and self._is_final(name)}, set(), set())
        known = {name for name in plan.supplied if name not in self._made_at} | self._statistics
        sharing: dict[str, set[str]] = defaultdict(set)
        for op in self._ops:
            for name in (*op.writes, *op.mutates):
                sharing[self._memory(name)].update((name, self._memory(name)))
            computable = (op.target in _READ_NO_VALUES or known.issuperset(op.reads)) and self._is_repeatable(op)
            if op.target is get_random_state:  # a checkpoint's
                knows_random_state, computable = knows_random_state or op.output.name in plan.supplied, False
            elif _draws(op) or "seed" in op.sym.name:
                knows_random_state = computable = computable and knows_random_state
            is_saved = bool(op.writes) and plan.supplied.issuperset(op.writes) and not (op.is_view or _draws(op))
            if computable and not is_saved:
                plan.ways[op] = Way.COMPUTE
                known.update(op.writes)
                continue
            plan.ways[op] = Way.SUPPLY
            if not known.issuperset(op.reads):
                plan.blind.add(op)
            if op.target is aten.clone.default and op.args[0].name not in known and not self._is_final(op.args[0].name):
                # Autograd copies what an op is about to overwrite. It will do so again, from a blank.
                plan.missing.update(self._needed.intersection(op.writes))
            for name in set(op.mutates) - self._statistics:
                memory = self._memory(name)
                is_whole = is_saved and self._values[name].meta.numel == self._values[memory].meta.numel
                known = known | sharing[memory] if is_whole else known - sharing[memory]
            known.update(plan.supplied.intersection(op.writes))
            if opaque_call_of(op) is not None:
                plan.missing.update(op.writes)
            plan.missing.update(x.name for x in op.outputs if isinstance(x, Number) and x.name not in known)
        plan.missing |= self._needed - known
        return plan

    @staticmethod
    def _is_repeatable(op: Op) -> bool:
        if operator_of(op) is not None:
            has_generator = any(isinstance(x, torch.Generator) for x in op.kwargs.values())
            return bool(op.outputs or op.mutates) and not has_generator
        return opaque_call_of(op) is not None or not op.keep
