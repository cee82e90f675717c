"""Which ops Inductor writes code for. To ask it costs a second of imports, so the answer is kept on disk."""

import functools

from thunder_amp._fusion import Slot, own_code
from thunder_amp._torch import inductor
from thunder_amp._torch.dispatch import OpOverload


@functools.cache
def _generated() -> set[str]:
    slot = Slot("the ops that Inductor generates", own_code())
    names: set[str] | None = slot.read()
    if names is None:
        names = inductor.generated_ops()
        slot.write(names)
    return names


def generates(op: OpOverload) -> bool:
    return str(op) in _generated()
