"""A call with descriptions in place of its tensors, and what eager or a compiled function makes of it."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.helpers import EXACT, assert_same, eager, gradients, unfused

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
bf16, f16, f32, f64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
by_device = pytest.mark.parametrize("device", DEVICES)


@dataclasses.dataclass(frozen=True)
class Spec:
    """A tensor to be made. `values` turns normal noise into what the operator accepts."""

    shape: tuple[int, ...]
    values: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    grad: bool = True
    dtype: torch.dtype | None = None  # None: the variant chooses


def T(*shape, **more):
    return Spec(shape, **more)


def const(*shape, **more):
    return Spec(shape, grad=False, **more)


def positive(*shape, **more):
    return Spec(shape, lambda x: x.abs() + 0.5, **more)


def unit(*shape, **more):
    return Spec(shape, lambda x: 0.1 + 0.8 * x.sigmoid(), **more)


def signs(*shape):
    return const(*shape, values=torch.sign)


def definite(size, **more):
    return Spec((size, size), lambda x: x @ x.T / size + 2 * torch.eye(size), **more)


def triangular(size):
    return Spec((size, size), lambda x: x.tril(-1) / size + 2 * torch.eye(size))


def indices(bound, *shape, start=0, dtype=torch.int64):
    """Distinct as long as there are no more than `bound`."""
    return const(*shape, values=lambda x: start + x.flatten().argsort().view(x.shape) % bound, dtype=dtype)


def mask(*shape):
    """Its diagonal is True, so that no row is masked whole."""
    return const(*shape, values=lambda x: (x > 0) | torch.eye(*x.shape[-2:], dtype=torch.bool), dtype=torch.bool)


@dataclasses.dataclass(frozen=True)
class Variant:
    """How a sample's tensors are made, and the region that it runs in."""

    low: torch.dtype
    dtypes: tuple[torch.dtype, ...]  # handed to the floating-point tensors in turn
    layout: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    grad: bool = True


def scattered(x):
    """The same values with the dimensions laid out in reverse, and with gaps."""
    if x.ndim == 0:
        return x
    if x.ndim == 4:
        return x.contiguous(memory_format=torch.channels_last)
    dims = list(reversed(range(x.ndim)))
    return x.new_empty(*reversed(x.shape), 2)[..., 0].permute(dims).copy_(x)


VARIANTS = {
    "float32 in bf16": Variant(bf16, (f32,)),
    "bf16 in bf16": Variant(bf16, (bf16,)),
    "mixed in fp16": Variant(f16, (f16, f32)),
    "mixed and strided in bf16": Variant(bf16, (f32, bf16), scattered),
    "float64 in fp16": Variant(f16, (f64,), grad=False),
}


class Sample:
    """`fn(*args, **kwargs)`. If `fn` is a module, each run gets a copy of it."""

    def __init__(self, fn, /, *args, **kwargs):
        self.fn, self.args, self.kwargs = fn, args, kwargs

    def arguments(self, variant, device):
        generator, count = torch.Generator().manual_seed(0), 0

        def make(spec):
            nonlocal count
            dtype = spec.dtype or variant.dtypes[count % len(variant.dtypes)]
            count += spec.dtype is None
            x = spec.values(torch.randn(spec.shape, generator=generator)).to(dtype).to(device)
            return variant.layout(x).requires_grad_(spec.grad and variant.grad)

        return pytree.tree_map_only(Spec, make, (self.args, self.kwargs))

    def fake_arguments(self, variant, device, mode):
        """They need no gradient: on a torch built without CUDA, autograd aborts when it meets a CUDA tensor."""

        def fake(x):
            with mode:
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

        return pytree.tree_map_only(torch.Tensor, fake, self.arguments(variant, "cpu"))

    def run(self, jit, variant, device, roots=None):
        """The results, the gradients, and the arguments as the call left them. `roots`: how many get a gradient."""
        fn, (args, kwargs) = self.fn, self.arguments(variant, device)
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if isinstance(fn, torch.nn.Module):
            fn = copy.deepcopy(fn).to(device, f64 if variant.dtypes == (f64,) else None)
            tensors += [*fn.parameters(), *fn.buffers()]
        torch.manual_seed(0)
        # Eager sums the gradients of a cached cast in low precision. Ours must act as if there were no cache.
        with torch.autocast(device, variant.low, cache_enabled=jit is not eager), torch.set_grad_enabled(variant.grad):
            result = jit(fn)(*args, **kwargs)
        outputs = [y for y in pytree.tree_leaves(result) if isinstance(y, torch.Tensor)]
        roots = [y for y in outputs if y.requires_grad][:roots]
        grads = gradients(roots, *(x for x in tensors if x.is_leaf)) if roots else None
        return {"result": result, "needs grad": [y.requires_grad for y in outputs], "grads": grads, "inputs": tensors}


@contextlib.contextmanager
def region(device, dtype):
    """An autocast region, even for a device that is not there; `torch.autocast` would switch itself off."""
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])
        torch.clear_autocast_cache()


def compare(run, jit=unfused, tolerance=EXACT):
    """`run(jit)` returns or raises what `run(eager)` does. Says whether eager returned."""
    try:
        want = run(eager)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        with pytest.raises(type(error)) as raised:
            run(jit)
        assert not type(raised.value).__module__.startswith("thunder_amp"), f"eager says: {error}"
        return False
    assert_same(run(jit), want, tolerance)
    return True


def check(sample, variant, device, roots=None, **more):
    return compare(functools.partial(sample.run, variant=variant, device=device, roots=roots), **more)


def named(samples: dict[str, Any]):
    return pytest.mark.parametrize("sample", samples.values(), ids=samples)
