"""Comparing each element on its own scale, with no more allowance than other roundings would need."""

import torch

from thunder_amp._ir import leaves
from thunder_amp._torch.dispatch import TorchDispatchMode
from thunder_amp._torch.storage import storage_of

_RUNS, _LEEWAY = 8, 16


class OtherRoundings(TorchDispatchMode):
    """Moves each element that an op makes by about one rounding."""

    def __init__(self, seed):
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {storage_of(x) for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        for x in leaves(result):
            is_new = isinstance(x, torch.Tensor) and storage_of(x) not in given and not x._is_zerotensor()
            if is_new and x.is_floating_point() and not x.is_meta:
                noise = torch.randn(x.shape, generator=self._generator, dtype=torch.float64).to(x.device)
                x.copy_(x * (1 + noise * torch.finfo(x.dtype).eps))
        return result


def _floats(tree):
    return [x.detach().cpu() for x in leaves(tree) if isinstance(x, torch.Tensor) and x.is_floating_point()]


def assert_each_element_is_near(got, want, run_eagerly):
    """A small element is as accurate as a large one, unless eager's own value moves as far with other roundings."""
    got, want = _floats(got), _floats(want)
    assert [x.shape for x in got] == [x.shape for x in want]
    errors = [(x.double() - y.double()).abs().nan_to_num(0, 0) for x, y in zip(got, want, strict=True)]
    allowed = [2 * torch.finfo(y.dtype).eps * (y.double().abs() + torch.finfo(y.dtype).tiny) for y in want]
    for seed in range(_RUNS + 1):
        faults = [index for index, error in enumerate(errors) if (error > allowed[index]).any()]
        if not faults:
            return
        with OtherRoundings(seed):
            other = run_eagerly()
        for index, (x, y) in enumerate(zip(_floats(other), want, strict=True)):
            allowed[index] = allowed[index].fmax(_LEEWAY * (x.double() - y.double()).abs())
    index = faults[0]
    wrong = errors[index] > allowed[index]
    raise AssertionError(f"tensor {index} has {got[index][wrong].tolist()} for {want[index][wrong].tolist()}")
