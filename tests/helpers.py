"""Comparing a compiled function with eager PyTorch, which is the oracle of every test."""

import functools

import pytest
import thunder
import torch
from thunder.core import prims

import thunder_amp

# The largest error allowed, as a share of the expected tensor's largest magnitude.
# One bfloat16 rounding is up to 4e-3; a fused kernel may skip some and sum in another order.
ROUNDED, EXACT = 3e-2, 1e-5

may_fall_back = pytest.mark.filterwarnings("ignore::thunder_amp.FallbackWarning")


def unfused(fn, **options):
    """All of thunder_amp but the kernels, which take seconds to compile."""
    return thunder_amp.jit(fn, executors=["torch"], **options)


def eager(fn, **options):
    return fn


def assert_same(got, want, tolerance=EXACT, where="result"):
    """Nested lists, tuples and dicts hold equal things; tensors agree in dtype, shape and, to `tolerance`, value."""
    if isinstance(want, torch.Tensor):
        assert isinstance(got, torch.Tensor), f"{where}: {got!r} is no tensor"
        assert (got.dtype, got.shape, got.device) == (want.dtype, want.shape, want.device), (
            f"{where}: {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
        )
        got, want = got.detach().cpu(), want.detach().cpu()
        scale = 0.0
        if want.is_floating_point() or want.is_complex():
            got, want = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in (got, want))
            scale = want[want.isfinite()].abs().max().item() if want.isfinite().any() else 0.0
        message = functools.partial("{}: {}".format, where)
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance * scale, equal_nan=True, msg=message)
    elif isinstance(want, dict):
        assert type(got) is type(want) and list(got) == list(want), f"{where}: {got!r:.200}"
        for key in want:
            assert_same(got[key], want[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(want, (list, tuple)):
        assert type(got) is type(want) and len(got) == len(want), f"{where}: {got!r:.200}, expected {want!r:.200}"
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{index}]")
    else:
        assert type(got) is type(want) and got == want, f"{where}: {got!r}, expected {want!r}"


def assert_like_eager(scenario, jit=unfused, tolerance=EXACT):
    """`scenario(jit)` returns what `scenario(eager)` does, from the same seed."""
    results = []
    for wrap in (eager, jit):
        torch.manual_seed(0)
        results.append(scenario(wrap))
    assert_same(results[1], results[0], tolerance)


def gradients(outputs, *leaves):
    """Backpropagate a fixed, uneven cotangent; return the leaves' gradients and clear them."""
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    cotangents = [torch.arange(1.0, y.numel() + 1).sin().reshape(y.shape).to(y) for y in outputs]
    torch.autograd.backward(outputs, cotangents)
    grads = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return grads


def gradients_by_module(model):
    """A layer's are joined, since that of an attention key's bias is zero but for rounding and has no scale itself."""
    joined = {}
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            joined.setdefault(name.removesuffix(".bias").removesuffix(".weight"), []).append(weight.grad.flatten())
    return {name: torch.cat(parts) for name, parts in joined.items()}


def count_warnings(caught, text):
    """Others may be among them by chance, from a first import or from the collector."""
    return sum(text in str(warning.message) for warning in caught)


def autocast_trace(compiled):
    (trace,) = [trace for trace in thunder.last_traces(compiled) if "Autocast" in str(trace.get_provenance())]
    return trace


def casts(symbols):
    return [symbol for symbol in symbols if symbol.sym is prims.convert_element_type]


def regions(trace):
    return [symbol for symbol in trace.bound_symbols if symbol.sym.is_fusion]
