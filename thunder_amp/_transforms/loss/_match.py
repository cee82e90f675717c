"""Finds a cross-entropy in a forward and its backward, and the output layer in front of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thunder_amp._ir import Flow, Op, Trace, Value
from thunder_amp._transforms.matmul import is_linear

aten = torch.ops.aten

# With fewer classes the log-probabilities are no burden, and torch's own ops need fewer calls.
LEAST_CLASSES = 512
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
# The ops that choose some rows, and their backwards.
CHOICES: dict[Any, Any] = {
    aten.slice.Tensor: aten.slice_backward.default,
    aten.select.int: aten.select_backward.default,
}


class GradientStep(NamedTuple):
    """A cast or a reshape of the log-probabilities' gradient, or the addition of one number to each of its rows."""

    op: Op
    rows: Value | None = None  # those numbers, expanded
    roundings: Sequence[torch.dtype] = ()  # that they go through before they are added


@dataclass
class LossBackward:
    nll: Op
    steps: list[GradientStep]  # from `nll` to `softmax`
    softmax: Op
    path: list[Op]  # from `softmax` to the gradient of the logits

    @property
    def last(self) -> Op:
        return self.path[-1] if self.path else self.softmax


@dataclass
class Loss:
    path: list[Op]  # from the logits to `softmax`. These only choose rows, copy them or widen them.
    softmax: Op
    nll: Op
    sums: list[Op]  # of each row's log-probabilities, for label smoothing
    backward: LossBackward | None

    @property
    def logits(self) -> Value:
        logits: Value = (self.path[0] if self.path else self.softmax).args[0]
        return logits

    @property
    def backward_ops(self) -> list[Op]:
        back = self.backward
        return [back.nll, *(step.op for step in back.steps), back.softmax, *back.path] if back else []


class Consumer(NamedTuple):
    """A product or a sum over the rows that reads the gradient of the logits."""

    op: Op
    position: int  # of the gradient among its arguments
    transposed: bool  # whether it gets the gradient with the classes first
    foreign: Value | None = None  # its other factor, unless that is the layer's own input or weight

    @property
    def is_product(self) -> bool:
        return self.op.target is aten.mm.default

    @property
    def sums_classes(self) -> bool:
        return self.is_product and (self.position == 0) != self.transposed


@dataclass
class Layer:
    """A product that makes the logits, and the only ops that read their gradient."""

    product: Op
    consumers: list[Consumer]


