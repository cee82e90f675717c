"""Programs written for Thunder, after `install()`."""

import warnings

import pytest
import thunder
import torch
from thunder.core import prims
from thunder.core.trace import from_trace
from thunder.core.transforms import grad
from thunder.dev_utils.debug_transform import debug_execution_trace
from thunder.dev_utils.nvtx_profile_transform import NvtxProfileTransform
from thunder.distributed import ddp, fsdp
from thunder.dynamo import ThunderCompiler, thunderfx
from thunder.recipes import BaseRecipe
from torch import nn

import thunder_amp
from tests.helpers import ROUNDED, assert_like_eager, assert_same, gradients, regions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:.*stock Thunder")


@pytest.fixture(autouse=True)
def installed():
    thunder_amp.install()
    yield
    thunder_amp.uninstall()
    torch.compiler.reset()


class Affine(nn.Module):
    """Stock Thunder runs addmm in float32 under autocast, which tells the two apart."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8))
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight).sin() * self.scale


def step(compile_model):
    model = Affine()
    compiled = compile_model(model)
    with torch.autocast("cpu"):
        y = compiled(torch.randn(8, 8))
    return y, gradients(y, *model.parameters())


def only_trace(compiled):
    return compiled.last_traces[0] if hasattr(compiled, "last_traces") else thunder.last_traces(compiled)[-1]


WAYS_IN = {
    "compile": thunder.compile,
    "a recipe's name": lambda model: thunder.compile(model, recipe="base"),
    "a recipe": lambda model: thunder.compile(model, recipe=BaseRecipe()),
    "a recipe for torch.compile": lambda model: thunder.compile(model, BaseRecipe(fuser="torch.compile")),
    "a recipe for Dynamo": lambda model: thunder.compile(model, BaseRecipe(interpreter="thunder.fx")),
    "thunderfx": thunderfx,
    "ThunderCompiler": lambda model: torch.compile(model, backend=ThunderCompiler()),
    "an option of one of its passes": lambda model: thunder.jit(model, disable_split_autograd=True),
}


@pytest.mark.parametrize("way", WAYS_IN.values(), ids=WAYS_IN)
def test_every_way_in_gets_our_casts_and_fusion(way):
    made = []
    assert_like_eager(step, lambda model: made.append(way(model)) or made[0], ROUNDED)
    assert regions(only_trace(made[0]))


def test_a_model_of_transformers():
    import transformers

    def scenario(compile_model):
        config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config).eval()
        compiled = compile_model(model)
        assert "generate" not in vars(model)
        with torch.no_grad(), torch.autocast("cpu"):
            return compiled(torch.arange(6)[None]).logits

    assert_like_eager(scenario, thunder.compile, ROUNDED)


def test_after_uninstall_they_are_thunders_again():
    thunder_amp.uninstall()
    for compiled in (thunder.compile(Affine(), BaseRecipe(fuser="torch.compile")), thunder.jit(Affine())):
        assert isinstance(compiled, thunder.ThunderModule)


def test_a_slip_in_an_option_is_named():
    with pytest.raises(TypeError, match="Did you mean 'weight_cache'"):
        thunder.jit(Affine(), weight_cach="always")


def negated(x):
    return prims.neg(x)


class Negated(nn.Module):
    def forward(self, x):
        return thunder.torch.neg(x)


def negating_executor():
    executor = thunder.extend.OperatorExecutor("negating")
    operator = executor.register_operator("negate", like=prims.sin, fn=torch.neg)
    executor.register_implementation(thunder.torch.sin, operator)
    return executor


class NegatesInstead(thunder.Transform):
    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
        copy = from_trace(computation)
        copy.bound_symbols = list(map(negation_for_sine, computation.bound_symbols))
        return prologue, copy, epilogue


def negation_for_sine(line):
    return prims.neg.bind(*line.args, output=line.output) if line.sym is thunder.torch.sin else line


class NegatesByName(thunder.Transform):
    """It names none of Thunder's symbols, so only running it shows what it needs."""

    def __init__(self, negate):
        self.negate = negate

    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
        copy = from_trace(computation)
        copy.bound_symbols = [
            self.negate(*x.args, output=x.output) if x.sym.name == "sin" else x for x in computation.bound_symbols
        ]
        return prologue, copy, epilogue


