"""Every pointwise operator of the installed torch that the nvFuser backend accepts gives eager's values."""

import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.cuda.support import needs_cuda, needs_nvfuser
from tests.cuda.test_nvfuser_backend import compiled
from thunder_amp.executors.nvfuser import NvFuser

pytestmark = [needs_cuda, needs_nvfuser]

VALUES = [-math.inf, -30.0, -2.5, -1.0, -0.375, 0.0, 0.25, 0.5, 1.0, 1.5, 3.0, 41.0, math.inf, math.nan]
PER_KERNEL = 24


def pointwise_operators():
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and not torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CompositeImplicitAutograd"
        ):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if torch.Tag.pointwise in op.tags and not op._schema.is_mutable:
                yield op


def arguments(op, x, y):
    """Its required arguments: x and y in turn for the tensors, and 2 for the numbers."""
    tensors = iter([x, y, x, y])
    required = [a for a in op._schema.arguments if not a.has_default_value() and not a.kwarg_only]
    return [next(tensors) if str(a.type) == "Tensor" else 2 for a in required]


def calling(operators):
    return lambda x, y: [op(*arguments(op, x, y)) for op in operators]


def accepted(x, y):
    mode = FakeTensorMode()
    for op in pointwise_operators():
        if NvFuser().supports(op, tuple(arguments(op, mode.from_tensor(x), mode.from_tensor(y))), {}):
            try:
                op(*arguments(op, x, y))
            except (RuntimeError, NotImplementedError):
                continue  # eager has no kernel for this dtype
            yield op


@pytest.mark.parametrize(("dtype", "least"), [(torch.bfloat16, 90), (torch.int64, 60)])
def test_pointwise_operators(dtype, least):
    values = torch.tensor([v for v in VALUES if dtype.is_floating_point or math.isfinite(v)]).to(dtype)
    x, y = (grid.flatten().cuda() for grid in torch.meshgrid(values, values, indexing="ij"))
    operators = list(accepted(x, y))
    assert len(operators) >= least
    wrong = []
    for start in range(0, len(operators), PER_KERNEL):
        some = operators[start : start + PER_KERNEL]
        fn = calling(some)
        for op, got, want in zip(some, compiled(fn, x, y)(x, y), fn(x, y), strict=True):
            try:
                torch.testing.assert_close(got.cpu(), want.cpu(), equal_nan=True)
            except AssertionError:
                differs = ~torch.isclose(got.cpu().double(), want.cpu().double(), 1e-2, 1e-5, equal_nan=True)
                wrong.append((str(op), *(t.cpu()[differs][:3].tolist() for t in (x, y, got, want))))
    assert not wrong, "operator, x, y, got, expected:\n" + "\n".join(map(str, wrong))
