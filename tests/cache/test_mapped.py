"""Weights that lie in a mapped file, as `from_pretrained` and `torch.load(mmap=True)` leave them."""

import numpy as np
import pytest
import torch
from torch import nn

import thunder_amp
from tests.cache.support import WeightCasts, assert_same, in_region, unfused
from thunder_amp._torch.mapped import CAN_SWAP_MEMORY

WIDTH = 160
X = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "weight").write_bytes(torch.randn(WIDTH, WIDTH).numpy().tobytes())
    return str(tmp_path / "weight")


def layer_on(memory, trainable=True):
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    layer.weight = nn.Parameter(memory.view(WIDTH, WIDTH), requires_grad=trainable)
    return layer


def loaded(tmp_path):
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    torch.save(layer.state_dict(), tmp_path / "layer.pt")
    layer.load_state_dict(torch.load(tmp_path / "layer.pt", mmap=True), assign=True)
    return layer


def casts_when_warm(layer, compiled):
    with torch.no_grad():
        in_region(compiled, X)
        with WeightCasts([layer.weight]) as casts:
            result = in_region(compiled, X)
        assert_same(result, in_region(nn.functional.linear, X, layer.weight.clone()))
    return casts.count


def test_a_mapped_weight_is_cached_and_never_stale(tmp_path):
    layer = loaded(tmp_path)
    compiled, before = unfused(layer), layer.weight.detach().clone()
    assert casts_when_warm(layer, compiled) == 0 and not thunder_amp.cache_info().not_kept
    assert_same(layer.weight.detach(), before)
    layer.weight.data[3, 4] += 1
    assert casts_when_warm(layer, compiled) == 0
    assert_same(torch.load(tmp_path / "layer.pt")["weight"], before)


def test_other_tensors_in_the_process_are_not_asked(tmp_path):
    class Touchy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise TypeError("not for this class")

    bystanders = nn.LazyLinear(2), torch.ones(2).as_subclass(Touchy)
    layer = loaded(tmp_path)
    assert casts_when_warm(layer, unfused(layer)) == 0
    del bystanders


def test_an_earlier_state_dict_stays_an_alias(tmp_path):
    layer = loaded(tmp_path)
    compiled, state = unfused(layer), layer.state_dict()
    assert casts_when_warm(layer, compiled) == (0 if CAN_SWAP_MEMORY else 1)
    state["weight"][3, 4] = 7
    casts_when_warm(layer, compiled)
    assert layer.weight[3, 4] == 7


@pytest.mark.parametrize("kind", ["numpy", "dlpack", "dlpack of the weight itself"])
def test_a_weight_stays_where_a_bare_address_points_to(kind, tmp_path):
    layer = loaded(tmp_path).requires_grad_(False)
    compiled = unfused(layer)
    export = torch.Tensor.numpy if kind == "numpy" else torch.from_dlpack
    views = [export(layer.weight if "itself" in kind else layer.weight.detach())]
    assert casts_when_warm(layer, compiled) == 1
    views[0][3, 4] = 7
    casts_when_warm(layer, compiled)
    assert layer.weight[3, 4] == 7


def test_it_moves_once_the_array_is_gone(tmp_path):
    layer = loaded(tmp_path)
    compiled, view = unfused(layer), layer.weight.detach().numpy()
    assert casts_when_warm(layer, compiled) == 1
    del view
    assert casts_when_warm(layer, compiled) == 0


def test_a_weight_on_numpys_own_mapping_stays_there(file):
    array = np.memmap(file, np.float32, "c")
    layer = layer_on(torch.from_numpy(array))
    compiled = unfused(layer)
    casts_when_warm(layer, compiled)
    array[0] = 7
    casts_when_warm(layer, compiled)
    assert layer.weight[0, 0] == 7


def test_two_storages_on_one_mapping_stay_aliases(file):
    mapping = torch.UntypedStorage.from_file(file, False, WIDTH * WIDTH * 4)
    layers = [layer_on(torch.empty(0).set_(mapping[:])) for _ in range(2)]
    casts_when_warm(layers[0], unfused(layers[0]))
    layers[1].weight.data[0, 0] = 7
    assert layers[0].weight[0, 0] == 7


def test_a_shared_mapping_is_never_moved(file):
    layer, other = (layer_on(torch.from_file(file, True, WIDTH * WIDTH)) for _ in range(2))
    compiled = unfused(layer)
    assert casts_when_warm(layer, compiled) == 1
    other.weight.data[0, 0] = 7
    casts_when_warm(layer, compiled)
    assert layer.weight[0, 0] == 7