class ReadsThePrologue(thunder.Transform):
    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
        next(line for line in prologue.bound_symbols if line.sym.name == "check_tensor_shape_and_metadata")
        return prologue, computation, epilogue


class NegatesWhenFinished(thunder.Transform):
    def transform_trace_post_optimization(self, trace, **kwargs):
        negate, copy = thunder.pytorch_executor.opmap["neg"].bind, from_trace(trace)
        copy.bound_symbols = [
            negate(*x.args, output=x.output) if x.sym.name == "sin" else x for x in trace.bound_symbols
        ]
        return copy


def with_default_executor(jit):
    executor = negating_executor()
    thunder.extend.add_default_executor(executor)
    try:
        return jit(lambda x: x.sin())
    finally:
        thunder.extend.remove_default_executor(executor)


def only_result(fn):
    return lambda x: fn(x)[0]


NEEDING_STOCK = {
    "symbol neg": lambda jit: jit(negated),
    "Thunder's symbol neg": lambda jit: jit(Negated()),
    "executor 'negating'": lambda jit: jit(lambda x: x.sin(), executors=[negating_executor()]),
    "The executor 'negating'": lambda jit: thunderfx(lambda x: x.sin(), executors=[negating_executor()]),
    "'negating' claims": with_default_executor,
    "NegatesWhenFinished": lambda jit: jit(lambda x: (x * 1).sin(), transforms=[NegatesWhenFinished()]),
    "NegatesInstead": lambda jit: jit(lambda x: x.sin(), transforms=[NegatesInstead()]),
    "NegatesByName": lambda jit: jit(lambda x: x.sin(), transforms=[NegatesByName(prims.neg.bind)]),
    "ReadsThePrologue fails": lambda jit: jit(lambda x: -x, transforms=[ReadsThePrologue()]),
    "_GradTransform": lambda jit: only_result(grad(jit(lambda x: x * x * -0.5))),
}


@pytest.mark.parametrize("cause", NEEDING_STOCK)
def test_what_needs_thunders_symbols_goes_to_stock_thunder(cause):
    compiled, x = NEEDING_STOCK[cause](thunder.jit), torch.randn(3, requires_grad=cause == "_GradTransform")
    assert_same(compiled(x), -x)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype):
                assert_same(compiled(x), -x)
    (message,) = [str(warning.message) for warning in seen if "stock Thunder" in str(warning.message)]
    assert cause in message


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


# Its tensor parallelism comes the same way, but needs a GPU.
DISTRIBUTING = {"DDPTransform": ddp, "FSDPTransform": lambda model: fsdp(model=model, device=torch.device("cpu"))}


@pytest.mark.parametrize("cause", DISTRIBUTING)
def test_thunders_distributed_functions_take_what_jit_returns(cause, process_group):
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)
    want, distributed = model(x), DISTRIBUTING[cause](thunder.jit(model))
    assert_same(distributed(x), want)
    with pytest.warns(UserWarning, match=f"stock Thunder.*{cause}"), torch.autocast("cpu"):
        distributed(x)
    with pytest.raises(thunder_amp.UnsupportedError, match=cause):
        DISTRIBUTING[cause](thunder.jit(nn.Sequential(nn.Linear(4, 4)), policy={"0": "fp32"}))


def by_a_late_import(line):
    from thunder.core.prims import PrimIDs

    return line.sym.id is PrimIDs.SIN


