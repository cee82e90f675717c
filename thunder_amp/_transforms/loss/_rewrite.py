"""Puts the fused loss in the place of each cross-entropy that was found."""

import functools
from collections.abc import Container, Sequence
from typing import Any

import torch

from thunder_amp import _buffers
from thunder_amp._ir import Builder, Op, Storages, Value, in_dependency_order, replaced, size_product
from thunder_amp._transforms.loss import _bands, _blocks, _calls, _loops, _rows, _softmax
from thunder_amp._transforms.loss._match import CHOICES, GradientStep, Layer, Loss, LossBackward, Matcher
from thunder_amp._transforms.passes import Context, Pair, aligned, rejoined

aten = torch.ops.aten


def is_loss_step(op: Op) -> bool:
    """Whether it is one of the loops and functions of a fused loss, which do nothing but call kernels."""
    return getattr(op.target, "__module__", None) in (_calls.__name__, _loops.__name__)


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
        build = Builder(forward.namer, loss.nll.site, loss.logits.meta.device)
        replacements |= _Rewriter(loss, layer, build, memory, context).run()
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
        gradients = [op.output.name for op in loss.backward_ops]
        if self._backward and not self._backward.mutated.isdisjoint(self._backward.groups(gradients)):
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
        self._classes, self._count, self._device = meta.shape[-1], size_product(*meta.shape[:-1]), meta.device
        self._width = (_blocks.block_width(layer) or 0) if layer else 0
        self._replacements: dict[Op, list[Op]] = {}
        self._rows = self._chosen_rows()
        self._nll = _rows.Nll(*loss.nll.args[1:])
        columns = _rows.target_columns(build, self._nll.target, self._classes)
        self._target = self._spread(build, columns, _softmax.DROPPED)
        self._as_one_class = _rows.as_one_class(build, self._nll, self._classes)
        self._logits = self._as_matrix(loss.logits)

    def _as_matrix(self, logits: Value) -> Value:
        build, meta = self._build, logits.meta
        if len(meta.shape) != 2 and not meta.contiguous:  # `reshape` would copy for some sizes, and view for others
            copy = build.value(meta.shape, meta.dtype)
            logits = build.call(aten.clone.default, (logits,), copy, kwargs={"memory_format": torch.contiguous_format})
        return build.reshape(logits, (self._count, self._classes))

    def _builder(self, op: Op) -> Builder:
        """For the lines that take the place of `op`."""
        build = Builder(self._build.names, op.site, self._device)
        self._replacements[op] = build.ops
        return build

    def _spread(self, build: Builder, column: Value, fill: int) -> Value:
        """From the rows of the loss to the rows of the logits."""
        if self._rows is None:
            return column
        output = build.value((self._count, 1), column.meta.dtype)
        build.call(_calls.spread, (column, self._rows, self._count, fill), output)
        return output

    def _chosen(self, build: Builder, column: Value) -> Value:
        """From the rows of the logits to the rows of the loss."""
        if self._rows is None:
            return column
        output = build.value((self._rows.meta.shape[0], 1), column.meta.dtype)
        build.call(aten.index_select.default, (column, 0, self._rows), output)
        return output

    def _columns(self, build: Builder) -> Value:
        columns: Value = build.call(
            _calls.class_numbers, (self._classes, self._device), build.value([self._classes], torch.int32)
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
        rows: Value = build.call(_calls.chosen_rows, arguments, build.value(loss.nll.args[1].meta.shape, torch.int64))
        return rows

    def run(self) -> dict[Op, list[Op]]:
        loss, layer = self._loss, self._layer
        self._replacements[loss.nll] = self._build.ops
        if layer is not None and loss.backward is not None and _bands.suits(loss, loss.backward, layer):
            self._rewrite_in_bands(layer, loss.backward)
        else:
            self._rewrite_with_statistics()
        return self._replacements

    def _rewrite_in_bands(self, layer: Layer, backward: LossBackward) -> None:
        build, (result, total_weight) = self._build, self._loss.nll.output
        arguments = self._as_one_class, total_weight.meta.dtype, *self._nll
        early_total = build.call(_calls.total_weight, arguments, build.like(total_weight.meta))

        def to_rows(guess: Value) -> Value:
            return self._row_gradients(build, backward.steps, guess, self._nll, early_total)[0]

        columns, rounding = self._columns(build), self._rounding(backward)
        bands = _bands.Bands(build, layer, columns, self._target, result, to_rows, rounding, self._context)
        self._rewrite_nll(bands.picked)
        later = self._builder(backward.last)
        actual = self._actual_row_gradients(later, backward)[0]
        self._rewrite_consumers(layer, bands.backward(later, backward.nll.args[0], actual))

    def _rewrite_with_statistics(self) -> None:
        """The forward saves two numbers for each row, from which the backward makes the logits' gradient."""
        loss, build = self._loss, self._build
        arguments = self._columns(build), self._target, bool(loss.sums)
        if self._layer is None:
            highest, exponentials, picked, *total = _softmax.statistics(build, self._logits, *arguments)
        else:
            highest, exponentials, picked, *total = _blocks.statistics(
                build, self._layer, self._width, *arguments, self._context
            )
        log_sum = build.pointwise(aten.log.default, exponentials)
        self._rewrite_nll(_softmax.log_probabilities(build, picked, highest, log_sum))
        for op in loss.sums:
            self._rewrite_sum(op, total[0], highest, log_sum)
        if loss.backward is not None:
            self._rewrite_backward(loss.backward, highest, log_sum)

    def _rewrite_nll(self, picked: Value) -> None:
        """`picked` is the log-probability of each row's target."""
        loss, build = self._loss, self._build
        rounded = build.cast(build.cast(picked, loss.softmax.output.meta.dtype), loss.nll.args[0].meta.dtype)
        build.call(
            _calls.nll_of_picked, (self._chosen(build, rounded), self._as_one_class, *self._nll), loss.nll.output
        )

    def _rewrite_consumers(self, layer: Layer, results: Sequence[Value]) -> None:
        for consumer, result in zip(layer.consumers, results, strict=True):
            old = consumer.op.output
            self._builder(consumer.op).view(aten.reshape.default, (result, list(old.meta.shape)), old)

    def _rounding(self, backward: LossBackward) -> _softmax.RoundingDtypes:
        dtypes = self._loss.softmax.output.meta.dtype, backward.last.output.meta.dtype
        return _softmax.RoundingDtypes(*dtypes, drops_rows=self._rows is not None)

    def _rewrite_sum(self, op: Op, total: Value, highest: Value, log_sum: Value) -> None:
        """`op` sums each row's log-probabilities, and `total` is the sum of its logits."""
        build, old = self._builder(op), op.output
        for_all = (build.pointwise(aten.mul.Tensor, x, self._classes) for x in (highest, log_sum))
        summed = build.cast(_softmax.log_probabilities(build, total, *for_all), old.meta.dtype)
        build.view(aten.reshape.default, (self._chosen(build, summed), list(old.meta.shape)), old)

    def _rewrite_backward(self, backward: LossBackward, highest: Value, log_sum: Value) -> None:
        loss, old = self._loss, backward.last.output
        build = self._builder(backward.last)
        rows = _softmax.RowGradients(self._target, highest, log_sum, *self._actual_row_gradients(build, backward))
        rounding, columns = self._rounding(backward), self._columns(build)
        if self._layer is not None:
            results = _blocks.gradients(build, self._layer, self._width, columns, rows, rounding, self._context)
            self._rewrite_consumers(self._layer, results)
            return
        logits = self._logits
        if self._memory.is_callers(loss.logits):
            # Eager does not save the logits, so the caller is free to write into them.
            # On CUDA, `record_stream` would ignore a tensor that has a lazy copy.
            is_lazy = self._device.type == "cpu" and self._memory.is_returned(loss.logits)
            copy = _buffers.copy_on_write if is_lazy else aten.clone.default
            logits = self._build.call(copy, (logits,), self._build.like(logits.meta))
        gradient = _softmax.gradient(build, logits, columns, rows, rounding)
        build.view(aten.reshape.default, (gradient, list(old.meta.shape)), old)

    def _actual_row_gradients(self, build: Builder, backward: LossBackward) -> list[Value]:
        grad, _, *of_nll, total_weight = backward.nll.args
        return self._row_gradients(build, backward.steps, grad, _rows.Nll(*of_nll), total_weight)

    def _row_gradients(
        self, build: Builder, steps: Sequence[GradientStep], grad: Value, nll: _rows.Nll, total_weight: Value
    ) -> list[Value]:
        """Follows the gradient of the log-probabilities with two numbers for each row, in place of the whole row.

        Gives `at_target` of `RowGradients`, and with label smoothing also `elsewhere` and `total`.
        """
        at_target = _rows.gradient_at_target(build, grad, nll, total_weight)
        shape = at_target.meta.shape
        elsewhere = None
        for op, rows, roundings in steps:
            dtype = op.output.meta.dtype
            if op.is_cast:
                at_target = build.cast(at_target, dtype)
                elsewhere = None if elsewhere is None else build.cast(elsewhere, dtype)
            elif rows is not None:
                added = build.call(_calls.first_column, (rows,), build.value(shape, rows.meta.dtype))
                added = functools.reduce(build.cast, roundings, added)
                at_target = build.pointwise(aten.add.Tensor, at_target, added, dtype=dtype)
                elsewhere = (
                    added if elsewhere is None else build.pointwise(aten.add.Tensor, elsewhere, added, dtype=dtype)
                )
        at_target = self._spread(build, build.cast(at_target, torch.float32), 0)
        if elsewhere is None:
            return [at_target]
        elsewhere = self._spread(build, build.cast(elsewhere, torch.float32), 0)
        of_others = build.pointwise(aten.mul.Tensor, elsewhere, self._classes - 1)
        return [at_target, elsewhere, build.pointwise(aten.add.Tensor, at_target, of_others)]
