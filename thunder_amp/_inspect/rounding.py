"""How coarse a run's rounding is, and what would have come out had it fallen otherwise."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from thunder_amp._inspect.observer import Observer
from thunder_amp._inspect.watch import LOW
from thunder_amp._ir import tensors_in
from thunder_amp._torch.dispatch import no_function_modes
from thunder_amp._torch.storage import storage_of


class Rounding(Observer):
    """`size` is that of one rounding in the lowest 16-bit dtype that any op returns."""

    size = 0.0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        with no_function_modes():
            self.size = max([self.size, *(torch.finfo(x.dtype).eps for x in tensors_in(result) if x.dtype in LOW)])
        return result


class Jitter(Observer):
    """Moves some elements of each new 16-bit tensor to a neighbouring number."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)  # the model's own draws must stay the same

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        with no_function_modes():
            given = set(map(storage_of, tensors_in((args, kwargs))))
            for x in tensors_in(result):
                if x.dtype in LOW and x.layout is torch.strided and storage_of(x) not in given:
                    noise = torch.rand(x.shape, generator=self._generator, device="cpu", dtype=torch.float32) - 0.5
                    x.copy_(x * (1 + noise.to(x.device) * torch.finfo(x.dtype).eps * 1.5))
        return result


class Spread:
    """The least and the greatest that each element has been in some honest runs."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._bounds = {name: (x, x) for name, x in values.items() if _is_dense_float(x)}

    def _known(self, values: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor, torch.Tensor]]:
        for name, (low, high) in self._bounds.items():
            if _is_dense_float(values.get(name)) and values[name].shape == low.shape:
                yield name, values[name], low, high

    def widen(self, values: Mapping[str, Any]) -> None:
        for name, x, low, high in list(self._known(values)):
            x = torch.where(x.isfinite(), x, low)
            self._bounds[name] = torch.minimum(low, x), torch.maximum(high, x)

    def nearest(self, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {name: torch.minimum(torch.maximum(x, low), high) for name, x, low, high in self._known(values)}


def _is_dense_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout is torch.strided
