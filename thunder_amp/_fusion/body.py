"""What a region computes."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_amp._fusion.sizes import Terms
from thunder_amp._ir import Number, Op, Value, leaves, map_leaves


@dataclass(frozen=True)
class Body:
    """It is called with its tensors and then the values of its symbols."""

    ops: Sequence[Op]
    tensors: Sequence[Value]
    symbols: Sequence[str]
    outputs: Sequence[Value]

    @property
    def device_type(self) -> str:
        return self.outputs[0].meta.device.type

    @functools.cached_property
    def numbers(self) -> list[Number]:
        """Those that its ops take."""
        return list(dict.fromkeys(x for op in self.ops for x in op.inputs if isinstance(x, Number)))

    @functools.cached_property
    def terms(self) -> Terms:
        return Terms([*(number for x in self.tensors for number in x.meta.numbers), *self.numbers])

    def run(self, *args: Any) -> tuple[torch.Tensor, ...]:
        """Op by op, when there is no kernel."""
        count = len(self.tensors)
        symbols = dict(zip(self.symbols, args[count:], strict=True))
        return self.apply(args[:count], lambda number: number.evaluate(symbols))

    def apply(self, tensors: Sequence[torch.Tensor], evaluate: Callable[[Number], Any]) -> tuple[torch.Tensor, ...]:
        values = dict(zip((x.name for x in self.tensors), tensors, strict=True))

        def look_up(x: Any) -> Any:
            if isinstance(x, Number):
                return evaluate(x)
            return values[x.name] if isinstance(x, Value) else x

        for op in self.ops:
            op_args, op_kwargs = map_leaves(look_up, op.operator_arguments)
            results = op.target(*op_args, **op_kwargs)  # type: ignore[misc]
            values.update({x.name: y for x, y in zip(leaves(op.output), leaves(results), strict=True) if x is not None})
        return tuple(values[x.name] for x in self.outputs)

    @functools.cached_property
    def signature(self) -> str:
        """Equal for regions that differ only in their names, as those of a model's layers or of two traces do."""
        places: dict[str, str] = {}

        def place(name: str) -> str:
            return places.setdefault(name, f"#{len(places)}")

        def describe(x: Any) -> Any:
            if isinstance(x, Number):
                return Number, [place(part) if part in x.symbols else part for part in re.split(r"(\w+)", x.name)]
            return (place(x.name), map_leaves(describe, vars(x.meta))) if isinstance(x, Value) else x

        ops = [(op.target, op.operator_arguments, op.output) for op in self.ops]
        return repr(map_leaves(describe, (self.tensors, ops, self.outputs)))
