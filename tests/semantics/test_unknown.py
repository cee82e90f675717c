"""A call is traced, known to be pure, asked again or replayed. Any other runs eagerly, and is never frozen."""

import collections
import contextlib
import copy
import ctypes
import dataclasses
import datetime
import decimal
import fractions
import functools
import hashlib
import inspect
import io
import itertools
import json
import math
import os
import pathlib
import pickle
import queue
import random
import re
import statistics
import sys
import threading
import time
import traceback
import uuid
import weakref

import numpy as np
import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn
from torch._guards import detect_fake_mode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import assert_like_eager, assert_same, gradients, may_fall_back, unfused
from thunder_amp import FallbackWarning, UnsupportedError

X = torch.arange(1.0, 4.0)
SEMAPHORE = threading.BoundedSemaphore()


def seeded_by_entropy():
    generator = torch.Generator()
    generator.seed()
    return torch.rand((), generator=generator, dtype=torch.float64)


def through_a_queue():
    items, done, free = queue.Queue(), threading.Event(), threading.Semaphore(2)
    with free, SEMAPHORE:
        items.put(X + 1)
        done.set()
    return items.get() + done.is_set() + done.wait() + free.acquire(blocking=False) + items.empty()


def printed():
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        print("abc", 1)
    return len(stream.getvalue())


def unoptimized():
    with torch.jit.optimized_execution(False):
        return X.sin()


def name_of_caller():
    return sys._getframe(1).f_code.co_name + inspect.currentframe().f_code.co_name + str(sys._getframe().f_lineno)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.Random().random(),
        lambda: random.SystemRandom().random(),
        lambda: np.random.default_rng().random(),
        lambda: np.random.RandomState().rand(),
        lambda: np.random.Generator(np.random.PCG64()).random(),
        lambda: np.random.permutation(50).tolist(),
        lambda: random.sample(range(50), 50),
        lambda: uuid.uuid4().hex,
        lambda: datetime.datetime.now(),
        seeded_by_entropy,
    ],
)
def test_what_is_new_each_time_stays_so(draw):
    fn = unfused(lambda: draw())
    with pytest.warns(FallbackWarning, match="test_unknown.py"):
        assert len({repr(np.array(fn()).tolist()) for _ in range(3)}) == 3


@pytest.mark.parametrize(
    "pure",
    [
        lambda: random.Random(3).random(),
        lambda: np.random.default_rng(3).normal(size=2).sum().item(),
        lambda: np.random.RandomState(3).rand(),
        lambda: float(np.linalg.norm(np.arange(4))) + np.vectorize(lambda v: v * 2)(np.ones(2)).sum().item(),
        lambda: len(json.dumps({"a": [1]})) + json.loads("2") + len(re.sub("a", lambda m: m[0] * 2, "banana")),
        lambda: len(pathlib.Path("a", "b.txt").with_suffix(".c").name + os.path.join("a", os.path.basename("b/c"))),
        lambda: float(fractions.Fraction(1, 3)) + float(decimal.Decimal("0.5")) + statistics.mean([1, 2]),
        lambda: hashlib.sha256(b"a").digest()[0] + datetime.date(2020, 1, 2).day + math.comb(4, 2),
        lambda: io.StringIO("abc").read().count("b") + eval("1 + X.ndim") + len(copy.deepcopy({"a": [1]})),
        lambda: torch.finfo(torch.half).eps + torch.Size([2, 3]).numel() + len(str(torch.device("cpu"))),
        lambda: torch.jit.is_scripting() + torch.jit.is_tracing() + torch.cuda.is_available() + torch.is_tensor(X),
        lambda: torch.distributed.is_initialized() + torch.onnx.is_in_onnx_export() + torch.get_num_threads(),
        lambda: torch.distributions.Categorical(logits=X).entropy() + torch.nn.utils.rnn.pad_sequence([X, X]).sum(),
        lambda: nn.Softmax(0)(X) + nn.CrossEntropyLoss()(X, X) + torch.broadcast_shapes((1,), (3,))[0],
        lambda: torch.from_numpy(np.zeros(3, np.float32)).add_(X),
        lambda: torch.autograd.Variable(X) + (detect_fake_mode() is None) + len(sys.getdefaultencoding()),
        lambda: torch.manual_seed(3).initial_seed() + torch.initial_seed(),
        lambda: torch.Generator().manual_seed(-1).initial_seed() % 1000,
        through_a_queue,
        printed,
        unoptimized,
        lambda: sum(name_of_caller().encode()),
        lambda: pickle.loads(pickle.dumps({"a": [1.5, "b", None]}))["a"][0],
        lambda: ctypes.c_float(0.1).value + ctypes.sizeof(ctypes.c_int) + len(os.sched_getaffinity(0)),
        lambda: torch.from_dlpack(X * 2) + torch.from_dlpack(np.ones(3, np.float32)),
        lambda: time.sleep(0) or torch.cuda.empty_cache() or 1,
    ],
)
def test_what_is_pure_is_traced_whole(pure):
    fn = unfused(lambda x: x * pure())
    for _ in range(2):
        assert_same(fn(X), X * pure())
    assert thunder.cache_misses(fn) == 1


