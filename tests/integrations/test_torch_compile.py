"""torch.compile(backend="thunder_amp")."""

import copy
import functools
import inspect
import subprocess
import sys

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import thunder_amp
from tests.helpers import ROUNDED, assert_like_eager, assert_same, autocast_trace, casts, eager, gradients, regions

bf16 = functools.partial(torch.autocast, "cpu", dtype=torch.bfloat16)
UNFUSED = {"executors": ["torch"]}


def compiled(fn, options=None, **kwargs):
    return torch.compile(fn, backend="thunder_amp", options={**UNFUSED, **(options or {})}, **kwargs)


def step(model, *inputs, call=None):
    with bf16():
        y = (model if call is None else call)(*inputs)
    return y, gradients(y, *model.parameters())


def graphs_ops(fn):
    return [op for graph in thunder_amp.last_graphs(fn) for op in autocast_trace(graph).bound_symbols]


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.up, self.norm, self.down, self.breaks = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8), breaks

    def forward(self, x):
        h = self.up(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return x + self.down(self.norm(h).relu())


class Stack(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.layers = nn.ModuleList([Block(breaks), Block(breaks)])

    def forward(self, x):
        return self.layers[1](self.layers[0](x))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 3), nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        weights, choices = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(choices == index)
            y = y.index_add(0, rows, (expert(x[rows]) * weights[rows, None]).to(y.dtype))
        return y


@pytest.mark.slow
def test_the_backend_is_found_without_an_import():
    code = """
import sys, torch
model = torch.compile(torch.nn.Linear(4, 4), backend="thunder_amp", options={"executors": ["torch"]})
with torch.autocast("cpu"):
    model(torch.ones(2, 4))
assert "convert_element_type" in "".join(map(str, sys.modules["thunder"].last_traces(model)))
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_module_trains_as_in_eager(breaks, in_place):
    model, x = Stack(breaks), torch.randn(4, 8)
    want = step(model, x)
    if in_place:
        model.compile(backend="thunder_amp", options=UNFUSED)
    fn = model if in_place else compiled(model)
    assert_same(step(model, x, call=fn), want)
    layers = [op.site.module for op in graphs_ops(fn) if op.sym.name == "linear"]
    assert [path.rpartition(".")[2] for path in layers] == ["up", "down", "up", "down"]
    assert layers[0] == "layers.0.up"


@pytest.mark.slow
def test_casts_are_fused_and_a_changing_float_compiles_once_more():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)

    def fn(x, scale):
        return (layer(x.tanh()).float() * scale).sin()

    fused = torch.compile(fn, backend="thunder_amp")
    for scale in (0.5, 0.25, 0.75):
        with bf16(), torch.no_grad():
            assert_same(fused(x, scale), fn(x, scale), ROUNDED)
    trace = thunder.last_traces(fused)[-1]
    assert regions(trace) and not casts(trace.bound_symbols)
    assert (thunder.cache_misses(fused), thunder.cache_hits(fused)) == (1, 1)


def test_traces_name_the_users_lines_and_weights():
    fn = compiled(Stack())
    step(fn, torch.randn(4, 8))
    first = casts(autocast_trace(fn).bound_symbols)[0]
    lines, start = inspect.getsourcelines(Block.forward)
    assert first.site.filename == __file__ and "self.up(x)" in lines[first.site.line - start]
    assert "layers_1_down_weight" in str(thunder.last_traces(fn)[-1])
    assert thunder.last_backward_traces(fn)


def test_each_compiled_object_reports_its_own_last_call():
    def fn(x, twice):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos() if twice else x

    one, other = compiled(fn), compiled(fn)
    assert thunder_amp.last_graphs(one) == []
    for _ in range(2):
        one(torch.ones(2), True)
    other(torch.ones(2), False)
    assert [len(thunder_amp.last_graphs(each)) for each in (one, other)] == [2, 1]
    with pytest.raises(TypeError, match="ran 2 graphs.*last_graphs"):
        thunder.last_traces(one)
    with pytest.raises(TypeError, match="what torch.compile returned"):
        thunder_amp.last_graphs(fn)


def test_autocast_regions_stay_inside_one_graph():
    def scenario(wrap):
        def fn(x, w):
            with bf16():
                low = x @ w
                with torch.autocast("cpu", enabled=False):
                    full = x @ w
                with torch.autocast("cpu", dtype=torch.float16):
                    half = x @ w.clone()  # eager would serve the cached bfloat16 copy
                again = full @ w
            return low, full, half, again, x @ w

        w = torch.randn(8, 8, requires_grad=True)
        y = wrap(fn)(torch.randn(4, 8), w)
        return y, gradients(y[:3], w), torch.is_autocast_enabled("cpu")

    assert_like_eager(scenario, functools.partial(compiled, fullgraph=True))


def test_a_graph_break_inside_a_region():
    def scenario(wrap):
        def fn(x):
            with bf16():
                y = x @ x
                y = y @ x if y.sum() > 0 else -y @ x
            return y, x @ x

        fn = wrap(fn)
        return [fn(torch.randn(4, 4)) for _ in range(4)], torch.is_autocast_enabled("cpu")

    assert_like_eager(scenario, compiled)


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_mixture_of_experts(in_graph):
    torch.manual_seed(0)
    model = Experts()
    # A break inside a loop makes Dynamo give up the frame, and what is left to compile is each expert.
    for expert in model.experts:
        expert.forward = Block().forward if not in_graph else expert.forward
    leaves = [*model.router.parameters()]
    leaves += [p for expert in model.experts for p in expert.forward.__self__.parameters()]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=in_graph):
        fn = compiled(model, fullgraph=in_graph)
        for rows in (12, 12, 2, 20):
            x = torch.randn(rows, 8)
            with bf16():
                got = fn(x)
            with bf16():
                want = model(x)
            assert_same([got, gradients(got, *leaves)], [want, gradients(want, *leaves)])
    assert sum(op.sym.name == "linear" for op in graphs_ops(fn)) >= 4


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_dynamic_graph_is_compiled_once(dynamic):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.norm, self.rate = nn.Linear(8, 24), nn.LayerNorm(8), 0.25

        def forward(self, x, keep):
            batch, length, _ = x.shape
            q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return F.dropout(y.transpose(1, 2).flatten(2), self.rate)[:, :keep] / length

    model = Attention()
    fn = compiled(model, {"max_compilations": 1}, dynamic=dynamic)
    for length in range(9, 21):
        x, results = torch.randn(3, length, 8), []
        for call in (fn, model):
            torch.manual_seed(length)
            results.append(step(model, x, length - 4, call=call))
        assert_same(*results)
    assert (thunder.cache_misses(fn), thunder.cache_hits(fn)) == (1, 11 if dynamic else 10)


def save_matmuls(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    "how",
    [
        {"use_reentrant": False},
        {"use_reentrant": True},
        {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, save_matmuls)},
    ],
    ids=["plain", "reentrant", "selective"],
)
def test_a_checkpoint_recomputes_with_the_same_casts_and_dropout(how):
    block, x, results = Block(), torch.randn(4, 8, requires_grad=True), []

    def inner(x):
        return F.dropout(block(x), 0.5).sin()

    def outer(x):
        return checkpoint(inner, x, **how).cos()

    fn = compiled(outer, fullgraph=True)
    for call in (fn, outer):
        torch.manual_seed(0)
        results.append(step(block, x, call=call))
    assert_same(*results)
    assert "relu(" in str(thunder.last_backward_traces(fn)[-1])


def test_an_autograd_function_keeps_its_backward_and_its_region():
    class Odd(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return 3 * grad @ w.T, x.T @ grad.sign()

    def scenario(wrap):
        x, w = torch.randn(4, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
        with bf16():
            y = wrap(lambda x, w: Odd.apply(x.sin(), w).relu())(x, w)
        return y, gradients(y, x, w)

    assert_like_eager(scenario, functools.partial(compiled, fullgraph=True))


def test_cond_runs_either_branch():
    def scenario(wrap):
        def fn(x, w):
            return torch.cond(x.sum() > 0, lambda x: x @ w, lambda x: (x @ w).sin(), (x,)).cos()

        def branch(x, w):
            return (x @ w if x.sum() > 0 else (x @ w).sin()).cos()

        call, w = branch if wrap is eager else wrap(fn), torch.randn(8, 8, requires_grad=True)
        with bf16():
            results = [call(sign * torch.rand(4, 8), w) for sign in (1, -1)]
        return results, [gradients(y, w) for y in results[:1]]

    assert_like_eager(scenario, functools.partial(compiled, fullgraph=True))


def test_buffers_are_updated():
    def scenario(wrap):
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4))
        fn = wrap(model)
        return [step(model, torch.randn(3, 2, 6), call=fn) for _ in range(2)], dict(model.state_dict())

    assert_like_eager(scenario, compiled)


def test_weights_are_cast_once_until_they_change():
    model, x = Block(), torch.randn(4, 8)
    reference, fn = copy.deepcopy(model), compiled(model)
    step(model, x, call=fn)
    before = thunder_amp.cache_info()
    step(model, x, call=fn)
    after = thunder_amp.cache_info()
    assert (after.hits - before.hits, after.misses - before.misses) == (4, 0)
    for each in (model, reference):
        each.up.weight.data.mul_(2)
    assert_same(step(model, x, call=fn), step(reference, x))


@pytest.mark.parametrize("breaks", [False, True])
def test_a_policy_tells_apart_modules_that_share_a_graph(breaks):
    model, x = Stack(breaks), torch.randn(4, 8)
    with bf16():
        h = model.layers[0](x)
    want = model.layers[1](h)
    with bf16():
        assert_same(compiled(model, {"policy": {"layers.1": torch.float32}})(x), want)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"options": {"weight_cach": "auto"}}, "Did you mean 'weight_cache'"), ({"mode": "max-autotune"}, "Inductor's")],
)
def test_settings_that_would_do_nothing_are_refused(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="thunder_amp", **settings)(torch.ones(2))


def files_that_dynamo_looked_at():
    return {code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()}


@pytest.mark.parametrize("penalty", [False, True])
def test_dynamo_stays_out_of_a_backward_inside_the_compiled_function(penalty):
    def scenario(jit):
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())

        def train(x):
            with bf16():
                y = model(x)
            loss = y.float().sum()
            if penalty:
                loss = loss + torch.autograd.grad(loss, model[0].weight, create_graph=True)[0].square().sum()
            loss.backward()

        jit(train)(torch.randn(3, 8))
        return [weight.grad for weight in model.parameters()]

    torch.compiler.reset()
    assert_like_eager(scenario, compiled, ROUNDED)
    files = files_that_dynamo_looked_at()
    assert __file__ in files and not [file for file in files if "thunder_amp/_autograd" in file]


def test_dynamo_stays_out_of_a_compiled_function_that_takes_no_tensor():
    table = torch.randn(3)
    scaled = thunder_amp.jit(lambda gain: table * gain, **UNFUSED)

    def fn(x):
        for _ in range(2):  # a graph break in a loop leaves the whole function to Python
            x = x + scaled(2)
        return x

    torch.compiler.reset()
    assert_same(compiled(fn)(table), table * 5)
    assert thunder.cache_misses(scaled) == 1
    assert not [file for file in files_that_dynamo_looked_at() if "thunder_amp/_capture" in file]
