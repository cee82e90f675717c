"""What a trace does only once although it writes into an input: looking its weights up, and building a mask."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import ROUNDED, assert_like_eager, gradients, unfused
from thunder_amp._capture.overlap import lie_apart


def count(fn, name):
    return sum(op.sym.name.startswith(name) for op in thunder.last_traces(fn)[-1].ops)


def test_tensors_lie_apart_only_if_no_storage_of_theirs_overlaps():
    a, b, c = (torch.zeros(64) for _ in range(3))
    assert lie_apart([a, b], [c]) and lie_apart([a[:8], a[8:]], [b, c]) and lie_apart([a], [b, torch.from_dlpack(c)])
    for alias in (a, a[60:], a.view(torch.int32), torch.from_dlpack(a[63:])):
        assert not lie_apart([b, a], [c, alias]) and not lie_apart([alias], [a])
    assert not lie_apart([a[:8], a[8:]], [a])


@pytest.mark.parametrize("alias", [lambda x: x, torch.from_dlpack], ids=["a view", "another storage"])
def test_an_input_that_comes_to_overlap_a_weight(alias):
    def scenario(jit):
        layer = nn.Linear(4, 4, bias=False)

        def twice(x, state):
            first = layer(x)
            state.neg_()
            return first, layer(x)

        fn, x, results = jit(twice), torch.randn(2, 4), []
        for overlaps in (False, False, True, True):
            with torch.no_grad(), torch.autocast("cpu", cache_enabled=fn is not twice):
                results.append(fn(x, alias(layer.weight.detach()[2:]) if overlaps else torch.ones(2, 4)))
            assert fn is twice or count(fn, "weight_cache") == 1 + overlaps
        return results

    assert_like_eager(scenario, tolerance=ROUNDED)


def attend(x, mask):
    return F.scaled_dot_product_attention(x, x, x, mask)


def visible(positions):
    return torch.arange(4) <= positions[:, None]


def test_layers_share_a_mask_unless_a_write_may_have_changed_it():
    def layers(x, positions, state):
        for _ in range(3):
            x = attend(x, visible(positions))
            state.add_(1)
        return x

    def scenario(jit):
        fn, x, results = jit(layers), torch.randn(1, 2, 4, 8, requires_grad=True), []
        for overlaps in (False, True):
            positions = torch.zeros(4, dtype=torch.int64)
            y = fn(x, positions, positions[1:] if overlaps else torch.arange(3))
            results.append((y, gradients(y, x)))
            assert fn is layers or count(fn, "where") == (3 if overlaps else 1)
        return results

    assert_like_eager(scenario)


def test_a_second_derivative_beside_a_shared_mask():
    """Torch has none for the attention kernel that takes the mask, so none passes through it."""

    def layers(x, scale):
        positions = torch.arange(4)
        return attend(attend(x, visible(positions)), visible(positions)) * scale.sin()

    def scenario(jit):
        fn, x, scale = jit(layers), torch.randn(1, 2, 4, 8), torch.randn(8, requires_grad=True)
        (first,) = torch.autograd.grad(fn(x, scale).sum(), scale, create_graph=True)
        assert fn is layers or count(fn, "where") == 1
        return first, gradients(first, scale)

    assert_like_eager(scenario)


def overwritten(x):
    mask = torch.zeros(4, 4)
    first = attend(x, mask)
    mask[:, 0] = -9
    return first, attend(x, torch.zeros(4, 4)), attend(x, mask)


UNEQUAL_MASKS = {
    "random": lambda x: [attend(x, torch.randn(4, 4)) for _ in range(2)],
    "other arguments": lambda x: [attend(x, torch.ones(4, 4).tril(k).bool()) for k in (0, 1)],
    "close constants": lambda x: [attend(x, (torch.tensor([[1 + e, 1, 1, 1]]) - 1) * 1e6) for e in (1e-6, 3e-6)],
    "overwritten": overwritten,
}


@pytest.mark.parametrize("fn", UNEQUAL_MASKS.values(), ids=UNEQUAL_MASKS)
def test_masks_that_only_look_alike(fn):
    assert_like_eager(lambda jit: jit(fn)(torch.randn(1, 2, 4, 8)))


def test_masks_that_are_returned_stay_two():
    def both(x):
        masks = [torch.zeros(4, 4) for _ in range(2)]
        return masks, [attend(x, mask) for mask in masks]

    (first, second), _ = unfused(both)(torch.randn(1, 2, 4, 8))
    assert first.data_ptr() != second.data_ptr()