@pytest.mark.parametrize(
    "read",
    [
        lambda: np.datetime64("now"),
        lambda: np.array(["today"], "datetime64[D]"),
        lambda: sys._getframe(3).f_code.co_name,
        lambda: len(traceback.extract_stack()),
        lambda: len(inspect.stack(0)),
        lambda: pickle.loads(pickle.dumps(uuid.SafeUUID.safe)),
        lambda: io.StringIO(),
        lambda: [queue.Queue()],
        lambda: hashlib.sha256(),
        lambda: ctypes.c_int(1),
        lambda: type("Closing", (), {"__del__": lambda self: None})() is None,
        lambda: weakref.ref(X, lambda _: None) is None,
        lambda: TorchFunctionMode().__enter__() is None,
    ],
)
def test_what_differs_between_calls_is_not_frozen(read):
    with pytest.raises(UnsupportedError):
        unfused(lambda: read(), fullgraph=True)()


@pytest.mark.parametrize("base", [TorchFunctionMode, TorchDispatchMode])
def test_the_handler_of_a_mode_that_the_function_enters_is_traced(base):
    def scenario(jit):
        seen, setting = [], {}

        def handle(self, op, types, args=(), kwargs=None):
            seen.append(op(*args, **(kwargs or {})) * setting["scale"])
            return seen[-1]

        name = "__torch_function__" if base is TorchFunctionMode else "__torch_dispatch__"
        mode = type("Scaling", (base,), {name: handle})

        def fn(x):
            with mode():
                y = x.sin()
            return y.cos()

        compiled = jit(fn)
        return [compiled(X) for setting["scale"] in (2.0, 2.0, 3.0)], seen

    assert_like_eager(scenario)


@pytest.mark.parametrize(
    "read",
    [
        lambda path: path.read_text(),
        lambda path: os.path.getsize(path),
        lambda path: path.stat().st_size,
        lambda path: np.loadtxt(path).item(),
        lambda path: path.with_name("22").exists(),
        lambda path: len(os.listdir(path.parent)),
    ],
)
def test_files_are_read_each_time(read, tmp_path):
    fn, path = unfused(lambda path: read(path)), tmp_path / "number"
    with pytest.warns(FallbackWarning):
        for text in ("1", "22"):
            path.write_text(text)
            path.with_name(text).touch()
            assert fn(path) == read(path)


def test_a_callback_that_torch_calls_is_traced():
    def scenario(jit):
        scale, setting, seen = nn.Parameter(torch.ones(3)), {}, []
        distance = lambda a, b: ((a - b) * scale).square().sum(-1) / setting["heat"]  # noqa: E731
        loss = jit(nn.TripletMarginWithDistanceLoss(distance_function=distance))
        for setting["heat"] in (1.0, 0.25):
            seen += [y := loss(*torch.randn(3, 4, 3)), gradients(y, scale)]
        return seen

    assert_like_eager(scenario)


