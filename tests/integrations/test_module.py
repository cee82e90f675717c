"""A compiled module is still the user's module."""

import copy
import functools
import gc
import inspect
import io
import pickle
import types
import weakref

import pytest
import thunder
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import thunder_amp
from tests.helpers import assert_like_eager, assert_same, gradients, unfused

bf16 = functools.partial(torch.autocast, "cpu", dtype=torch.bfloat16)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down, self.gain = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4), 2.0

    def forward(self, x, shift=0.0):
        return self.down(self.norm(self.up(x)).relu()) * self.gain + shift

    def twice(self, x):
        return self(self(x))


class Parent(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.head = net, nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.net(x))


BUILDS = {
    "alone": lambda jit: jit(Net()),
    "nested": lambda jit: Parent(jit(Net())),
    "nested twice": lambda jit: jit(Parent(jit(Net()))),
}
builds = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)


def plain(module):
    return module


def run(model, dtype=torch.float32):
    with bf16():
        return model(torch.linspace(-2, 3, 12, dtype=dtype).view(3, 4).sin())


def step(model):
    y = run(model)
    return y, gradients(y, *model.parameters())


def ran_compiled(model):
    return any(thunder.compile_stats(module) and thunder.compile_stats(module).calls for module in model.modules())


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@builds
def test_names_are_unchanged(build):
    def names(model):
        members = model.named_parameters(), model.named_buffers(), model.named_modules()
        return list(model.state_dict()), [[name for name, _ in each] for each in members], repr(model)

    assert names(build(unfused)) == names(build(plain))


def test_state_is_shared_and_the_original_stays_eager():
    net = Net()
    twin = unfused(net)
    assert all(a is b for a, b in zip(net.parameters(), twin.parameters(), strict=True))
    twin.eval()
    twin.gain, net.down = 3.0, nn.Linear(8, 4)
    assert isinstance(twin, Net) and not net.training and net.gain == 3.0 and twin.down is net.down
    assert_same(run(twin), run(net))
    assert thunder.compile_stats(twin).calls == 1 and thunder.compile_stats(net) is None
    run(twin.twice)
    assert thunder.compile_stats(twin).calls == 3
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'missing'"):
        _ = twin.missing


@builds
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("into_compiled", [False, True])
def test_checkpoints_load_both_ways(build, assign, into_compiled):
    source, target = (build(plain), build(unfused)) if into_compiled else (build(unfused), build(plain))
    step(source), step(target)
    target.load_state_dict(through_a_file(source.state_dict()), assign=assign)
    assert_same(step(target), step(source))


def test_training_resumes():
    def scenario(jit):
        saved = None
        for _ in range(2):
            model = Parent(jit(Net()))
            optimizer = torch.optim.AdamW(model.parameters(), 0.1)
            for part, state in zip((model, optimizer), saved or (), strict=False):
                part.load_state_dict(state)
            for _ in range(2):
                run(model).float().square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            saved = through_a_file((model.state_dict(), optimizer.state_dict()))
        return dict(saved[0])

    assert_like_eager(scenario)


@builds
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_compiled_and_has_its_own_weights(build, duplicate):
    def scenario(jit):
        model = build(jit)
        step(model)
        other = duplicate(model)
        with torch.no_grad():
            for parameter in other.parameters():
                parameter.mul_(0.5)
        assert not ran_compiled(other)
        results = step(other), step(model)
        assert ran_compiled(other) == (jit is unfused)
        return results

    assert_like_eager(scenario)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_copy_with_a_policy_whose_state_leads_back_to_it(duplicate):
    model = unfused(Net(), policy={"down": "fp32"})
    model.callbacks = [model.twice]
    other = duplicate(model)
    assert other.callbacks[0].__self__ is other and run(other).dtype is torch.float32


def test_torchs_ema():
    def scenario(jit):
        model = jit(Net())
        ema = torch.optim.swa_utils.AveragedModel(model)
        for _ in range(3):
            model.up.weight.data.add_(0.1)
            ema.update_parameters(model)
            y = run(ema)
        return y

    assert_like_eager(scenario)


def test_a_copy_of_a_module_with_a_compiled_method():
    def scenario(jit):
        net = Net()
        net.forward = jit(net.forward)
        run(net)
        other = copy.deepcopy(net)
        other.down.weight.data.neg_()
        return step(other), step(net), step(jit(Parent(other)))

    assert_like_eager(scenario)


@builds
def test_to(build):
    def scenario(jit):
        model = build(jit)
        results = [run(model)]
        assert model.to(torch.float64) is model
        return results, run(model, torch.float64), step(model.float().eval())

    assert_like_eager(scenario)


def test_replacing_an_inner_compiled_module():
    def scenario(jit):
        model = jit(Parent(jit(Net())))
        before = step(model)
        model.net = jit(Net())
        return before, step(model)

    assert_like_eager(scenario)


