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
import logging
import math
import operator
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
import types
import uuid
import warnings
import weakref
from array import array as typed_array

import numpy as np
import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn
from torch._guards import detect_fake_mode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import assert_like_eager, assert_same, gradients, unfused
from thunder_amp import FallbackWarning, UnsupportedError

may_fall_back = pytest.mark.filterwarnings("ignore::thunder_amp.FallbackWarning")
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


def test_decimals_follow_their_context():
    one = decimal.Decimal(1)

    def sets_precision():
        decimal.getcontext().prec += 1
        with decimal.localcontext() as own:
            own.prec = 2
            rough = one / 7
        return rough, one / 7

    def scenario(jit):
        for fn in map(jit, (lambda: one / 3, lambda: decimal.Decimal(2).sqrt(), sets_precision)):
            for precision in (3, 3, 5):
                with decimal.localcontext(decimal.Context(precision)) as context:
                    yield str(fn()), context.prec

    assert_like_eager(lambda jit: list(scenario(jit)))


def test_numpy_follows_its_settings():
    fn = unfused(lambda: str(np.ones(1) / 3))
    with np.printoptions(precision=2):
        rough = fn()
    assert (rough, fn()) == ("[0.33]", "[0.33333333]")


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


def test_a_method_of_a_list_that_native_code_calls():
    def scenario(jit):
        kept = []
        call = getattr(operator, "call", lambda fn, x: fn(x))
        fn = jit(lambda x: (call(kept.append, x + 1), np.frompyfunc(kept.append, 1, 1)(2)))
        return fn(X), fn(X), kept

    assert_like_eager(scenario)


def test_each_call_returns_buffers_of_its_own():
    fn = unfused(lambda: (typed_array("i", [0]), bytearray(1), np.zeros(1).view(np.recarray)))
    for _ in range(2):
        for buffer in fn():
            assert buffer[0] == 0
            buffer[0] = 1


def test_empty_is_filled_where_the_function_asks_for_determinism():
    def fn(x):
        torch.use_deterministic_algorithms(True)
        try:
            return torch.empty(5), torch.empty_like(x), x.new_empty(2, dtype=torch.int32)
        finally:
            torch.use_deterministic_algorithms(False)

    assert_like_eager(lambda jit: jit(fn)(X))


@pytest.mark.parametrize("how", ["attribute", "method", "dict", "argument", "class body"])
def test_code_that_is_not_traced_cannot_keep_a_fake(how):
    def scenario(jit):
        state, layer, table, kept = types.SimpleNamespace(), nn.Module(), {}, []

        def read():
            return state.hidden

        keepers = {
            "attribute": functools.lru_cache(lambda: kept.append(state.hidden)),
            "method": functools.lru_cache(lambda: kept.append(read() * 2)),
            "dict": functools.lru_cache(lambda: kept.extend(table.values())),
            "argument": functools.partial(functools.lru_cache(lambda module: kept.append(module.hidden)), layer),
        }

        def fn(x):
            state.hidden = layer.hidden = table["hidden"] = hidden = x + 1
            if how in keepers:
                return keepers[how]()

            class Keeper:
                kept.append(hidden)

        jit(fn)(X)
        return kept, list(map(type, kept))

    with pytest.warns(FallbackWarning):
        assert_like_eager(scenario)


def test_a_cached_method_is_traced_beside_a_stored_tensor_that_it_does_not_read():
    class Layer(nn.Module):
        width = 3

        @functools.lru_cache  # noqa: B019
        def ramp(self):
            return torch.arange(self.width)

        def forward(self, x):
            self.last = x + 1
            return self.last * self.ramp()

    assert_like_eager(lambda jit: jit(Layer())(X))


def test_questions_about_the_process_are_asked_again():
    def scenario(jit):
        fn, seen = jit(lambda x: (x + torch.initial_seed(), torch.is_anomaly_enabled(), sys.getrecursionlimit())), []
        for seed, anomaly in ((1, False), (2, False), (2, True)):
            torch.manual_seed(seed)
            with torch.autograd.set_detect_anomaly(anomaly):
                seen.append(fn(X)[:2])
        return seen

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


@may_fall_back
def test_effects_of_native_code_happen_once_in_each_call(tmp_path):
    def scenario(jit):
        stream, items, event, digest = io.StringIO(), queue.Queue(), threading.Event(), hashlib.sha256()
        effects = (
            lambda x: stream.write("a"),
            lambda x: items.put(x + 1),
            lambda x: event.set(),
            lambda x: digest.update(b"a"),
            lambda x: torch.save(x * 2, tmp_path / "saved"),
            lambda x: json.dump(1, stream),
        )
        for fn in map(jit, effects):
            for x in (X, X + 1):
                event.clear()
                fn(x)
                yield stream.getvalue(), list(items.queue), event.is_set(), digest.hexdigest()
        yield torch.load(tmp_path / "saved")

    assert_like_eager(lambda jit: list(scenario(jit)))


