"""What a call keeps for a replay of its forward. As a rule that is no memory beyond what its backward saves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thunder_amp._autograd.plan import Planner
from thunder_amp._autograd.replay import Replay
from thunder_amp._capture import Capture, RandomState, get_random_state
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Named, Value
from thunder_amp._torch.autograd import outside_vmap, place_in_graph, versions_of


class Held(NamedTuple):
    inputs: list[Any]  # of one whose values are not kept: an empty tensor with its history, or None
    versions: list[int]  # of those whose values are
    random_state: RandomState | None


class Sources:
    def __init__(self, capture: Capture, saved: Sequence[Named]) -> None:
        self._capture, self._saved, self._planner = capture, saved, Planner(capture)
        inputs = capture.forward.args
        tensors = [index for index, x in enumerate(inputs) if isinstance(x, Value)]
        self._gpus = list({inputs[i].meta.device for i in tensors if inputs[i].meta.device.type == "cuda"})
        self._kept, self._keeps_random_state = self._least_to_keep(tensors)
        dropped = sorted(set(tensors) - set(self._kept))
        self._emptied = [index for index in dropped if inputs[index].requires_grad and capture.plain_inputs]
        self._dropped = [index for index in dropped if not inputs[index].requires_grad]

    def _least_to_keep(self, tensors: list[int]) -> tuple[list[int], bool]:
        """Where the saved values do not lead to all that autograd needs, the replay must start from the inputs."""
        inputs, lasting = self._capture.forward.args, self._capture.script.lasting
        always = {x.name for x in (*self._saved, *(x for x in inputs if not isinstance(x, Value)))}
        for kept, random_state in ((lasting, False), (lasting, True), (tensors, False), (tensors, True)):
            if not self._planner.plan(always | {inputs[index].name for index in kept}, random_state).missing:
                return kept, random_state
        return lasting, False

    def random_state(self) -> RandomState | None:
        """To be asked before the forward runs."""
        if not self._keeps_random_state or (self._gpus and torch.cuda.is_current_stream_capturing()):
            return None
        return get_random_state(self._gpus)

    def hold(self, inputs: Sequence[Any], random_state: RandomState | None) -> Held:
        held = list(inputs)
        for index in self._dropped:
            held[index] = None
        for index in self._emptied:
            held[index] = place_in_graph(held[index])
        return Held(held, versions_of([inputs[index] for index in self._kept]), random_state)

    def replay(
        self, held: Held, saved: Mapping[int, Any], outputs: Mapping[int, torch.Tensor], late: Sequence[Any]
    ) -> Replay:
        """`saved` has the saved values that are still there, and `outputs` the real outputs, both by place."""
        script, inputs = self._capture.script, self._capture.forward.args
        if script.obstacle is not None:
            raise UnsupportedError(
                f"A backward with create_graph=True or with batched gradients cannot pass through {script.obstacle} "
                "in a compiled function. Leave that part uncompiled."
            )
        versions = versions_of([held.inputs[index] for index in self._kept])
        unchanged = [index for index, old, new in zip(self._kept, held.versions, versions, strict=True) if old == new]
        values = {x.name: value for x, value in zip(inputs, held.inputs, strict=True) if not isinstance(x, Value)}
        values.update({inputs[index].name: held.inputs[index] for index in unchanged})
        values.update({self._saved[index].name: value for index, value in saved.items()})
        plan = self._planner.plan(values, held.random_state is not None)
        replay = Replay(self._capture, plan, values, outputs, late)
        with outside_vmap(), torch.random.fork_rng(self._gpus):
            replay.run(held.inputs, self._gpus, held.random_state)
        return replay
