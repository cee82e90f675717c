"""What cannot be traced runs eagerly, and the modules around and inside it stay compiled."""

import contextlib
import copy
import threading
import warnings
import weakref

import pytest
import thunder
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import thunder_amp
from tests.helpers import ROUNDED, assert_like_eager, assert_same, count_warnings, gradients, unfused
from thunder_amp import FallbackWarning, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::thunder_amp.FallbackWarning")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.seen = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)), []

    def forward(self, x):
        self.seen.append(len(self.seen))
        y = self.inner(x)
        return y if y.sum() > 0 else -y.sin()


GATE_LINE = Gate.forward.__code__.co_firstlineno + 3


def network():
    return nn.Sequential(nn.Linear(4, 4), Gate(), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4)), Gate())


def train(model, compiled, steps=3):
    seen = []
    for _ in range(steps):
        with torch.autocast("cpu"):
            y = compiled(torch.randn(5, 4))
        seen += [y, gradients(y, *(x for x in model.parameters() if x.ndim == 2))]
    return seen, model[1].seen, dict(model.state_dict()), torch.rand(1)


def compiled_products(compiled):
    return {call.module for call in thunder_amp.explain(compiled).calls if call.call == "linear"}


def test_results_gradients_and_side_effects_are_eagers():
    def scenario(jit):
        model = network()
        return train(model, jit(model))

    assert_like_eager(scenario, tolerance=ROUNDED)


def test_one_warning_names_the_module_the_line_and_the_cause():
    model = network()
    with pytest.warns(FallbackWarning, match=rf"'1' of Sequential.*fallback.py:{GATE_LINE}.*values of a") as caught:
        train(model, unfused(model))
    assert count_warnings(caught, "runs eagerly") == 1


def test_explain_lists_what_ran_eagerly_and_what_did_not():
    model = network()
    train(model, compiled := unfused(model))
    report = thunder_amp.explain(compiled)
    assert [(x.module, x.cause_in, x.line) for x in report.eager] == [
        (module, cause_in, GATE_LINE) for module, cause_in in (("", "1"), ("1", "1"), ("3", "3"))
    ]
    assert compiled_products(compiled) == {"0", "1.inner.0", "2.1", "3.inner.0"}
    assert "Ran eagerly" in str(report)


def test_modules_of_one_structure_share_their_traces():
    model = nn.Sequential(*(Gate() for _ in range(6)))
    compiled = unfused(model)
    for _ in range(3):
        compiled(torch.randn(5, 4, requires_grad=True) * 1)
    assert thunder.cache_misses(compiled) == 1 and len(compiled_products(compiled)) == 6


@pytest.mark.parametrize("options", [{"fullgraph": True}, {"sharp_edges": "error"}])
def test_it_can_be_forbidden(options):
    model = network()
    with pytest.raises(UnsupportedError, match=rf"fallback.py:{GATE_LINE}"):
        unfused(model, **options)(torch.randn(5, 4))
    assert model[1].seen == []