SINES = {thunder.torch.sin, prims.sin}
# How a transform may pick its lines, and whether our traces have such lines.
PICKS = {
    "a name": (lambda line: line.sym.name == "sin", True),
    "a cast": (lambda line: line.sym is prims.convert_element_type, True),
    "a cast's id": (lambda line: line.sym.id == prims.PrimIDs.CONVERT_ELEMENT_TYPE, True),
    "a symbol": (lambda line: line.sym is thunder.torch.sin, False),
    "a symbol's id": (lambda line: line.sym.id in ("torch.sin", "torch.cos"), False),
    "a set of symbols": (lambda line: line.sym in SINES, False),
    "a prim's id": (by_a_late_import, False),
}


@pytest.mark.parametrize(("pick", "is_ours"), PICKS.values(), ids=PICKS)
def test_a_transform_that_looks_at_lines_gets_traces_that_have_them(pick, is_ours):
    found = []

    class Counts(thunder.Transform):
        def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
            found.extend(x for line in computation.bound_symbols for x in (line, *line.subsymbols) if pick(x))
            return prologue, computation, epilogue

    compiled = thunder.jit(Affine(), transforms=[Counts()], executors=["torch"])
    assert isinstance(compiled, thunder.ThunderModule) != is_ours
    with torch.autocast("cpu", enabled=is_ours):
        assert compiled(torch.randn(8, 8)).dtype is (torch.bfloat16 if is_ours else torch.float32)
    assert found


@pytest.mark.parametrize("fn", [negated, Negated()])
def test_our_own_jit_refuses_that(fn):
    with pytest.raises(thunder_amp.UnsupportedError, match="test_install.py.*needs Thunder's own tracing"):
        thunder_amp.jit(fn)(torch.randn(3))


def test_thunders_accessors_follow_the_switch_to_stock():
    for compiled in (thunder.jit(negated), thunder.jit(Negated())):
        compiled(torch.randn(3)), compiled(torch.randn(3))
        assert thunder.cache_hits(compiled) == 1 and "neg" in str(thunder.last_traces(compiled)[-1])


@pytest.mark.parametrize("name", ["inductor", " Inductor"])
def test_stock_thunder_gets_its_own_executors_in_the_place_of_ours(name):
    compiled, x = thunder.jit(negated, executors=[name]), torch.randn(3)
    assert_same(compiled(x), -x)
    assert set(thunder.get_default_executors()) <= set(thunder.compile_data(compiled).executors_list)


def test_a_static_method_stays_one():
    class Tools:
        double = thunder.jit(staticmethod(lambda x: x * 2), executors=["torch"])

    assert Tools().double(torch.ones(())) == 2 and thunder.cache_misses(Tools.double) == 1


def test_thunder_modules_methods():
    model, other = Affine(), Affine()
    compiled = thunder.jit(model, executors=["torch"])
    compiled.load_original_state_dict(other.state_dict())
    assert_same(compiled.original_state_dict(), other.state_dict())
    compiled.set_buffer("scale", torch.tensor(0.0))
    with compiled.no_sync():
        assert not compiled(torch.randn(2, 8)).any()
    public = [name for name in vars(thunder.ThunderModule) if not name.startswith("_")]
    assert [name for name in public if not hasattr(compiled, name)] == []


def test_nvtx_ranges_surround_each_line(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", events.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: events.append(None))
    assert_like_eager(step, lambda model: thunder.jit(model, transforms=[NvtxProfileTransform()]), ROUNDED)
    assert set(events[1::2]) == {None} and all(any(name in x for x in events[::2]) for name in ("addmm", "Inductor"))


def test_the_debug_transform_sees_each_lines_result():
    dtypes = {}

    def note(line, output, *args, **kwargs):
        dtypes[line.sym.name] = getattr(output, "dtype", None)
        return ""

    assert_like_eager(step, lambda model: debug_execution_trace(thunder.jit(model), post_callback=note), ROUNDED)
    assert dtypes["addmm"] is dtypes["mm"] is torch.bfloat16
