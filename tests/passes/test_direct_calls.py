"""A trace calls an operator through torch's own function where that can mean nothing else."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from thunder_amp._ir.spelling import ATEN, aten_name
from thunder_amp._torch.dispatch import all_operator_names
from thunder_amp._torch.overloads import quickest, schema_of

aten = torch.ops.aten
A = torch.arange(9.0).view(3, 3)


class Dispatched(Exception):
    pass


class StopAtTheDispatcher(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        raise Dispatched(op, tree_map_only(torch.Tensor, id, (args, kwargs)))


def dispatched(fn, arguments):
    args = [value for argument, value in arguments if not argument.kwarg_only]
    kwargs = {argument.name: value for argument, value in arguments if argument.kwarg_only}
    try:
        with StopAtTheDispatcher():
            fn(*args, **kwargs)
    except Dispatched as stopped:
        return stopped.args
    return None  # a few, such as `numel` and `is_neg`, answer by themselves


def example(argument, position):
    """Of the argument's type, and unlike its neighbours. No kernel gets to see it."""
    kind, count = str(argument.real_type), argument.N or 2
    return {
        "Tensor": torch.ones(2, 2),
        "int": position + 1,
        "float": position + 0.5,
        "number": position + 2,
        "bool": bool(position % 2),
        "str": "mean",
        "List[int]": [position + 1] * count,
        "List[float]": [1.5] * count,
        "List[number]": [1.0],
        "List[bool]": [True] * count,
        "List[Tensor]": [torch.ones(2, 2)],
        "List[Optional[Tensor]]": [None, torch.ones(2).long()],
        "List[str]": [],
        "Layout": torch.strided,
        "ScalarType": torch.float64,
        "MemoryFormat": torch.contiguous_format,
        "Generator": None,
        "Stream": torch.Stream(device="cpu"),
    }[(kind[len("Optional[") : -1] if kind.startswith("Optional[") else kind).replace("SymInt", "int")]


def operators():
    for name in all_operator_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet), overload or "default")


@torch.inference_mode()  # so that the mode sees composite operators whole
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_function_reaches_its_operator_with_the_same_arguments_and_defaults():
    compared = set()
    for op in operators():
        if quickest(op) is op._op or op is aten.retain_grad.default:
            continue
        given = [(argument, example(argument, i)) for i, argument in enumerate(schema_of(op).arguments)]
        for arguments in (given, [(argument, x) for argument, x in given if not argument.has_default_value()]):
            if (call := dispatched(quickest(op), arguments)) is not None:
                assert call == dispatched(op, arguments), op
                compared.add(op)
    assert len(compared) > 800 and {aten.addmm.default, aten.linear.default, aten.add.Tensor} <= compared


def test_an_overload_that_the_function_would_mistake_stays_an_operator():
    assert torch.equal(quickest(aten.add.Scalar)(A, 2, 3), A + 6)  # torch.add has no such third argument


def test_a_new_tensor_does_not_follow_the_default_device():
    with torch.device("meta"):
        assert quickest(aten.scalar_tensor.default)(1.0).is_cpu


def test_an_operator_can_still_be_called_once_its_sibling_has_a_name():
    assert [aten_name(aten.mm.default), aten_name(aten.mm.out)] == ["aten.mm", "aten.mm.out"]
    assert torch.equal(ATEN.mm(A, A), ATEN.mm.out(A, A, out=torch.empty(3, 3)))