def test_the_users_module_is_not_changed():
    model, x = network().eval(), torch.randn(5, 4)
    before = [(module, type(module), set(vars(module))) for module in model.modules()]
    compiled = unfused(model)
    compiled(x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compiled(torch.randn(5, 3))
    assert [(module, type(module), set(vars(module))) for module in model.modules()] == before


def test_other_threads_and_copies_do_not_notice():
    layer, x, seen = nn.LSTM(4, 4), torch.randn(5, 4), []

    def fn(x):
        thread = threading.Thread(target=lambda: seen.append(layer(x)[0].grad_fn.name()))
        thread.start()
        thread.join()
        return copy.deepcopy(layer)

    assert unfused(fn)(x)._compiled_call_impl is None
    assert seen == [layer(x)[0].grad_fn.name()]


def test_a_replica_runs_with_its_own_weights():
    def scenario(jit):
        layer = nn.Linear(4, 4)

        def fn(x):
            assert x.any()
            replica = layer._replicate_for_data_parallel()
            replica.weight, replica.bias = layer.weight * 2, None
            return layer(x), replica(x), replica

        *results, replica = jit(fn)(x := torch.randn(4))
        return results, replica(x)

    assert_like_eager(scenario)


def test_hooks_that_cannot_be_traced_leave_their_modules_compiled():
    made = []

    def scenario(jit):
        model, seen = network(), []
        for module in (model[0], model[1], model[2][1]):
            module.register_forward_pre_hook(lambda module, args: args[0] / float(args[0].detach().abs().max()))
            module.register_forward_pre_hook(lambda module, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
            module.register_forward_hook(lambda module, args, y: seen.append((module is model[0], bool(y.any()))))
            module.register_forward_hook(lambda module, args, kwargs, y: y * 2, with_kwargs=True)
        made.append(jit(model))
        return train(model, made[-1]), seen

    assert_like_eager(scenario, tolerance=ROUNDED)
    assert compiled_products(made[-1]) == {"0", "1.inner.0", "2.1", "3.inner.0"}


def test_eager_code_may_write_into_the_views_that_a_module_returns():
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            y = self.layer(x)
            return y[:, :2], y[:, 2:]

    def scenario(jit):
        halves = Halves()

        def fn(x):
            first, second = halves(x)
            first *= float(x.sum())
            return first + second

        made.append(jit(fn))
        return (y := made[-1](torch.randn(3, 4))), gradients(y, *halves.parameters())

    made = []
    assert_like_eager(scenario)
    assert compiled_products(made[-1]) == {"halves.layer"}


@pytest.fixture
def mesh():
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_layers_with_dtensors_run_eagerly_and_the_others_are_compiled(mesh):
    def scenario(jit):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        parallelize_module(model, mesh, {"1": ColwiseParallel(), "2": RowwiseParallel()})
        made.append(jit(model))
        with torch.autocast("cpu"):
            y = made[-1](torch.randn(5, 4))
        grads = gradients(y, *model.parameters())
        return y + 0, [x.to_local() if isinstance(x, DTensor) else x for x in grads]

    made = []
    with pytest.warns(FallbackWarning):
        assert_like_eager(scenario, tolerance=ROUNDED)
    assert compiled_products(made[-1]) == {"0", "3"}


def test_a_dtensor_as_an_argument(mesh):
    x = DTensor.from_local(torch.randn(4, 4), mesh)
    with pytest.warns(FallbackWarning, match="x is a DTensor"):
        assert_same(unfused(lambda x: x @ x)(x).to_local(), (x @ x).to_local())


def test_another_device():
    with FakeTensorMode():  # the only kind of tensor that such a device can have here
        x = torch.ones(2, device="mps")
    with pytest.warns(FallbackWarning, match="on mps"):
        y = unfused(lambda x: x * 2)(x)
    assert (y.device, y.shape, y.fake_mode) == (x.device, x.shape, x.fake_mode)


def test_a_whole_training_step_as_a_function():
    made = []

    def scenario(jit):
        model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss = model(x).float().square().mean()
            loss.backward()
            optimizer.step()
            return float(loss.detach())

        made.append(jit(step))
        return torch.tensor([made[-1](torch.randn(5, 4)) for _ in range(3)]), list(model.parameters())

    assert_like_eager(scenario, tolerance=ROUNDED)
    assert compiled_products(made[-1]) == {"model.0", "model.2"}


def test_calls_that_take_another_path_are_traced_whole():
    def fn(x, step):
        return x * 2 if step % 4 else x * float(x.sum())

    compiled, x = unfused(fn), torch.ones(2)
    for step in range(13):
        assert_same(compiled(x, step), fn(x, step))
        assert bool(thunder_amp.explain(compiled).eager) == (step % 4 == 0)
    assert thunder.cache_misses(compiled) <= 2


def test_changing_shapes_and_numbers_do_not_trace_the_failure_again_and_again(monkeypatch):
    from thunder_amp._jit import compiler

    traced, capture = [], compiler.capture
    monkeypatch.setattr(compiler, "capture", lambda *args, **kwargs: traced.append(1) or capture(*args, **kwargs))
    compiled = unfused(lambda x, scale: (x * scale).tolist()[0] > 0 or None)
    for size in range(2, 20):
        compiled(torch.ones(size), size / 10)
    assert len(traced) == 2


def test_an_error_comes_with_the_side_effects_before_it_and_no_warning():
    def fail(x, log):
        log.append(x.add_(1))
        return x @ x

    log, x = [], torch.zeros(2, 3)
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        warnings.simplefilter("error")
        unfused(fail)(x, log)
    assert len(log) == 1 and x.sum() == 6


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.gate, self.reentrant = nn.Linear(4, 4), Gate(), reentrant
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return checkpoint(lambda x: self.gate(x) @ self.weight, self.first(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("policy", [None, {"": "fp32"}])
def test_a_checkpoint_recomputes_as_it_computed(reentrant, policy):
    results = []
    for is_compiled in (False, True):
        torch.manual_seed(0)
        model = Checkpointed(reentrant)
        with torch.autocast("cpu", enabled=is_compiled or not policy):
            y = (unfused(model, policy=policy) if is_compiled else model)(torch.randn(5, 4))
        results.append((y, gradients(y, *model.parameters())))
    assert_same(results[1], results[0], 1e-5 if policy else ROUNDED)


def test_a_policy_holds_in_the_eager_code_and_in_the_parts():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            return (x @ x).dtype, self.layer(x).dtype, torch.bmm(x[None], x[None]).dtype, bool(x.any())

    blocks, x = nn.ModuleList([Block(), Block(), Block()]), torch.ones(4, 4)
    policy = {"blocks.0": "fp32", "blocks.1.layer": "fp32", torch.bmm: "fp16"}
    with torch.autocast("cpu"):
        results = unfused(lambda x: [block(x)[:3] for block in blocks], policy=policy)(x)
    fp32, bf16, fp16 = torch.float32, torch.bfloat16, torch.float16
    assert results == [(fp32, fp32, fp32), (bf16, fp32, fp16), (bf16, bf16, fp16)]


def test_a_policy_holds_in_a_generator():
    def products(x):
        with contextlib.suppress(KeyError):
            x = yield x @ x
        yield x @ x

    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        sent, thrown = (unfused(products, policy={torch.matmul: "fp32"})(x) for _ in range(2))
        results = [next(sent), sent.send(x * 2), next(thrown), thrown.throw(KeyError()), *sent]
    assert_same(results, [x * 2, x * 8, x * 2, x * 2])


def test_a_policy_holds_in_one_of_dynamos_graphs_past_the_limit():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    options = {"policy": {"1": "fp32"}, "max_compilations": 1, "cache": "constant values", "executors": ["torch"]}
    compiled = torch.compile(model, backend="thunder_amp", options=options, dynamic=True)
    with torch.autocast("cpu"), pytest.warns(thunder_amp.CompilationLimitWarning):
        assert [compiled(torch.ones(rows, 4)).dtype for rows in (2, 3, 4)] == [torch.float32] * 3


def test_a_module_under_torch_compile_is_traced_with_the_rest_unless_it_is_disabled():
    model = nn.Sequential(torch.compile(nn.Linear(4, 4)), torch.compiler.disable(nn.Linear(4, 4)))
    whole, in_parts = unfused(model[:1], fullgraph=True), unfused(nn.Sequential(nn.Linear(4, 4), model[1]))
    whole(torch.ones(4)), in_parts(torch.ones(4))
    assert (compiled_products(whole), compiled_products(in_parts)) == ({"0._orig_mod"}, {"0"})


def test_a_policy_holds_past_the_limit_of_compilations():
    model = unfused(nn.Linear(4, 4), policy={"": "fp32"}, max_compilations=1)
    with torch.autocast("cpu"), pytest.warns(thunder_amp.CompilationLimitWarning):
        assert [model(torch.ones(rows, 4)).dtype for rows in (2, 3, 4)] == [torch.float32] * 3


@pytest.mark.parametrize("recursive", [True, False])
def test_compiler_disable_is_honoured(recursive):
    first, second = nn.Linear(4, 4), nn.Linear(4, 2)
    disabled = torch.compiler.disable(lambda x: (second(x), torch.compiler.is_compiling()), recursive=recursive)
    compiled = unfused(lambda x: disabled(first(x)), policy={})
    with pytest.warns(FallbackWarning, match="torch.compiler.disable"):
        assert compiled(torch.ones(4))[1] is False
    assert "first" in compiled_products(compiled)
    assert not recursive or compiled_products(compiled) == {"first"}


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, fn, types, args=(), kwargs=None):
        return fn(*args, **(kwargs or {})) * 2 if fn is torch.sin else fn(*args, **(kwargs or {}))


def under_mode(fn, x):
    with Doubling():
        return fn(x)


def under_forward_ad(fn, x):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x + 1))))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (under_mode, "TorchFunctionMode Doubling"),
        (under_forward_ad, "forward-mode AD"),
        (lambda fn, x: torch.func.jacrev(fn)(x), "torch.func"),
        (lambda fn, x: torch.vmap(fn)(torch.stack([x, x + 1])), "torch.func"),
    ],
)
def test_a_call_under_a_mode_or_a_transform_runs_eagerly(call, name):
    compiled, x = unfused(lambda x: torch.sin(x)), torch.randn(3)
    compiled(x)
    with pytest.warns(FallbackWarning, match=name):
        assert_same(call(compiled, x), call(torch.sin, x))
    assert_same(compiled(x), x.sin())
    assert (thunder.cache_misses(compiled), thunder.cache_hits(compiled)) == (1, 1)


