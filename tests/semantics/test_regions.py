"""Every way of opening, nesting and asking about an autocast region."""

import contextlib
import warnings

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_like_eager, autocast_trace, casts, unfused
from thunder_amp._state import DEVICE_TYPES, ThreadState

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def thread_state():
    before = ThreadState.read()
    yield
    before.write()


def operands():
    return torch.randn(3, 5), torch.randn(4, 5)


@contextlib.contextmanager
def cuda_flag(dtype=FP16):
    """What `torch.autocast("cuda")` sets; its constructor refuses without a GPU."""
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_one_function_follows_the_callers_region():
    def scenario(jit):
        fn, (x, w), seen = jit(F.linear), operands(), []
        for settings in [{"dtype": BF16}, {"dtype": FP16}, {"enabled": False}, {"dtype": BF16}, {"dtype": None}]:
            with torch.autocast("cpu", **settings):
                seen.append(fn(x, w))
            seen += [fn(x, w), ThreadState.read()]
        return seen

    assert_like_eager(scenario)


def test_each_state_is_compiled_once():
    fn, (x, w) = unfused(F.linear), operands()
    for _ in range(3):
        for dtype, cache in [(BF16, True), (BF16, False), (FP16, True)]:
            with torch.autocast("cpu", dtype, cache_enabled=cache):
                fn(x, w)
    assert (thunder.cache_misses(fn), thunder.cache_hits(fn)) == (3, 6)


def test_cuda_autocast_leaves_cpu_tensors_alone():
    fn, (x, w) = unfused(F.linear), operands()
    with cuda_flag():
        assert fn(x, w.requires_grad_()).dtype is FP32
    assert not any(
        "convert_element_type" in str(trace) for trace in thunder.last_traces(fn) + thunder.last_backward_traces(fn)
    )
    with cuda_flag(), torch.autocast("cpu", BF16):
        assert fn(x, w).dtype is BF16
    assert [cast.output.dtype for cast in casts(autocast_trace(fn).bound_symbols)] == [thunder.bfloat16] * 2


def test_device_types_come_from_torch():
    assert {"cpu", "cuda", "xpu", "mps"} <= set(DEVICE_TYPES)


def test_a_question_about_another_device_is_guarded():
    def scenario(jit):
        fn, seen = jit(lambda x: x + torch.is_autocast_enabled("xpu")), []
        for enabled in (False, True, False):
            torch.set_autocast_enabled("xpu", enabled)
            seen.append(fn(torch.zeros(1)))
        return seen

    assert_like_eager(scenario)


def test_nested_regions_and_their_queries():
    def ask():
        return torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled()

    def nested(x, w):
        seen = [ask(), F.linear(x, w)]
        with torch.autocast("cpu", FP16, cache_enabled=False):
            seen += [ask(), F.linear(x, w)]
            with torch.autocast("cpu", enabled=False):
                seen += [ask(), F.linear(x, w)]
                with torch.autocast("cpu"):
                    seen += [ask(), F.linear(x, w)]
        return [*seen, ask(), F.linear(x, w)]

    def scenario(jit):
        fn, (x, w) = jit(nested), operands()
        with torch.autocast("cpu", BF16):
            inside = fn(x, w)
        return inside, fn(x, w), ThreadState.read()

    assert_like_eager(scenario)


@pytest.mark.filterwarnings("ignore:.*(deprecated|not supported|not available|CUDA).*")
@pytest.mark.parametrize(
    "region",
    [
        lambda: torch.autocast("cpu", FP32),
        lambda: torch.amp.autocast(device_type="cpu", dtype=None),
        lambda: torch.cpu.amp.autocast(dtype=FP16),
        lambda: torch.cuda.amp.autocast(enabled=False),
    ],
    ids=["float32", "no dtype", "cpu.amp", "cuda.amp"],
)
def test_spellings_as_context_and_as_decorator(region):
    def inside(x, w):
        with region():
            return F.linear(x, w)

    def scenario(jit):
        functions, (x, w) = [jit(inside), jit(region()(lambda x, w: x @ w.T))], operands()
        with torch.autocast("cpu", FP16):
            nested = [fn(x, w) for fn in functions]
        return nested, [fn(x, w) for fn in functions], ThreadState.read()

    assert_like_eager(scenario)


def test_settings_as_arguments():
    def project(x, w, dtype, *, on):
        with torch.autocast(x.device.type, dtype, enabled=on):
            return F.linear(x, w)

    def scenario(jit):
        fn, (x, w) = jit(project), operands()
        return [fn(x, w, dtype, on=on) for dtype, on in [(FP16, True), (BF16, True), (BF16, False), (FP16, True)]]

    assert_like_eager(scenario)


def test_setters_outlast_the_call():
    def switch_on(x, w):
        before = F.linear(x, w)
        torch.set_autocast_enabled("cpu", True)
        torch.set_autocast_dtype("cpu", FP16)
        torch.set_autocast_cache_enabled(False)
        return before, F.linear(x, w)

    def scenario(jit):
        fn, (x, w), start, seen = jit(switch_on), operands(), ThreadState.read(), []
        for _ in range(2):
            seen += [fn(x, w), ThreadState.read(), fn(x, w)]
            start.write()
        return seen

    assert_like_eager(scenario)


@contextlib.contextmanager
def full_precision():
    with torch.autocast("cpu", enabled=False):
        yield


def test_an_exception_leaves_the_state_as_in_eager():
    def look_up(table, ids, refuse):
        with full_precision():
            if refuse:
                raise KeyError("refused")
            return table[ids]

    def scenario(jit):
        fn, table, seen = jit(look_up), torch.randn(3, 2), []
        with torch.autocast("cpu"):
            for ids, refuse, error in [([0], True, KeyError), ([7], False, IndexError)]:
                with pytest.raises(error):
                    fn(table, torch.tensor(ids), refuse)
                seen.append(ThreadState.read())
            return seen, fn(table, torch.tensor([1]), False)

    assert_like_eager(scenario)


def test_an_exception_caught_inside_closes_its_region():
    def retry(x, w):
        try:
            with torch.autocast("cpu", FP16), full_precision():
                return x @ w
        except RuntimeError:
            return x @ w.T

    assert_like_eager(lambda jit: jit(retry)(*operands()))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_python_sees_eagers_dtypes(dtype):
    def branch(x, w):
        y = F.linear(x, w)
        tests = y.dtype == FP16, y.dtype is BF16, y.dtype in (FP16, FP32), {FP16: 1, BF16: 2}[y.dtype], str(y.dtype)
        return (
            tests,
            y.masked_fill(y < 0, torch.finfo(y.dtype).min),
            x.to(y.dtype),
            isinstance(y, torch.Tensor),
            type(y),
        )

    with torch.autocast("cpu", dtype):
        assert_like_eager(lambda jit: jit(branch)(*operands()))


def test_default_dtype_and_device_are_part_of_the_key():
    def scenario(jit):
        fn = jit(lambda: torch.ones(2) * 2)
        first = fn()
        torch.set_default_dtype(torch.float64)
        second = fn()
        torch.set_default_dtype(FP32)
        with torch.device("meta"):
            return first, second, fn().device

    assert_like_eager(scenario)


def test_warnings_point_at_the_users_line():
    def noisy(x):
        warnings.warn("mind this", stacklevel=1)
        return nn.functional.relu(x)

    with pytest.warns(UserWarning, match="mind this") as caught:
        unfused(noisy)(torch.ones(1))
    assert caught[0].filename == __file__