@may_fall_back
@pytest.mark.parametrize("falls_back", [False, True])
def test_logging_and_warnings_happen_once_in_each_call(falls_back, caplog):
    logger = logging.getLogger(__name__)

    def fn(x):
        logger.info("x is %s", x * 2)
        logger.debug("hidden")
        warnings.warn("careful", stacklevel=1)
        return x.tolist() if falls_back and x.any() else x

    def scenario(jit):
        compiled = jit(fn)
        caplog.clear()
        with caplog.at_level(logging.INFO, __name__), pytest.warns(UserWarning) as caught:
            compiled(X), compiled(X + 1)
        records = [(x.getMessage(), x.lineno, x.funcName) for x in caplog.records if x.name == __name__]
        return records, [(x.filename, x.lineno) for x in caught if str(x.message) == "careful"]

    assert_like_eager(scenario)


@may_fall_back
@pytest.mark.parametrize(
    "use",
    [
        lambda array, x: torch.from_numpy(array).add_(x),
        lambda array, x: torch.as_tensor(array[1:]).mul_(2),
        lambda array, x: np.add(array, 1, out=array),
        lambda array, x: np.copyto(array[:2], 7),
        lambda array, x: array.__iadd__(1),
        lambda array, x: (torch.from_numpy(own := array.copy()), own.fill(5))[0] + x,
        lambda array, x: (torch.from_numpy(own := array.copy()).add_(x), own.sum().item())[1],
    ],
)
def test_arrays_that_are_written(use):
    def scenario(jit):
        fn, array = jit(use), np.ones(3, np.float32)
        return [(np.array(fn(array, X)).tolist(), array.tolist()) for _ in range(3)]

    assert_like_eager(scenario)


def test_a_trace_keeps_no_view_of_an_array():
    fn, first = unfused(lambda array: torch.as_tensor(array) * 2), np.ones(3, np.float32)
    fn(first)
    first[:] = 5
    assert fn(np.ones(3, np.float32)).tolist() == [2, 2, 2]


def test_a_function_under_lru_cache_runs_in_the_state_of_its_call():
    def scenario(jit):
        weight = nn.Parameter(torch.randn(3, 3))
        square = functools.lru_cache(lambda: weight @ weight)

        def fn(x):
            with torch.autocast("cpu"):
                return square() * x

        compiled, seen = jit(fn), []
        for _ in range(2):
            seen += [y := compiled(X), gradients(y, weight)]
            square.cache_clear()
        return seen

    assert_like_eager(scenario)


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


def class_with_tensor(x):
    class Holder:
        tensor = x + 1

    return Holder if Holder.tensor.ndim else None


@may_fall_back
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: copy.deepcopy(x) + 1,
        lambda x: copy.deepcopy({"a": x * 2, "b": torch.tensor(0.0)}),
        lambda x: copy.copy(x * 2),
        lambda x: pickle.loads(pickle.dumps(x + 1)),
        lambda x: copy.deepcopy(nn.Linear(3, 3)).weight,
        lambda x: nn.Parameter(x * 2),
        lambda x: list(functools.lru_cache(lambda: [x + 1])()),
        lambda x: np.array([None, [x + 1]], dtype=object),
        lambda x: {"a": x * 2}.keys().mapping,
        lambda x: property(lambda _, y=x + 1: y),
        class_with_tensor,
        lambda x: class_with_tensor(x)(),
        lambda x: class_with_tensor(x).tensor,
        lambda x: (y := x + 1, weakref.ref(y)),
    ],
)
def test_no_fake_reaches_the_user(fn):
    def described(value):
        if isinstance(value, property):
            return described(value.fget(None))
        if hasattr(value, "tensor"):
            return described(value.tensor)
        if isinstance(value, tuple):
            return described(value[1]())
        return type(value).__name__, repr(value)

    assert_like_eager(lambda jit: [described(compiled(x)) for compiled in [jit(fn)] for x in (X, X + 1)])


def test_a_module_that_is_first_imported_inside_gets_real_tensors(tmp_path, monkeypatch):
    (tmp_path / "lazily_imported.py").write_text("import torch\nTABLE = torch.ones(3) * 2")
    monkeypatch.syspath_prepend(tmp_path)

    def fn(x):
        from lazily_imported import TABLE

        return x * TABLE

    assert_same(unfused(fn)(X), X * 2)
    assert type(sys.modules.pop("lazily_imported").TABLE) is torch.Tensor


@may_fall_back
@pytest.mark.parametrize("take", [lambda items: items.send(None), lambda items: np.fromiter(items, int, 1).item()])
def test_native_code_takes_new_items_from_an_iterator(take):
    fn, items = unfused(take), (n for n in range(9))
    assert [fn(items) for _ in range(3)] == [0, 1, 2]


