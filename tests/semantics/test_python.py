"""What a function does besides computing tensors: its writes, its results' types, its errors."""

import collections
import contextvars
import copy
import dataclasses
import functools
import traceback

import pytest
import thunder
import torch
from torch import nn

import thunder_amp
from tests.helpers import assert_like_eager, gradients, unfused

CALLS = 0


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(2))
        self.steps, self.history, self.counts = 0, [], collections.defaultdict(int)

    def forward(self, x):
        self.average = 0.5 * self.average + x
        self.steps += 1
        self.history.append({"x": x * self.steps})
        self.counts["calls"] += 1
        self.last = x + 1
        return self.last * 2


def test_writes_happen_on_every_call():
    made = []

    def scenario(jit):
        model = Stateful()
        made.append(jit(model))
        outputs = [made[-1](torch.randn(2)) for _ in range(8)]
        return outputs, model.average, model.steps, model.history, dict(model.counts), model.last

    assert_like_eager(scenario)
    assert thunder.cache_misses(made[-1]) <= 4  # a counter becomes a symbol


def test_writes_to_globals_cells_containers_and_context_variables(capsys):
    def scenario(jit):
        globals()["CALLS"], total, variable = 0, None, contextvars.ContextVar("variable")

        def write(x, stack, table):
            global CALLS
            nonlocal total
            CALLS, total = CALLS + 1, x.sum()
            stack.insert(0, stack.pop() + x)
            table.update(latest=x * 2)
            table.pop("old", None)
            variable.set(x + 1)
            print("x is", x * 1)

        fn, stack, table, seen = jit(write), [torch.ones(2), torch.zeros(2)], {"old": 1}, []
        for _ in range(3):
            fn(torch.randn(2), stack, table)
            seen.append((CALLS, total, list(stack), dict(table), variable.get()))
        return seen, capsys.readouterr().out

    assert_like_eager(scenario)


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    parts: list


def test_results_are_made_afresh():
    def build(x, given):
        result = Result(x + 1, [x.max(0), x.shape, {1, 2}, collections.OrderedDict(a=x * 2)])
        return result, result.parts, given, x, lambda: result.value, copy.copy(given)

    fn, x, given = unfused(build), torch.randn(3), Result(torch.ones(1), [])
    first, second = fn(x, given), fn(x + 1, given)
    assert first[0] is not second[0] and first[1] is first[0].parts and first[2] is given and first[3] is x
    assert first[5] is not given and first[5].value is given.value
    assert torch.equal(first[4](), x + 1) and torch.equal(second[4](), x + 1 + 1)
    assert_like_eager(lambda jit: jit(build)(x, given)[1])


def test_results_keep_their_attributes_and_their_maxlen():
    class Window(collections.deque):
        pass

    def build(x):
        shift = functools.partial(torch.add, x * 2)
        shift.label = "shift"
        return shift, Window([x + 1], 3), collections.deque([x + 2], 2)

    def scenario(jit):
        shift, *windows = jit(build)(torch.ones(2))
        return shift(1), vars(shift), [(type(window), list(window), window.maxlen) for window in windows]

    assert_like_eager(scenario)


def test_python_constructs():
    def tangle(x, *rest, **named):
        def scaled():
            try:
                yield from (x * k for k in range(1, 3))
            finally:
                done.append(True)

        done = []
        first, *others = scaled()
        match named:
            case {"shift": shift}:
                first = first + shift
        return sum(others, first) % 3, [*zip(rest, "ab", strict=False)], done, 1 / x.sum(axis=0), f"{x.ndim:02d}"

    assert_like_eager(lambda jit: jit(tangle)(torch.randn(2, 2), 4, 5, shift=2))


def test_numbers_and_shapes_that_depend_on_values():
    def select(x):
        positive = x[x > 0]
        return positive * x.sum().item(), positive.shape[0], x.argmax().item(), torch.nonzero(x < 0)

    def scenario(jit):
        fn, seen = jit(select), []
        for x in (torch.randn(9, requires_grad=True) for _ in range(3)):
            seen += [result := fn(x), gradients(result[0], x)]
        return seen

    assert_like_eager(scenario)


def test_random_ops_draw_eagers_numbers():
    def draw(x, generator):
        skipped = torch.rand([]) < 0.0
        return torch.randn_like(x), torch.dropout(x, 0.5, True), torch.rand(2, generator=generator), bool(skipped)

    def scenario(jit):
        fn, generator = jit(draw), torch.Generator().manual_seed(1)
        return [fn(torch.ones(6), generator) for _ in range(2)], torch.rand(1)

    assert_like_eager(scenario)


def test_compiled_functions_inside_are_traced_with_the_rest():
    def scenario(jit):
        layer, inner = jit(nn.Linear(2, 2)), jit(lambda x: x.sin())
        with torch.autocast("cpu"):
            return jit(lambda x: inner(layer(x)))(torch.ones(2))

    assert_like_eager(scenario)


def test_a_branch_on_values_names_the_line_and_the_way_out():
    def branch(x):
        try:
            return x if x.sum() > 0 else -x
        except Exception:  # catching the error must not hide it
            return x

    line = branch.__code__.co_firstlineno + 2
    with pytest.raises(thunder_amp.UnsupportedError, match=rf'test_python.py:{line}.*backend="thunder_amp"'):
        unfused(branch, fullgraph=True)(torch.ones(2))


def test_eagers_own_errors_keep_their_type_and_line():
    def multiply(x):
        return x @ x

    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        unfused(multiply, fullgraph=True)(torch.ones(2, 3))
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert any(frame.line == "return x @ x" for frame in frames) and len(frames) < 20


def test_a_failed_compilation_leaves_nothing_behind():
    def fail_if(x, log, fail):
        with torch.autocast("cpu"), torch.no_grad():
            log.append(x * 2)
            return x @ x if not fail or x.sum() > 0 else x

    fn, log = unfused(fail_if, fullgraph=True), []
    with pytest.raises(thunder_amp.UnsupportedError):
        fn(torch.ones(2, 2), log, True)
    assert log == [] and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert fn(torch.ones(2, 2), log, False).dtype is torch.bfloat16 and len(log) == 1
