"""A Policy's effect, against eager code that spells the same choice out with nested autocast regions."""

import copy
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder_amp
from tests.helpers import assert_like_eager, assert_same, gradients, may_fall_back, unfused
from thunder_amp import Policy

fp32, fp16, bf16 = torch.float32, torch.float16, torch.bfloat16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.norm, self.up = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        routed = self.router(x)
        return routed, self.norm(routed.bfloat16()), self.up(x), x @ x.T


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(4, 4)

    def forward(self, x):
        names = ("router", "norm", "up", "matmul")
        results = {f"{i}.{n}": y for i, layer in enumerate(self.layers) for n, y in zip(names, layer(x), strict=True)}
        return results | {"head": self.head(x)}


def changed(policy, jit=unfused, wrap=lambda model: model):
    """The outputs whose dtype is not eager's."""
    model, x = Net(), torch.randn(2, 4)
    with torch.autocast("cpu", bf16):
        want, got = model(x), jit(wrap(model), policy=policy)(x)
    return {name: y.dtype for name, y in got.items() if y.dtype is not want[name].dtype}


def both(name, dtype):
    return {f"0.{name}": dtype, f"1.{name}": dtype}


LAYER_0 = dict.fromkeys(("0.router", "0.norm", "0.up", "0.matmul"), fp32)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"head": fp32}, {"head": fp32}),
        ({"layers.*.router": "fp32"}, both("router", fp32)),
        ({"*.up": "half"}, both("up", fp16)),
        ({nn.LayerNorm: fp32}, both("norm", fp32)),
        ({"nn.LayerNorm": fp32}, both("norm", fp32)),
        ({"LayerNorm": fp32}, both("norm", fp32)),
        ({"torch.matmul": fp16}, both("matmul", fp16)),
        ({"layers": {0: {"up": 32}}}, {"0.up": fp32}),
        # A container is never called, and the innermost key wins.
        ({"layers": fp32, "layers.1": bf16}, LAYER_0),
        ({"layers.*": bf16, "layers.0": fp32}, LAYER_0),
        ({"layers.*": bf16, nn.LayerNorm: fp32}, both("norm", fp32)),
        ({nn.Linear: fp32, "*.up": fp16, "layers.1.up": bf16}, {**both("router", fp32), "0.up": fp16, "head": fp32}),
        # An op's key holds in a 16-bit module, and not in a float32 one.
        ({"layers.0": fp32, "layers.1": bf16, torch.matmul: fp16}, {**LAYER_0, "1.matmul": fp16}),
    ],
    ids=str,
)
def test_which_key_wins(policy, expected):
    assert changed(policy) == expected


@pytest.mark.parametrize("key", ["layers.1.up", "model.layers.1.up"])
def test_a_function_that_closes_over_a_module(jit, key):
    assert changed({key: fp32}, jit, lambda model: lambda x: model(x)) == {"1.up": fp32}


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"])
def test_an_unmatched_path_is_an_error_with_near_names(jit, wrap):
    with pytest.raises(ValueError, match=r"'layers.0.rooter' matches no module.*layers.0.router'"):
        changed({"layers.0.rooter": fp32}, jit, wrap)


def test_a_module_is_checked_before_its_first_call():
    with pytest.raises(ValueError, match="For the op, write 'torch.bmm'"):
        thunder_amp.jit(Net(), policy={"bmm": fp32})


@pytest.mark.parametrize("dtype", [fp32, fp16])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_values_and_gradients_are_those_of_a_nested_region(dtype, checkpointed):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.inner = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))

        def forward(self, x):
            h = self.first(x)
            return checkpoint(self.inner, h, use_reentrant=False) if checkpointed else self.inner(h)

    model, x = Model(), torch.randn(3, 4)
    with torch.autocast("cpu", bf16):
        got = unfused(model, policy={"inner": dtype})(x)
        h = model.first(x)
    with torch.autocast("cpu", fp16, enabled=dtype is fp16):
        want = model.inner(h.to(dtype))
    assert_same(got, want)
    assert_same(gradients(got, *model.parameters()), gradients(want, *model.parameters()))


def test_it_holds_in_a_custom_backward():
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            return grad @ ctx.saved_tensors[0]

    class Square(nn.Module):
        def forward(self, x):
            return Product.apply(x)

    model, x = nn.Sequential(Square()), torch.randn(4, 4, requires_grad=True)
    with torch.autocast("cpu", bf16):
        got = unfused(model, policy={"0": fp32})(x)
    assert_same(gradients(got, x), gradients(model(x), x))


@pytest.mark.parametrize("key", [torch.matmul, torch.Tensor.matmul, operator.matmul, "torch.linalg.matmul"], ids=str)
def test_an_op_key_matches_every_spelling(key):
    def spellings(x):
        return [torch.matmul(x, x), x.matmul(x), x @ x, torch.linalg.matmul(x, x), torch.ops.aten.matmul.default(x, x)]

    x = torch.randn(4, 4)
    with torch.autocast("cpu", bf16):
        got = unfused(spellings, policy={key: fp32})(x)
    assert_same(got, spellings(x))


def test_operators_and_functional_spellings():
    def spellings(x):
        return [x / 3, 3 / x, torch.true_divide(x, 3), x**2, 2**x, 1 - x, F.softmax(x, 0), x.softmax(0)]

    x = torch.randn(4).bfloat16()
    with torch.autocast("cpu", bf16):
        got = unfused(spellings, policy=dict.fromkeys((torch.div, "torch.pow", torch.sub, "F.softmax"), fp32))(x)
    assert_same(got, spellings(x.float()))


