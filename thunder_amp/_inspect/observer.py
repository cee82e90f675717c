"""The base of the dispatch modes that look on as a report runs a model eagerly."""

from collections.abc import Sequence
from typing import Any

import torch

from thunder_amp._capture import written_by
from thunder_amp._torch.dispatch import OpOverload, TorchDispatchMode


class Observer(TorchDispatchMode):
    """It sees a call that takes functions, such as `flex_attention` or `torch.cond`, as one op."""

    supports_higher_order_operators = True

    @staticmethod
    def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        return written_by(operator, args, kwargs) if isinstance(operator, OpOverload) else []