@may_fall_back
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_follows_its_mode():
    def scenario(jit):
        net = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5))))
        fn = jit(net)
        return [(net.train(training) and None, fn(X)) for training in (True, False)]

    assert_like_eager(scenario)


def test_classes_that_are_made_inside_are_traced_and_follow_what_their_bodies_read():
    settings = {"scale": 1}

    def fn(x):
        @dataclasses.dataclass(order=True)
        class Scaled:
            value: torch.Tensor
            scale: int = settings["scale"]

        pair = collections.namedtuple("Pair", "first second")(Scaled(x + 1), x)
        return pair.first.value * pair.first.scale + pair.second

    compiled = unfused(fn)
    for settings["scale"] in (1, 1, 2):
        assert_same(compiled(X), fn(X))
    assert thunder.cache_misses(compiled) == 2


class Logged(torch.Tensor):
    calls = []

    @classmethod
    def __torch_function__(cls, fn, types, args=(), kwargs=None):
        cls.calls += [fn] * (fn is F.linear)
        return super().__torch_function__(fn, types, args, kwargs)


@pytest.mark.parametrize(
    "make", [lambda: torch.eye(3).to_sparse(), lambda: torch.eye(3).as_subclass(Logged)], ids=["sparse", "subclass"]
)
def test_tensors_that_no_trace_holds_run_eagerly_and_plain_ones_do_not(make):
    layer = nn.Linear(3, 2)
    compiled, want = unfused(layer), layer(make())
    with pytest.warns(FallbackWarning):
        got = compiled(make())
    assert type(got) is type(want) and torch.equal(got, want) and thunder.cache_misses(compiled) == 0
    assert_same(compiled(torch.eye(3)), layer(torch.eye(3)))
    assert thunder.cache_misses(compiled) == 1


def test_a_lazy_module_is_traced_whole_once_it_is_initialized():
    model = nn.Sequential(nn.LazyLinear(2))
    compiled = unfused(model)
    with pytest.warns(FallbackWarning):
        compiled(X)
    assert_same(compiled(X), model(X))
    assert thunder.last_traces(compiled)


@pytest.mark.parametrize(("fn", "args"), [(os.getcwd, ()), (torch.get_rng_state, ()), (torch.set_num_threads, (1,))])
def test_the_refusal_names_the_call(fn, args):
    with pytest.raises(UnsupportedError, match=fn.__name__):
        unfused(lambda: fn(*args), fullgraph=True)()


def test_cond_stays_one_call_unless_a_branch_uses_a_variable():
    fn = unfused(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x + 1, (x,)))
    assert_same([fn(X), fn(-X)], [X.sin(), 1 - X])
    with pytest.raises(UnsupportedError, match="captures variables"):
        unfused(lambda x: torch.cond(x.sum() > 0, lambda x: x * X, lambda x: x + 1, (x,)), fullgraph=True)(X)


def test_a_callable_passes_through_the_built_ins_as_it_is():
    layers = nn.Sequential(nn.Tanh())

    def fn(f):
        kept = collections.OrderedDict(a=f)["a"], next(itertools.repeat(f)), dict.fromkeys("a", f)["a"]
        return *kept, functools.reduce(lambda a, b: a, [1], f), max([], default=f)

    for value in (layers, layers[0], printed):
        assert all(x is value for x in unfused(fn)(value))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.vmap(lambda v: v * 2),
        lambda: torch.func.grad(lambda v: v.sin().sum()),
        lambda: collections.defaultdict(lambda: 2).__getitem__,
        pytest.param(lambda: functools.cache(lambda v: v * 2), marks=may_fall_back),
        pytest.param(lambda: functools.partial(min, key=functools.cmp_to_key(lambda a, b: b - a)), marks=may_fall_back),
    ],
)
def test_what_wraps_a_function_works_after_the_call(make):
    assert_like_eager(lambda jit: jit(make)()(X))