def test_it_acts_only_where_autocast_is_on():
    def fn(x):
        with torch.autocast("cpu", enabled=False):
            off = x @ x
        return off.dtype, (x @ x).dtype, (x.double() @ x.double()).dtype

    compiled, x = unfused(fn, policy={torch.matmul: fp16}), torch.randn(2, 2)
    assert compiled(x) == (fp32, fp32, torch.float64)
    with torch.autocast("cpu", bf16):
        assert compiled(x) == (fp32, fp16, torch.float64)


def test_views_and_writes_in_a_float32_module_reach_the_tensor_itself():
    def fn(x):
        x.view(-1)[:2].zero_()
        x[1] += 1
        return x.t()

    want = torch.randn(2, 2).bfloat16()
    got = want.clone()
    with torch.autocast("cpu", bf16):
        assert_same([unfused(fn, policy={"": fp32})(got), got], [fn(want), want])


def test_a_write_into_a_copy_is_refused():
    compiled = unfused(nn.BatchNorm1d(2), policy={F.batch_norm: bf16})
    with torch.autocast("cpu", bf16), pytest.raises(thunder_amp.UnsupportedError, match="writes into an argument"):
        compiled(torch.randn(3, 2))


def test_an_opaque_call_gets_its_casts():
    model, x = nn.Sequential(nn.GRU(2, 2)), torch.randn(3, 1, 2).bfloat16()
    with torch.autocast("cpu", bf16):
        got = unfused(model, policy={"0": fp32})(x)
    assert_same(got, model(x.float()))


def test_shared_modules_and_direct_method_calls():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = self.b = nn.Linear(2, 2)
            self.c, self.d = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            return self.b(x).dtype, self.c.forward(x).dtype, self.d.forward(x).dtype

    with torch.autocast("cpu", bf16):
        assert unfused(Model(), policy={"b": fp32, "c": fp16})(torch.randn(2)) == (fp32, fp16, bf16)


def test_a_compiled_module_keeps_its_policy_inside_another():
    inner = unfused(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), policy={"0": fp32})
    model, x = nn.Sequential(inner, nn.Linear(2, 2)), torch.randn(2)
    with torch.autocast("cpu", bf16):
        assert_same(unfused(model)(x), model(x))


def test_a_compiled_function_with_a_policy_is_refused_inside_another():
    inner = unfused(lambda x: x @ x, policy={torch.matmul: fp32})
    with pytest.raises(thunder_amp.UnsupportedError, match="Give the policy to the outer one"):
        unfused(lambda x: inner(x) + 1, fullgraph=True)(torch.ones(2, 2))


def test_the_weight_cache_follows_it():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    compiled = unfused(model, policy={"0": fp32, "1": fp16})
    with torch.autocast("cpu", bf16):
        compiled(torch.randn(2))
    cached = {cast.value: cast.target for cast in thunder_amp.explain(compiled).casts if cast.how == "cached"}
    assert cached == {"1.weight": fp16, "2.weight": bf16}


def test_it_is_a_value():
    policy = Policy({"a.*": "BFloat16", nn.Linear: "torch.float32", F.max_pool2d: 16, torch.ops.aten.bmm.default: 32})
    same = Policy({torch.Tensor.bmm: "float", "F.max_pool2d": "half", "torch.nn.Linear": fp32, "a.*": bf16})
    assert policy == same == pickle.loads(pickle.dumps(policy)) == copy.deepcopy(policy)
    assert len({policy, same, policy | {"a.*": fp32}}) == 2
    assert policy[torch.bmm] is fp32 and policy["a.*"] is bf16 and torch.mm not in policy
    with pytest.raises(AttributeError, match="cannot be changed"):
        policy._dtypes = {}
    with pytest.raises(TypeError):
        policy["b"] = fp32


def test_it_keeps_what_the_mapping_held_at_first():
    mapping = {"0": fp32}
    compiled = unfused(nn.Sequential(nn.Linear(2, 2)), policy=mapping)
    mapping["0"] = fp16
    with torch.autocast("cpu", bf16):
        for model in (compiled, copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
            assert model(torch.randn(2)).dtype is fp32


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        ({"head": "bfloat"}, ValueError, "Did you mean 'bfloat16'"),
        ({"head": torch.int8}, ValueError, "not one of the dtypes"),
        ({"torch.bmmm": fp32}, ValueError, "Did you mean 'torch.bmm'"),
        ({"torch.nn.Layernorm": fp32}, ValueError, "Did you mean 'torch.nn.LayerNorm'"),
        ({torch.matmul: fp32, operator.matmul: fp16}, ValueError, "given twice"),
        ({torch.Tensor.add_: fp32}, ValueError, "cannot be overridden"),
        ({changed: fp32}, TypeError, "not a module's path, a module class or a torch op"),
        ({nn.ReLU(): fp32}, TypeError, "by its path or its class"),
        ("fp32", TypeError, "Policy or a mapping"),
        ([("head", fp32)], TypeError, "Policy or a mapping"),
    ],
)
def test_mistakes_are_named(policy, error, message):
    with pytest.raises(error, match=message):
        thunder_amp.jit(Net(), policy=policy)


def _force(x, low):
    return torch.autograd.grad(low.square().sum(), low)[0]


def _step(x, low):
    low.backward(torch.ones_like(x, dtype=bf16))
    return x.grad


@may_fall_back
@pytest.mark.parametrize("fn", [_force, _step, lambda x, low: copy.deepcopy(low.detach())])
def test_float32_leaves_alone_what_computes_nothing(fn):
    def scenario(jit):
        x = torch.arange(3.0, requires_grad=True)
        with torch.autocast("cpu", bf16):
            return jit(lambda x: fn(x, (x * x).bfloat16()), policy={"": fp32})(x)

    assert_like_eager(scenario)