def test_the_attention_kernels_that_the_caller_allows_are_followed():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    compiled, x = unfused(lambda x: nn.functional.scaled_dot_product_attention(x, x, x)), torch.randn(1, 2, 4, 8)
    compiled(x)
    assert "flash" in str(thunder.last_traces(compiled)[-1])
    with sdpa_kernel(SDPBackend.MATH):
        compiled(x)
    assert "flash" not in str(thunder.last_traces(compiled)[-1])
    assert thunder_amp.explain(compiled).recompilations[0].startswith("the use of flash attention")


@pytest.mark.filterwarnings("error::thunder_amp.FallbackWarning")
def test_the_stance_of_torch_compiler_is_honoured():
    compiled, x = unfused(lambda x: (x * 2, torch.compiler.is_compiling())), torch.ones(2)
    assert compiled(x)[1]
    with torch.compiler.set_stance("force_eager"):
        assert not compiled(x)[1]
    with torch.compiler.set_stance("eager_on_recompile"):
        assert compiled(x)[1] and not compiled(x.double())[1]
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="dtype of x"):
        compiled(x.double())
    assert compiled(x.double())[1]


def test_looking_for_a_functions_modules_prints_no_weight(monkeypatch):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())

    @unfused
    def step(x):
        model(x).sum().backward()
        optimizer.step()

    step(torch.ones(4))
    monkeypatch.setattr(nn.Parameter, "__repr__", lambda _: pytest.fail("a weight was printed"))
    step(torch.ones(4))
    assert compiled_products(step) == {"model"}


def test_looking_for_a_functions_modules_passes_over_a_dead_proxy():
    def scenario(jit):
        parts = [weakref.proxy(set()), nn.Linear(4, 1)]
        return jit(lambda x: parts[1](x) if x.sum() > 0 else x)(torch.ones(4))

    assert_like_eager(scenario)
