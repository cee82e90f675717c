"""Every way we know to change the weight of a square `nn.Linear`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

Write = Callable[[nn.Linear], object]
WRITES: dict[str, Write] = {}


def write(function: Write) -> Write:
    WRITES[function.__name__] = torch.no_grad()(function)
    return function


def fresh(layer: nn.Linear) -> Tensor:
    return torch.randn(layer.weight.shape)


def step(optimizer: type[torch.optim.Optimizer], options: dict[str, bool], layer: nn.Linear) -> None:
    layer.weight.grad = fresh(layer)
    optimizer([layer.weight], lr=100.0 if optimizer is torch.optim.Adadelta else 0.5, **options).step()
    layer.weight.grad = None


for _name in "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD".split():
    for _kind in ["plain", "foreach"] + ["fused"] * (_name in ("Adagrad", "Adam", "AdamW", "SGD")):
        _options = {"foreach": False} if _kind == "plain" else {_kind: True}
        WRITES[f"{_name}_{_kind}"] = partial(step, getattr(torch.optim, _name), _options)
WRITES["Muon"] = partial(step, torch.optim.Muon, {})


@write
def lbfgs(layer):
    target = fresh(layer)

    def closure():
        layer.weight.grad = layer.weight.detach() - target
        return layer.weight.grad.square().sum() / 2

    torch.optim.LBFGS([layer.weight], max_iter=3).step(closure)
    layer.weight.grad = None


@write
def in_place(layer):
    layer.weight.neg_()


@write
def initializer(layer):
    nn.init.normal_(layer.weight)


@write
def through_data(layer):
    layer.weight.data.copy_(fresh(layer))


@write
def one_element(layer):
    layer.weight.data[1, 2] += 3


@write
def through_view(layer):
    layer.weight.data.t()[1].add_(1)


@write
def out_argument(layer):
    torch.add(fresh(layer), 1, out=layer.weight.data)


@write
def through_storage(layer):
    storage = layer.weight.untyped_storage()
    storage.copy_(torch.randn(storage.nbytes() // 4).untyped_storage())


@write
def in_inference_mode(layer):
    with torch.inference_mode():
        layer.weight.data.add_(1)


@write
def foreach_average(layer):
    torch._foreach_lerp_([layer.weight.data], [fresh(layer)], 0.5)


@write
def swa_average(layer):
    torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)([layer.weight.detach()], [fresh(layer)], None)


@write
def rebind_data(layer):
    layer.weight.data = fresh(layer)


@write
def rebind_transposed(layer):
    layer.weight.data = layer.weight.data.t()


@write
def rebind_parameter(layer):
    layer.weight = nn.Parameter(fresh(layer))


@write
def set_storage(layer):
    layer.weight.set_(fresh(layer))


@write
def swap_tensors(layer):
    # A parameter that some graph still refers to cannot be swapped, in eager too.
    torch.utils.swap_tensors(layer.weight, nn.Parameter(fresh(layer)))


@write
def load_state(layer):
    layer.load_state_dict({"weight": fresh(layer)}, strict=False)


@write
def assign_state(layer):
    layer.load_state_dict({"weight": fresh(layer)}, strict=False, assign=True)


@write
def through_state_dict(layer):
    layer.state_dict()["weight"].add_(1)


@write
def convert_and_back(layer):
    layer.to(torch.float64).weight.add_(1)
    layer.to(torch.float32)


@write
def into_flat_buffer(layer):
    flat = nn.utils.parameters_to_vector(layer.parameters()) + 1
    nn.utils.vector_to_parameters(flat, layer.parameters())


@write
def numpy_view(layer):
    layer.weight.detach().numpy()[2, 1] += 3


@write
def dlpack_view(layer):
    torch.from_dlpack(layer.weight.detach())[2, 1] += 3


@write
def onto_numpy_memory(layer):
    layer.weight.data = torch.from_numpy(fresh(layer).numpy())


@write
def into_shared_memory(layer):
    layer.weight.data = layer.weight.data.clone().share_memory_().add_(1)


@write
def hidden_by_a_lazy_clone(layer):
    layer.weight.data.add_(1)
    if layer.weight.untyped_storage().resizable() and not layer.weight.is_shared():
        torch._lazy_clone(layer.weight.detach())


@write
def free_and_refill_storage(layer):
    storage = layer.weight.untyped_storage()
    if storage.resizable() and not storage.is_shared():
        size = storage.nbytes()
        storage.resize_(0)
        storage.resize_(size)
    torch.empty(0).set_(storage).normal_()
