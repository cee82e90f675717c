"""What a trace cannot hold is refused by name."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import pack_padded_sequence

from tests.helpers import unfused
from thunder_amp import UnsupportedError


@pytest.mark.parametrize("device", ["xpu", "mps"])
def test_a_device_that_thunder_lacks(device):
    with FakeTensorMode():
        x = torch.empty(3, 3, device=device)
    with pytest.raises(UnsupportedError, match=f"cannot hold .* on {device}"):
        unfused(lambda x: x @ x, fullgraph=True)(x)


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_dtype_that_thunder_lacks(made_inside):
    x = torch.zeros(4, dtype=torch.int16 if made_inside else torch.bits16)
    with pytest.raises(UnsupportedError, match="cannot hold a torch.bits16"):
        unfused(lambda x: x.view(torch.bits16), fullgraph=True)(x)


def test_a_sparse_input():
    with pytest.raises(UnsupportedError, match="x is a sparse"):
        unfused(lambda x: x * 2, fullgraph=True)(torch.eye(3).to_sparse())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.nested.nested_tensor([x, x[:1]]),
        lambda x: torch.nested.as_nested_tensor([x, x[:1]]),
        lambda x: x.to_mkldnn(),
        lambda x: (x * 2).as_subclass(type("Own", (torch.Tensor,), {})),
    ],
)
def test_a_tensor_that_cannot_be_fake(make):
    with pytest.raises(UnsupportedError, match=r"test_limits.py:\d+"):
        unfused(make, fullgraph=True)(torch.ones(2, 2))


@pytest.mark.skipif(not hasattr(torch._C.TensorBase, "names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_named_dimensions():
    with pytest.raises(UnsupportedError, match="x has named dimensions"):
        unfused(lambda x: x.prod("rows"), fullgraph=True)(torch.ones(2, 3, names=("rows", "columns")))


@pytest.mark.parametrize("make", [torch.FloatTensor, torch.LongTensor, torch.Size])
def test_a_constructor_that_reads_values_in_c(make):
    with pytest.raises(UnsupportedError, match="test_limits.py.*values of a tensor.*torch.compile"):
        unfused(lambda x: make([x[0]]), fullgraph=True)(torch.tensor([2, 3]))


def test_packed_sequences():
    gru, x = torch.nn.GRU(3, 4), torch.ones(5, 2, 3)
    with pytest.raises(UnsupportedError, match="test_limits.py.*Packing sequences.*torch.compile"):
        unfused(lambda x: gru(pack_padded_sequence(x, [5, 3])), fullgraph=True)(x)
    with pytest.raises(UnsupportedError, match="values of a tensor.*torch.compile"):
        unfused(gru, fullgraph=True)(pack_padded_sequence(x, [5, 3]))


def test_an_absolute_offset_into_part_of_a_tensor():
    compiled, x = unfused(lambda x: x.as_strided((2,), (2,), 1) * 1, fullgraph=True), torch.arange(8.0)
    assert compiled(x[:4]).tolist() == [1, 3]
    with pytest.raises(UnsupportedError, match="absolute offset into x"):
        compiled(x[4:])
