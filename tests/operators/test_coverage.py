"""The samples reach every autocast kernel of the installed torch, so that a new torch cannot add one unnoticed."""

import contextlib
import functools
import re

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.operators.kernels import KERNELS
from tests.operators.sample import VARIANTS, region

KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def _with_kernel(key):
    names = torch._C._dispatch_get_all_op_names()
    return {
        name
        for name in names
        if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    }


def _operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@contextlib.contextmanager
def _watching(key):
    """Put a witness in front of each of the dispatcher's kernels for `key`."""
    reached = set()

    def witness(name, kernel, keyset, /, *args, **kwargs):
        reached.add(name)
        return kernel.call_boxed(keyset, *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in _with_kernel(key):
            kernel = torch.library.get_kernel(_operator(name), key)
            library.impl(_operator(name), functools.partial(witness, name, kernel), key, with_keyset=True)
        yield reached


def unreached(device, samples):
    """Fake tensors pass through the same kernels as real ones, and need no GPU."""
    variant = VARIANTS["float32 in bf16"]
    with _watching(KEYS[device]) as reached:
        for sample in samples:
            mode = FakeTensorMode() if device == "cuda" else None
            args, kwargs = sample.fake_arguments(variant, device, mode) if mode else sample.arguments(variant, device)
            # Whether the call then succeeds is for the tests that compare it with eager.
            with mode or contextlib.nullcontext(), region(device, variant.low), contextlib.suppress(Exception):
                sample.fn(*args, **kwargs)
    # Named tensors are refused: see test_limits.py.
    return {name for name in _with_kernel(KEYS[device]) - reached if not re.search(r"\.(.*[dD]imname|names_)", name)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", KEYS)
def test_every_autocast_kernel_has_a_sample(device):
    assert len(_with_kernel(KEYS[device])) > 100
    assert unreached(device, KERNELS[device].values()) == set()


@pytest.mark.filterwarnings("ignore")
def test_a_missing_sample_is_noticed():
    assert unreached("cpu", [x for name, x in KERNELS["cpu"].items() if name != "conv_tbc"]) == {"aten::conv_tbc"}