class Matcher:
    def __init__(self, forward: Trace, backward: Trace | None) -> None:
        self._forward, self._returned = forward, {x.name for x in forward.results[0]}
        self._flow, self._back = Flow(forward), Flow(backward) if backward else None

    def losses(self) -> Iterator[Loss]:
        for op in self._forward.ops:
            if op.target is aten._log_softmax.default and (loss := self._loss(op)) is not None:
                yield loss

    def _readers(self, value: Value) -> list[Op]:
        """In both traces. Being saved is not being read."""
        forward = [
            op for op in self._flow.readers(value) if op is not self._forward.end or value.name in self._returned
        ]
        return forward + (self._back.readers(value) if self._back else [])

    def _loss(self, softmax: Op) -> Loss | None:
        meta = softmax.args[0].meta
        classes = meta.shape[-1] if meta.shape else 0
        if not isinstance(classes, int) or classes < LEAST_CLASSES or meta.dtype not in _FLOATS or not meta.numel:
            return None
        if softmax.args[1] not in (-1, len(meta.shape) - 1) or not meta.contiguous:
            return None
        users: dict[Any, list[Op]] = {
            aten.nll_loss_forward.default: [],
            aten.nll_loss_backward.default: [],
            aten._log_softmax_backward_data.default: [],
            aten.sum.dim_IntList: [],
        }
        waiting = [softmax.output]
        while waiting:
            for op in self._readers(waiting.pop()):
                if _keeps_rows(op) and op.target not in CHOICES:
                    waiting.append(op.output)
                elif op.target in users:
                    users[op.target].append(op)
                else:
                    return None
        nlls, nll_backwards, softmax_backwards, sums = users.values()
        if len(nlls) != 1 or len(nlls[0].args[0].meta.shape) != 2 or nlls[0].args[1].meta.dtype is not torch.int64:
            return None
        if not all(map(self._sums_rows, sums)):
            return None
        path = self._path_to(softmax)
        if not nll_backwards and not softmax_backwards:
            return Loss(path, softmax, nlls[0], sums, None)
        if len(nll_backwards) != 1 or len(softmax_backwards) != 1:
            return None
        if (steps := self._steps(nll_backwards[0], softmax_backwards[0])) is None:
            return None
        # The path is followed only as far as nothing else adds to the gradient on the way.
        while (mirror := self._mirror(path, softmax_backwards[0])) is None:
            path = path[1:]
        return Loss(path, softmax, nlls[0], sums, LossBackward(nll_backwards[0], steps, softmax_backwards[0], mirror))

    def _sums_rows(self, op: Op) -> bool:
        is_forward = self._flow.maker(op.output) is op
        return is_forward and list(op.args[1] or ()) in ([-1], [len(op.args[0].meta.shape) - 1])

    def _path_to(self, softmax: Op) -> list[Op]:
        path: list[Op] = []
        while (op := self._flow.maker((path[0] if path else softmax).args[0])) is not None and _keeps_rows(op):
            path.insert(0, op)
        while path and not path[0].args[0].meta.contiguous:
            del path[0]
        return path

    def _steps(self, nll: Op, softmax: Op) -> list[GradientStep] | None:
        assert self._back is not None
        steps, value = [], nll.output
        while (op := self._back.only_reader(value)) is not softmax:
            if op is None or (step := self._step(op, value)) is None:
                return None
            if op.output.meta.shape[-1:] != value.meta.shape[-1:] or op.output.meta.numel != value.meta.numel:
                return None
            steps.append(step)
            value = op.output
        return steps if softmax.args[0].name == value.name else None

    def _step(self, op: Op, value: Value) -> GradientStep | None:
        assert self._back is not None
        if op.is_cast or op.target in _RESHAPES:
            return GradientStep(op)
        if op.target is not aten.add.Tensor or op.kwargs or len(op.reads) != 2:
            return None
        left, right = op.args
        other = right if left.name == value.name else left
        roundings: list[torch.dtype] = []
        while (cast := self._back.maker(other)) is not None and cast.is_cast:
            other, roundings = cast.args[0], [other.meta.dtype, *roundings]
        is_by_row = isinstance(other, Value) and other.meta.shape == value.meta.shape and other.meta.strides[-1] == 0
        return GradientStep(op, other, roundings) if is_by_row else None

    def _mirror(self, path: list[Op], softmax: Op) -> list[Op] | None:
        """The backward's ops that undo `path`."""
        assert self._back is not None
        if not path:
            return []
        logits, choices = path[0].args[0].meta, [op for op in path if op.target in CHOICES]
        mirror: list[Op] = []
        value = softmax.output
        while choices or value.meta.dtype is not logits.dtype or not value.meta.contiguous:
            if (op := self._back.only_reader(value)) is None:
                return None
            if choices and _undoes(op, choices[-1]):
                choices.pop()
            elif not (op.is_cast and op.output.meta.dtype is logits.dtype) and op.target not in _RESHAPES:
                return None
            mirror.append(op)
            value = op.output
        return mirror if value.meta.numel == logits.numel else None

    def layer(self, loss: Loss) -> Layer | None:
        """The output layer, if nothing but the loss needs its result."""
        product = self._flow.maker(loss.logits)
        if product is None or not is_linear(product):
            return None
        if any(len(self._readers(op.args[0])) != 1 for op in (*loss.path, loss.softmax)):
            return None
        consumers = self._consumers(loss.backward.last.output, False) if loss.backward else []
        return None if consumers is None else Layer(product, [self._with_factor(c, product) for c in consumers])

    def _with_factor(self, consumer: Consumer, product: Op) -> Consumer:
        if not consumer.is_product:
            return consumer
        other, own = consumer.op.args[1 - consumer.position], product.args[-1 if consumer.sums_classes else -2]
        (name, is_flipped), (own_name, is_own_flipped) = self._before_transposes(other), self._before_transposes(own)
        is_own = name == own_name and (is_flipped == is_own_flipped) == consumer.transposed
        return consumer if is_own else consumer._replace(foreign=other)

    def _before_transposes(self, matrix: Value) -> tuple[str, bool]:
        """The name of the matrix that it is a view of, and whether it is that one's transpose."""
        assert self._back is not None
        op = self._back.maker(matrix) or self._flow.maker(matrix)
        if op is None or op.target is not aten.t.default:
            return matrix.name, False
        name, is_flipped = self._before_transposes(op.args[0])
        return name, not is_flipped

    def _consumers(self, gradient: Value, transposed: bool) -> list[Consumer] | None:
        assert self._back is not None
        found = []
        for op in self._back.readers(gradient):
            is_reshape = op.target in _RESHAPES and _keeps_rows(op) and not transposed
            if is_reshape or op.target is aten.t.default:
                if (behind := self._consumers(op.output, not is_reshape and not transposed)) is None:
                    return None
                found += behind
            elif op.target is aten.mm.default and len(op.reads) == 2:
                found.append(Consumer(op, int(op.args[1].name == gradient.name), transposed))
            elif op.target is aten.sum.dim_IntList and not transposed and not op.kwargs:
                if list(op.args[1] or ()) != list(range(len(gradient.meta.shape) - 1)):
                    return None
                found.append(Consumer(op, 0, False))
            else:
                return None
        return found


def _keeps_rows(op: Op) -> bool:
    """Whether each row of the result is a row of the argument, with the same values."""
    if not (op.is_cast or op.target in (*_RESHAPES, *CHOICES, aten.clone.default)):
        return False
    source, result = op.args[0].meta, op.output.meta
    if op.is_cast:
        return result.dtype is torch.float32 and source.dtype in _FLOATS
    if op.target is aten.select.int and op.args[1] % len(source.shape) == len(source.shape) - 1:
        return False
    return len(result.shape) > 1 and source.shape[-1:] == result.shape[-1:]


def _undoes(backward: Op, choice: Op) -> bool:
    if backward.target is not CHOICES[choice.target] or backward.args[0].meta.shape != choice.output.meta.shape:
        return False
    given = choice.args[1:]
    return backward.output.meta.shape == choice.args[0].meta.shape and backward.args[2:][: len(given)] == given