@may_fall_back
def test_what_a_fake_does_not_know_of_its_tensor():
    def scenario(jit):
        questions = (
            lambda x: x.storage_offset(),
            lambda x: x[1:].storage_offset(),
            lambda x: x.as_strided((2,), (1,), 1) * 1,
            lambda x: x._base is None,
            lambda x: x._version,
            lambda x: x.is_shared(),
            lambda x: x.untyped_storage().nbytes(),
        )
        inputs = torch.arange(3.0), torch.arange(9.0)[3:6], torch.arange(3.0).add_(1).share_memory_()
        return [[fn(x) for x in inputs] for fn in map(jit, questions)]

    assert_like_eager(scenario)


@pytest.mark.parametrize(
    ("risky", "bad", "error"),
    [
        (torch.linalg.cholesky, -torch.eye(2), torch.linalg.LinAlgError),
        (lambda x: X[x.long()], torch.eye(2) * 9, IndexError),
        (lambda x: (X[x.long()], x)[1], torch.eye(2) * 9, IndexError),
        (lambda x: F.one_hot(x.long(), 3), torch.eye(2) * 9, RuntimeError),
        (lambda x: torch.multinomial(x, 1), -torch.eye(2), RuntimeError),
        (lambda x: torch.distributions.Normal(0, x + 1, validate_args=True).entropy(), -torch.eye(2), ValueError),
    ],
)
@pytest.mark.parametrize("writes_first", [False, True])
def test_an_except_round_an_op_that_fails_on_values(risky, bad, error, writes_first):
    generator = torch.Generator()

    def fn(x, count, log):
        log.append(1)
        if writes_first:
            count += 1
        noise = torch.rand(2), torch.rand(2, generator=generator)
        try:
            return risky(x), noise
        except error:
            return x * 0, noise

    def scenario(jit):
        generator.manual_seed(1)
        compiled, count, log = jit(fn), torch.zeros(()), []
        return [compiled(x, count, log) for x in (torch.eye(2), bad, torch.eye(2))], count, log

    with pytest.warns(FallbackWarning):
        assert_like_eager(scenario)


def test_a_wide_clause_beside_a_look_up_works_after_a_write():
    def fn(index, count):
        count += 1
        with contextlib.suppress(Exception):
            return X[index]

    compiled, count = unfused(fn), torch.zeros(())
    with pytest.warns(FallbackWarning):
        assert_same([compiled(torch.tensor([i]), count) for i in (0, 9)], [X[:1], None])
    assert count == 2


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


@may_fall_back
def test_an_exit_comes_with_the_effects_before_it_and_real_tensors():
    def fn(x, log):
        log.append(1)
        raise SystemExit(x + 1)

    with pytest.raises(SystemExit) as raised:
        unfused(fn)(X, log := [])
    assert log == [1] and type(raised.value.code) is torch.Tensor


@pytest.mark.parametrize("key", [id, lambda x: (id(x), x.dtype)])
def test_a_cache_that_is_keyed_by_id(key):
    def scenario(jit):
        cache, last, tensors = {}, [None, None], [X + 1, X + 2, X + 3]

        def in_dict(x):
            return cache.setdefault(key(x), x * 2)

        def in_slot(x):
            if last[0] != key(x):
                last[:] = key(x), x * 2
            return last[1]

        return [[fn(tensors[i]) for i in (0, 0, 1, 1, 0, 2)] for fn in map(jit, (in_dict, in_slot))]

    assert_like_eager(scenario)


def test_a_warnings_filter_is_set_by_each_call():
    fn = unfused(lambda: (warnings.filterwarnings("ignore", "careful"), warnings.warn("careful", stacklevel=1)))
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            fn()


def test_a_counter_from_outside_counts_once_in_each_call():
    counts = collections.Counter()
    fn = unfused(lambda: counts.update("aab"))
    assert [fn() or dict(counts) for _ in range(3)] == [{"a": 2 * n, "b": n} for n in (1, 2, 3)]


def test_a_list_that_c_code_writes_into():
    def scenario(jit):
        items = list(range(9))
        fn = jit(lambda: np.random.default_rng(1).shuffle(items))
        return [fn() or list(items) for _ in range(3)]

    with pytest.warns(FallbackWarning, match="writes into items"):
        assert_like_eager(scenario)


def test_an_array_is_read_after_its_tensor_is_written():
    array = np.zeros(1, np.float32)
    tensor = torch.from_numpy(array)
    fn = unfused(lambda: (tensor.add_(1), array.item())[1])
    with pytest.warns(FallbackWarning, match="shares its memory"):
        assert [fn(), fn()] == [1, 2]


