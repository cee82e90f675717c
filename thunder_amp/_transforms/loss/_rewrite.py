"""Puts the fused loss in the place of each cross-entropy that was found."""

import functools
from collections.abc import Container
from typing import Any

import torch

from thunder_amp import _buffers
from thunder_amp._ir import Builder, Op, Storages, Value, in_dependency_order, product, replaced
from thunder_amp._transforms.loss import _blocks, _rows, _softmax
from thunder_amp._transforms.loss._match import CHOICES, Layer, Loss, LossBackward, Matcher
from thunder_amp._transforms.passes import Context, Pair, aligned, rejoined

aten = torch.ops.aten


def fuse_losses(pair: Pair, context: Context) -> Pair:
    """Needs simplified traces. Leaves them without log-probabilities of many classes, where only a loss reads those."""
    if not any(op.target is aten.nll_loss_forward.default for op in pair.forward.ops):
        return pair
    forward, backward = aligned(pair)
    matcher, memory = Matcher(forward, backward), _Writers(Pair(forward, backward), context.weights)
    order = {op: index for index, op in enumerate(forward.ops)}
    replacements: dict[Op, list[Op]] = {}
    for loss in matcher.losses():
        # Op by op, the fused form would make more passes over the logits than torch's own kernels do.
        if context.select(loss.softmax) is None or memory.is_written(loss):
            continue
        if any(order[op] < order[loss.nll] for op in loss.sums):
            continue
        layer = matcher.layer(loss)
        if layer is not None and not (_blocks.block_width(layer) and memory.can_repeat(layer)):
            layer = None
        replacements |= _Rewriter(
            loss, layer, Builder(forward.namer, loss.nll.site, loss.logits.meta.device), memory, context
        ).run()
    if not replacements:
        return pair
    backward_ops = in_dependency_order(replaced(backward, replacements)) if backward else []
    return rejoined("Fusion of the loss", Pair(forward, backward), replaced(forward, replacements), backward_ops)


class _Writers:
    """Who else may write into what the fused loss reads later than the plain one did."""

    def __init__(self, pair: Pair, weights: Container[str]) -> None:
        outputs, saved = pair.forward.results
        self._storages = storages = Storages(pair.forward)
        self._backward = pair.backward and Storages(pair.backward)
        self._returned = storages.groups(x.name for x in outputs) - {Storages.INPUTS}
        self._saved, self._weights = {storages.base(x.name) for x in saved}, weights

    def _is_mutated(self, value: Value) -> bool:
        return self._storages.group(value.name) in self._storages.mutated

    def is_written(self, loss: Loss) -> bool:
        if self._backward and any(
            self._backward.group(op.output.name) in self._backward.mutated for op in loss.backward_ops
        ):
            return True
        return any(self._is_mutated(x) for op in (*loss.path, loss.softmax) for x in op.tensors)

    def is_returned(self, value: Value) -> bool:
        return self._storages.group(value.name) in self._returned

    def is_callers(self, value: Value) -> bool:
        return self._storages.group(value.name) in (Storages.INPUTS, *self._returned)

    def can_repeat(self, layer: Layer) -> bool:
        operands = layer.product.args
        bases = {self._storages.base(x.name) for x in operands if self.is_callers(x)} if self._backward else set()
        # The backward would read them, and eager's does not.
        return not any(map(self._is_mutated, operands)) and all(x in self._saved or x in self._weights for x in bases)


