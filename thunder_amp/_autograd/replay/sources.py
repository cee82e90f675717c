"""What a call keeps for a replay of its forward. As a rule that is no memory beyond what its backward saves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thunder_amp._autograd.replay.graph import Replay
from thunder_amp._autograd.replay.meetings import Meetings
from thunder_amp._autograd.replay.plan import Planner
from thunder_amp._capture import Capture, RandomState, get_random_state
from thunder_amp._errors import UnsupportedError
from thunder_amp._ir import Trace, Value, flat
from thunder_amp._torch.autograd import outside_vmap, place_in_graph, versions_of


class Held(NamedTuple):
    kept: list[Any]  # some of the inputs
    versions: list[int]  # of those that are tensors, which come first
    places: list[torch.Tensor]  # for each input that has a history, an empty tensor with that history
    random_state: RandomState | None


class Sources:
    def __init__(self, capture: Capture, forward: Trace) -> None:
        """`forward` is the finished trace."""
        self._capture, self._planner = capture, Planner(capture)
        # A pass may save a value in another layout, under a new name.
        originals = {
            op.output.name: op.args[0].name for op in flat(forward.ops) if op.target is torch.ops.aten.clone.default
        }
        self._saved = [
            x.name if self._planner.knows(x.name) else originals.get(x.name, x.name) for x in forward.results[1]
        ]
        inputs = capture.forward.args
        tensors = [index for index, x in enumerate(inputs) if isinstance(x, Value)]
        self._gpus = list({inputs[i].meta.device for i in tensors if inputs[i].meta.device.type == "cuda"})
        self._numbers = list(range(len(tensors), len(inputs)))
        self._tensors, self._keeps_random_state = self._least_to_keep(tensors)
        self._kept = self._tensors + self._numbers
        trained = [index for index in tensors if inputs[index].requires_grad and capture.plain_inputs]
        self._placed = [index for index in trained if index not in capture.script.lasting]

    def _least_to_keep(self, tensors: list[int]) -> tuple[list[int], bool]:
        """Where the saved values do not lead to all that autograd needs, the replay must start from the inputs."""
        inputs, lasting = self._capture.forward.args, self._capture.script.lasting
        for kept, random_state in ((lasting, False), (lasting, True), (tensors, False), (tensors, True)):
            available = {*self._saved, *(inputs[index].name for index in (*kept, *self._numbers))}
            if not self._planner.plan(available, random_state).missing:
                return kept, random_state
        return lasting, False

    def random_state(self) -> RandomState | None:
        """To be asked before the forward runs."""
        if not self._keeps_random_state or (self._gpus and torch.cuda.is_current_stream_capturing()):
            return None
        return get_random_state(self._gpus)

    def hold(self, inputs: Sequence[Any], random_state: RandomState | None) -> Held:
        kept = [inputs[index] for index in self._kept]
        places = [place_in_graph(inputs[index]) for index in self._placed] if self._placed else []
        return Held(kept, versions_of(kept[: len(self._tensors)]), places, random_state)

    def replay(
        self,
        held: Held,
        saved: Mapping[int, Any],
        outputs: Mapping[int, torch.Tensor],
        late: Sequence[Any],
        meetings: Meetings,
    ) -> Replay:
        """`saved` has the saved values that are still there, and `outputs` the real outputs, both by place."""
        script, inputs = self._capture.script, self._capture.forward.args
        if script.obstacle is not None:
            raise UnsupportedError(
                f"This backward must replay the forward, as for create_graph=True, and cannot pass {script.obstacle} "
                "in a compiled function. Leave that part uncompiled."
            )
        kept = dict(zip(self._kept, held.kept, strict=True))
        versions = zip(self._tensors, held.versions, versions_of(held.kept[: len(self._tensors)]), strict=True)
        changed = {index for index, old, new in versions if old != new}
        values = {inputs[index].name: x for index, x in kept.items() if index not in changed}
        values.update({self._saved[index]: x for index, x in saved.items()})
        plan = self._planner.plan(values, held.random_state is not None)
        replay = Replay(self._capture, plan, values, outputs, late, meetings)
        with outside_vmap(), torch.random.fork_rng(self._gpus):
            replay.run(kept | dict(zip(self._placed, held.places, strict=True)), self._gpus, held.random_state)
        return replay