def test_each_call_returns_generators_of_its_own():
    def make():
        generators = torch.Generator().manual_seed(1), random.Random(1), np.random.default_rng(1)
        return torch.rand(1, generator=generators[0]), *generators

    def scenario(jit):
        fn = jit(make)
        return [(x, torch.rand(2, generator=a), b.random(), c.random()) for x, a, b, c in (fn(), fn(), fn())]

    assert_like_eager(scenario)


def test_printing_follows_the_functions_own_redirection(capsys):
    def fn(stream):
        with contextlib.redirect_stdout(stream):
            print("inside")
        print("outside")

    compiled, stream = unfused(fn), io.StringIO()
    compiled(stream), compiled(stream)
    assert (stream.getvalue(), capsys.readouterr().out) == ("inside\n" * 2, "outside\n" * 2)


def test_the_running_thread_is_traced():
    fn, seen = (
        unfused(lambda: (threading.current_thread().name, threading.current_thread() is threading.main_thread())),
        [],
    )
    thread = threading.Thread(target=lambda: seen.append(fn()), name="other")
    seen.append(fn())
    thread.start()
    thread.join()
    assert [*seen, fn()] == [("MainThread", True), ("other", False), ("MainThread", True)]


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, threading.Condition])
def test_a_lock_is_traced(make):
    lock = make()

    def fn(x):
        with lock:
            return x * 2

    assert_same(unfused(fn)(X), X * 2)
    with pytest.raises(RuntimeError):
        lock.release()


def test_a_failed_trace_gives_its_lock_back():
    lock, fn = threading.RLock(), unfused(lambda x: (lock.acquire(), bool(x.any()), lock.release()))
    with pytest.warns(FallbackWarning):
        fn(X)
    with pytest.raises(RuntimeError):
        lock.release()


def test_a_lock_that_stays_taken_is_taken_in_each_call():
    lock = threading.Lock()
    fn = unfused(lambda: lock.acquire())
    with pytest.warns(FallbackWarning, match="holds a lock"):
        for _ in range(2):
            fn()
            lock.release()


@may_fall_back
def test_state_that_the_function_sets_and_restores():
    def with_doubles(x):
        torch.set_default_dtype(torch.float64)
        try:
            return torch.ones(3) / 3, torch.arange(3) / 3
        finally:
            torch.set_default_dtype(torch.float32)

    def with_own_seed(x):
        with torch.random.fork_rng():
            torch.manual_seed(7)
            return F.dropout(x.repeat(8)), torch.initial_seed()

    def scenario(jit):
        return [[fn(X), fn(X), torch.rand(2)] for fn in map(jit, (with_doubles, with_own_seed))]

    assert_like_eager(scenario)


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


@pytest.mark.parametrize("call", [lambda: os.getcwd(), lambda: torch.get_rng_state(), lambda: torch.set_num_threads(1)])
def test_the_refusal_names_the_call(call):
    with pytest.raises(UnsupportedError, match="getcwd|get_rng_state|set_num_threads"):
        unfused(lambda: call(), fullgraph=True)()


def test_set_grad_enabled_is_traced():
    def fn(x):
        with torch.set_grad_enabled(False):
            frozen = x * 2
        return frozen.requires_grad, torch.set_grad_enabled(True)(torch.sin)(x).requires_grad

    assert_like_eager(lambda jit: jit(fn)(X.clone().requires_grad_()))


class Scaling:
    factor = 1

    @classmethod
    def __torch_function__(cls, fn, types, args, kwargs=None):
        return args[0] * cls.factor


def _holding(item):
    array = np.empty(1, object)
    array[0] = item
    return array


@may_fall_back
@pytest.mark.parametrize(
    ("make", "use", "change"),
    [
        (lambda: np.poly1d([1.0, 2.0]), lambda p: X * float(p(2.0)), lambda p: p.coeffs.fill(3)),
        (lambda: np.ma.array([1.0, 2.0], mask=[0, 0]), lambda a: X * float(a.sum()), lambda a: a.mask.put(0, True)),
        (lambda: _holding([1.0]), lambda a: X * sum(a[0]), lambda a: a[0].append(1.0)),
        (lambda: type("Own", (Scaling,), {})(), lambda s: torch.add(X, s), lambda s: setattr(type(s), "factor", 2)),
        (X.clone, lambda x: x.clone().apply_(math.sqrt), lambda x: x.add_(1)),
        (X.clone, lambda x: x.clone().map_(x, max), lambda x: x.add_(1)),
    ],
)
def test_objects_that_native_code_looks_into(make, use, change):
    def scenario(jit):
        fn, value = jit(use), make()
        return fn(value), change(value), fn(value)

    assert_like_eager(scenario)


@may_fall_back
def test_an_except_round_arithmetic_on_an_item():
    def fn(x):
        try:
            return x * (1 / x.sum().item())
        except ZeroDivisionError:
            return x

    assert_like_eager(lambda jit: list(map(jit(fn), (X, X * 0))))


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
