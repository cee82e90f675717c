"""A trace calls an operator through torch's own function where that can mean nothing else."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from thunder_amp._ir.spelling import ATEN, aten_name
from thunder_amp._torch.overloads import quickest

aten = torch.ops.aten
A, INDEX = torch.arange(9.0).view(3, 3), torch.tensor([2, 0, 1])


class Calls(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.last = op, repr(args), repr(kwargs or {})
        return op(*args, **kwargs or {})


def dispatched(fn, *args, **kwargs):
    with Calls() as calls:
        fn(*(x.clone() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
    return calls.last


@pytest.mark.parametrize(
    "op, args, kwargs",
    [
        (aten.add.Tensor, (A, 2), {"alpha": 3}),
        (aten.sub.Tensor, (A, A), {"alpha": 0.5}),
        (aten.mul.Tensor, (A, 2.0), {}),
        (aten.transpose.int, (A, 0, 1), {}),
        (aten.addmm.default, (A, A, A), {"beta": 2}),
        (aten.mm.default, (A, A), {}),
        (aten.bmm.default, (A[None], A[None]), {}),
        (aten.copy_.default, (A, A.t(), True), {}),
        (aten.index_copy_.default, (A, 0, INDEX, A), {}),
        (aten.gelu.default, (A,), {"approximate": "tanh"}),
        (aten.native_layer_norm.default, (A, [3], None, None, 1e-5), {}),
        (aten.expand.default, (A, [2, 3, 3]), {}),
    ],
    ids=lambda x: str(x) if callable(x) else "",
)
def test_the_function_reaches_the_same_operator_with_the_same_arguments(op, args, kwargs):
    assert quickest(op).__name__ == op.overloadpacket.__name__
    assert dispatched(quickest(op), *args, **kwargs) == dispatched(op, *args, **kwargs)


def test_an_overload_that_the_function_would_mistake_stays_an_operator():
    assert torch.equal(quickest(aten.add.Scalar)(A, 2, 3), A + 6)  # torch.add has no such third argument


def test_a_new_tensor_does_not_follow_the_default_device():
    with torch.device("meta"):
        assert quickest(aten.scalar_tensor.default)(1.0).is_cpu


def test_an_operator_can_still_be_called_once_its_sibling_has_a_name():
    assert [aten_name(aten.mm.default), aten_name(aten.mm.out)] == ["aten.mm", "aten.mm.out"]
    assert torch.equal(ATEN.mm(A, A), ATEN.mm.out(A, A, out=torch.empty(3, 3)))
