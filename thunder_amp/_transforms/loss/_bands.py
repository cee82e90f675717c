"""The output layer and its loss, a band of rows at a time.

A band holds all that its gradient depends on but for one number, the gradient that reaches the loss. Where the forward
guesses that number, the logits are computed only once.
"""

import itertools
from collections.abc import Callable

import torch

from thunder_amp._ir import Builder, Value
from thunder_amp._transforms.loss import _softmax
from thunder_amp._transforms.loss._guess import Guesser, GuessingLoops
from thunder_amp._transforms.loss._loops import ROWS, AssemblingLoop, LoopBody, consumer_results
from thunder_amp._transforms.loss._match import Layer, Loss, LossBackward
from thunder_amp._transforms.passes import Context

aten = torch.ops.aten

# Each band reads the whole weight and adds to its gradient, which must be little beside the band's products.
LEAST_HEIGHT, _MOST_HEIGHT = 256, 1024
_USUAL_COUNT = 8


def suits(loss: Loss, backward: LossBackward, layer: Layer) -> bool:
    logits = loss.logits.meta
    if logits.device.type != "cpu":
        return False  # the host would have to wait for the gradient in order to check the guess
    if logits.dtype is torch.float16:
        return False  # a band's share of the weight's gradient could overflow where the whole does not
    if loss.nll.output[0].meta.shape:
        return False  # each row gets a gradient of its own
    if loss.sums or any(step.rows is not None for step in backward.steps):
        return False  # label smoothing brings a second gradient
    if not layer.consumers or any(consumer.foreign is not None for consumer in layer.consumers):
        return False
    rows, inner = layer.product.args[-2].meta.example_shape
    trains_weight = any(consumer.is_product and not consumer.sums_classes for consumer in layer.consumers)
    # A band, and the weight's gradient that is held early, must be small beside the logits.
    return bool(4 * (LEAST_HEIGHT + inner * trains_weight) <= rows)


def _bands(rows: int) -> list[tuple[int, int]]:
    height = min(max(rows // _USUAL_COUNT, LEAST_HEIGHT), _MOST_HEIGHT)
    count = max(rows // height, 1)
    starts = [rows * index // count for index in range(count + 1)]
    return [(start, end - start) for start, end in itertools.pairwise(starts)]


class _BandBody(LoopBody):
    """Begins with the log-probability of each row's target."""

    def __init__(self, outer: Builder, layer: Layer, columns: Value, target: Value) -> None:
        super().__init__(layer, outer.names, ROWS, _bands)
        self._columns, self._target = self.take(columns), self.take(target, rows=0)
        build = self.build
        self._highest, exponentials, picked = _softmax.statistics(
            build, self.logits, self._columns, self._target, False
        )
        self._log_sum = build.pointwise(aten.log.default, exponentials)
        self.picked = _softmax.log_probabilities(build, picked, self._highest, self._log_sum)

    def gradient(self, at_target: Value, rounding: _softmax.RoundingDtypes) -> Value:
        rows = _softmax.RowGradients(self._target, self._highest, self._log_sum, self.take(at_target, rows=0))
        return _softmax.gradient(self.build, self.logits, self._columns, rows, rounding)


class Bands:
    """Writes the loop into the forward. `backward` then writes the line that checks the guess."""

    def __init__(
        self,
        build: Builder,
        layer: Layer,
        columns: Value,
        target: Value,
        loss: Value,
        to_rows: Callable[[Value], Value],
        rounding: _softmax.RoundingDtypes,
        context: Context,
    ) -> None:
        """`to_rows` gives each row's gradient at its target, from the gradient of `loss`."""
        guesser, name = Guesser(), build.names.numbered("guess_gradient")
        self._layer = layer
        self._guess = build.call(guesser, (loss.meta.dtype,), build.like(loss.meta), name=name)
        self._at_target = to_rows(self._guess)

        body = _BandBody(build, layer, columns, target)
        loss_alone, for_loss = body.loop(AssemblingLoop, [(body.picked,)], context, result_dims=[0])
        body = _BandBody(build, layer, columns, target)
        gradient = body.gradient(self._at_target, rounding)
        shares, dims = zip(*(body.consume(consumer, gradient) for consumer in layer.consumers), strict=True)
        with_gradients, self._for_gradients = body.loop(
            AssemblingLoop, [(body.picked,), *shares], context, result_dims=[0, *dims]
        )

        self._loops = GuessingLoops(guesser, loss_alone, with_gradients, rounding.gradient)
        self.picked, self._guessed = build.value(target.meta.shape, torch.float32), consumer_results(build, layer)
        args = self._guess, for_loss, self._for_gradients, [list(x.meta.shape) for x in self._guessed]
        build.call(
            self._loops.forward, args, [self.picked, *self._guessed], name=build.names.numbered("banded_softmax")
        )

    def backward(self, build: Builder, incoming: Value, at_target: Value) -> list[Value]:
        """The results of the consumers of the logits' gradient."""
        # The forward's loop once more, with what follows from the true gradient in the place of the guess.
        for_gradients = [at_target if x is self._at_target else x for x in self._for_gradients]
        args, outputs = (incoming, self._guess, self._guessed, for_gradients), consumer_results(build, self._layer)
        build.call(self._loops.backward, args, outputs, name=build.names.numbered("banded_softmax_backward"))
        return outputs
