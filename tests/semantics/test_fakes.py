"""No fake tensor outlives tracing, and the function cannot tell one from its real tensor."""

import copy
import functools
import pickle
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers import assert_like_eager, assert_same, gradients, may_fall_back, unfused
from thunder_amp import FallbackWarning

X = torch.arange(1.0, 4.0)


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


NEW_TENSORS_ON_AN_INPUT = {
    "Parameter": nn.Parameter,
    "by keyword": lambda x: nn.Parameter(data=x, requires_grad=False) * 2,
    "ParameterList": lambda x: nn.ParameterList([x])[0] * 2,
    "as_subclass": lambda x: x.as_subclass(torch.Tensor) * 2,
    "copy": lambda x: copy.copy(x) * 2,
    "set_": lambda x: torch.empty(0).set_(x) * 2,
}


@pytest.mark.parametrize("make", NEW_TENSORS_ON_AN_INPUT.values(), ids=NEW_TENSORS_ON_AN_INPUT)
def test_a_tensor_made_on_an_inputs_memory_past_the_modes_runs_eagerly(make):
    fn = unfused(lambda x: make(x))
    with pytest.warns(FallbackWarning):
        assert_same([fn(X), fn(X + 1)], [make(X), make(X + 1)])


def test_a_module_that_is_first_imported_inside_gets_real_tensors(tmp_path, monkeypatch):
    (tmp_path / "lazily_imported.py").write_text("import torch\nTABLE = torch.ones(3) * 2")
    monkeypatch.syspath_prepend(tmp_path)

    def fn(x):
        from lazily_imported import TABLE

        return x * TABLE

    assert_same(unfused(fn)(X), X * 2)
    assert type(sys.modules.pop("lazily_imported").TABLE) is torch.Tensor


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