@pytest.mark.parametrize("path", ["", "net", "net.up", "net.down"])
@pytest.mark.parametrize("kind", ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"])
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_hooks_run_from_when_they_are_added_until_they_are_removed(path, kind):
    def scenario(jit):
        seen, model = [], jit(Parent(jit(Net())))
        target = model.get_submodule(path)

        def hook(module, values, *more):
            seen.append((module is target, values, *more))
            if kind == "forward_hook":
                return more[0] * 2
            return tuple(None if x is None else x.T.contiguous().T * 2 for x in values)

        results = [step(model)]
        handle = getattr(target, f"register_{kind}")(hook)
        results += [step(model), step(model)]
        handle.remove()
        results.append(step(model))
        assert len(seen) == 2
        return results, seen

    assert_like_eager(scenario)


def test_a_backward_hook_sees_the_values_of_its_gradient():
    def scenario(jit):
        net, norms = Net(), []
        net.down.register_full_backward_hook(lambda module, inputs, outputs: norms.append(inputs[0].norm().item()))
        return step(jit(net)), norms

    assert_like_eager(scenario)


def test_a_backward_hook_costs_inference_no_compilation_and_still_runs_in_training():
    net, calls = Net(), []
    twin = unfused(net)
    with torch.no_grad():
        before = run(twin)
        net.down.register_full_backward_hook(lambda *_: calls.append(None))
        assert torch.equal(run(twin), before) and thunder.cache_misses(twin) == 1
    step(twin)
    assert len(calls) == 1


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_the_deprecated_backward_hook_is_refused(grad_mode):
    net = Net()
    net.up.register_backward_hook(lambda *_: None)
    with grad_mode(), pytest.raises(thunder_amp.UnsupportedError, match="up has a hook.*register_full_backward_hook"):
        run(unfused(net, fullgraph=True))


def test_libraries_find_the_signature_and_the_class():
    twin = unfused(Net())
    assert inspect.signature(type(twin).forward) == inspect.signature(Net.forward)
    assert inspect.signature(twin.forward) == inspect.signature(Net().forward)
    assert twin.__class__ is Net and type(twin).__name__ == "Net" and type(type(twin)()) is Net
    assert len(unfused(nn.Sequential(Net(), Net()))[:1]) == 1


def test_a_registry_of_subclasses_keeps_the_users_class():
    registry = {}

    class Registered(Net):
        def __init_subclass__(cls, name):
            registry[name] = cls

    class Model(Registered, name="model"):
        pass

    assert_like_eager(lambda jit: step(jit(Model())))
    assert registry == {"model": Model}


def test_a_trainer_may_wrap_forward_and_unwrap_it():
    net = Net().eval()
    twin = unfused(net)
    function = twin.forward.__func__
    twin.forward = types.MethodType(lambda self, x: function(self, x).float(), twin)
    want = run(net)
    assert_same([run(twin), run(copy.deepcopy(twin)), run(unfused(nn.Sequential(twin)))], [want.float()] * 3)
    twin.forward = types.MethodType(function, twin)
    assert_same(run(twin), want)
    assert want.dtype is torch.bfloat16 and thunder.compile_stats(twin).calls == 2


def test_a_shallow_copy_keeps_a_wrapper_round_forward():
    def scenario(jit):
        model = jit(Net())
        forward = model.forward
        model.forward = lambda x: forward(x).float()
        return run(copy.copy(model))

    assert_like_eager(scenario)


def test_jit_decorates_a_method():
    def scenario(jit):
        class Decorated(Net):
            @jit
            def forward(self, x):
                return self.up(x) * self.gain

        one, other = Decorated(), Decorated()
        other.gain = 3.0
        return [step(model) for model in (one, other, one)]

    assert_like_eager(scenario)


def test_jit_decorates_a_static_method():
    class Tools:
        @unfused
        @staticmethod
        def double(x):
            return x * 2

    assert Tools().double(torch.ones(())) == Tools.double(torch.ones(())) == 2
    assert thunder.compile_stats(Tools.double).calls == 2


@pytest.mark.filterwarnings("ignore::thunder_amp.FallbackWarning")
def test_a_modules_class_gets_advice_and_still_makes_plain_modules():
    with pytest.warns(UserWarning, match=r"will not be compiled. Write jit\(Net"):
        make = unfused(Net)
    assert type(make()) is Net


def test_a_graph_module_may_be_edited_and_recompiled():
    def scenario(jit):
        model = jit(torch.fx.symbolic_trace(Net()))
        before = step(model)
        (relu,) = model.graph.find_nodes(op="call_method", target="relu")
        relu.op, relu.target = "call_function", torch.tanh
        model.recompile()
        return before, step(model)

    assert_like_eager(scenario)


@pytest.mark.parametrize("through_twin", [False, True])
def test_a_parametrization_may_come_and_go(through_twin):
    def scenario(jit):
        layer = nn.Linear(4, 4)
        twin = jit(layer)
        handle = twin if through_twin else layer
        results = [step(twin)]
        parametrizations.weight_norm(handle)
        twin.parametrizations.weight.original0.data.mul_(2)
        results += [step(twin), step(layer), twin.weight, list(twin.state_dict()), step(copy.deepcopy(twin))]
        parametrize.remove_parametrizations(handle, "weight")
        assert twin.__class__ is type(layer) is nn.Linear
        return results, step(twin)

    assert_like_eager(scenario)


def test_a_lazy_module():
    assert_like_eager(lambda jit: step(jit(nn.LazyLinear(3))))


def test_under_torch_compile_it_is_still_ours():
    model = Parent(unfused(Net()))
    assert_same(step(torch.compile(model, backend="eager")), step(model))
    assert_same(run(torch.compile(lambda x: model.net.forward(x) * 2, backend="eager")), run(model.net) * 2)
    assert thunder.compile_stats(model.net).calls == 4


@builds
def test_weights_are_freed_without_the_garbage_collector(build):
    model = build(unfused)
    step(model)
    gc.collect()  # what tracing left
    gc.disable()
    try:
        step(model)
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_what_would_leave_the_compilation_out_is_refused():
    with pytest.raises(thunder_amp.UnsupportedError, match="DistributedDataParallel"):
        unfused(Net())._replicate_for_data_parallel()
    twin = unfused(Net())
    with pytest.raises(thunder_amp.UnsupportedError, match="before compiling"):
        twin.__class__ = type("Derived", (type(twin),), {})
    net = Net()
    net.compile(backend="eager")
    with pytest.raises(thunder_amp.UnsupportedError, match="already compiled"):
        unfused(net)