class _Rewriter:
    def __init__(self, loss: Loss, layer: Layer | None, build: Builder, memory: _Writers, context: Context) -> None:
        self._loss, self._layer, self._build, self._memory, self._context = loss, layer, build, memory, context
        meta = loss.logits.meta
        self._classes, self._count, self._device = meta.shape[-1], product(*meta.shape[:-1]), meta.device
        self._width = (_blocks.block_width(layer) or 0) if layer else 0
        self._replacements: dict[Op, list[Op]] = {}
        self._rows = self._chosen_rows()
        self._target = self._column(_rows.target_columns, loss.nll.args[1], self._classes, self._rows, self._count)
        self._logits = build.reshape(loss.logits, (self._count, self._classes))

    def _builder(self, op: Op) -> Builder:
        """For the lines that take the place of `op`."""
        build = Builder(self._build.names, op.site, self._device)
        self._replacements[op] = build.ops
        return build

    def _column(self, target: Any, *args: Any) -> Value:
        column: Value = self._build.call(target, args, self._build.value((self._count, 1), torch.int32))
        return column

    def _columns(self, build: Builder) -> Value:
        columns: Value = build.call(
            _rows.class_numbers, (self._classes, self._device), build.value([self._classes], torch.int32)
        )
        return columns

    def _chosen_rows(self) -> Value | None:
        loss, build = self._loss, self._build
        if not any(op.target in CHOICES for op in loss.path):
            return None
        steps: list[list[Any]] = []
        for op in loss.path:
            if op.target in CHOICES:
                steps.append(["slice" if op.target is aten.slice.Tensor else "select", *op.args[1:]])
            elif op.output.meta.shape != op.args[0].meta.shape:
                steps.append(["reshape", [*op.output.meta.shape[:-1], 1]])
        arguments = list(loss.logits.meta.shape[:-1]), steps, self._device
        rows: Value = build.call(_rows.chosen_rows, arguments, build.value(loss.nll.args[1].meta.shape, torch.int64))
        return rows

    def run(self) -> dict[Op, list[Op]]:
        loss, build, classes = self._loss, self._build, self._classes
        self._replacements[loss.nll] = build.ops
        arguments = self._columns(build), self._target, bool(loss.sums)
        if self._layer is None:
            highest, exponentials, picked, *total = _softmax.statistics(build, self._logits, *arguments)
        else:
            highest, exponentials, picked, *total = _blocks.statistics(
                build, self._layer, self._width, *arguments, self._context
            )
        log_probabilities, *of_nll = loss.nll.args
        dtype = loss.softmax.output.meta.dtype
        outputs = build.like(highest.meta), build.value((log_probabilities.meta.shape[0], 1), dtype)
        log_sum, picked = build.call(
            _rows.picked_log_probabilities, (highest, exponentials, picked, self._rows, dtype), outputs
        )
        build.call(
            _rows.nll_of_picked, (build.cast(picked, log_probabilities.meta.dtype), *of_nll, classes), loss.nll.output
        )
        for op in loss.sums:
            like = list(op.output.meta.shape), op.output.meta.dtype
            self._builder(op).call(
                _rows.summed_log_probabilities, (highest, log_sum, *total, self._rows, classes, *like), op.output
            )
        if loss.backward is not None:
            self._rewrite_backward(loss.backward, highest, log_sum)
        return self._replacements

    def _rewrite_backward(self, backward: LossBackward, highest: Value, log_sum: Value) -> None:
        loss, old = self._loss, backward.last.output
        build = self._builder(backward.last)
        rows = _softmax.RowGradients(self._target, highest, log_sum, *self._row_gradients(build, backward))
        rounding = _softmax.RoundingDtypes(loss.softmax.output.meta.dtype, old.meta.dtype, self._rows is not None)
        columns = self._columns(build)
        if self._layer is not None:
            self._replacements |= _blocks.gradients(
                build, self._layer, self._width, columns, rows, rounding, self._context
            )
            return
        logits = self._logits
        if self._memory.is_callers(loss.logits):
            # Eager does not save the logits, so the caller is free to write into them.
            # On CUDA, `record_stream` would ignore a tensor that has a lazy copy.
            is_lazy = self._device.type == "cpu" and self._memory.is_returned(loss.logits)
            copy = _buffers.copy_on_write if is_lazy else aten.clone.default
            logits = self._build.call(copy, (logits,), self._build.like(logits.meta))
        build.view(
            aten.reshape.default, (_softmax.gradient(build, logits, columns, rows, rounding), list(old.meta.shape)), old
        )

    def _row_gradients(self, build: Builder, backward: LossBackward) -> list[Value]:
        """Follows the gradient of the log-probabilities with two numbers for each row, in place of the whole row."""
        grad, log_probabilities, *of_nll = backward.nll.args
        shape = log_probabilities.meta.shape[0], 1
        at_target = build.call(
            _rows.nll_gradient_of_picked, (grad, *of_nll, self._classes), build.value(shape, grad.meta.dtype)
        )
        elsewhere = None
        for op, rows, roundings in backward.steps:
            dtype = op.output.meta.dtype
            if op.is_cast:
                at_target, elsewhere = build.cast(at_target, dtype), elsewhere and build.cast(elsewhere, dtype)
            elif rows is not None:
                added = build.call(_rows.first_column, (rows,), build.value(shape, rows.meta.dtype))
                added = functools.reduce(build.cast, roundings, added)
                at_target = build.pointwise(aten.add.Tensor, at_target, added, dtype=dtype)
                elsewhere = (
                    added if elsewhere is None else build.pointwise(aten.add.Tensor, elsewhere, added, dtype=dtype)
                )
        outputs = [build.value((self._count, 1), torch.float32) for _ in range(3)]
        build.call(_rows.row_gradients, (at_target, elsewhere, self._classes, self._rows, self._count), outputs)
        return outputs
