"""Checks what the lines that call no ATen op really give, as a trace runs. Torch cannot be asked about those."""

import torch

from tests.verifier import require
from thunder_amp._ir import Op, Trace, Value
from thunder_amp._jit.pipeline import Steps
from thunder_amp._torch.dispatch import OpOverload
from thunder_amp._torch.storage import shares_memory
from thunder_amp._transforms import is_cached
from thunder_amp._unobserved import plain_tensors


def _layout(shape, strides):
    return [stride for size, stride in zip(shape, strides, strict=True) if size != 1] if all(shape) else []


def _is_in_memory(x):
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and x.numel() > 0


def _checking(op, cached):
    """The line to follow `op`. `cached` are the names of the weight cache's copies."""
    inputs = [x for x in op.inputs if isinstance(x, Value)]
    outputs = [x for x in op.outputs if isinstance(x, Value) and all(n.example is not None for n in x.meta.numbers)]
    may_copy = any(part.target is torch.ops.aten.reshape.default for part in op.subsymbols)

    def check(arguments, results, layouts):
        with plain_tensors():
            earlier = {x.name: real for x, real in zip(inputs, arguments, strict=True) if _is_in_memory(real)}
            for said, real, (shape, strides) in zip(outputs, results, layouts, strict=True):
                found, stated = (real.dtype, list(real.shape)), (said.meta.dtype, shape)
                require(found == stated, op, f"{said.name} is {found}, not {stated}")
                if not _is_in_memory(real):
                    continue
                is_laid_out = _layout(shape, real.stride()) == _layout(shape, strides)
                require(is_laid_out, op, f"{said.name} has the strides {real.stride()}, not {strides}")
                sources = {name for name, x in earlier.items() if shares_memory(real, x)}
                if said.name in op.views:
                    require(op.views[said.name] in sources or may_copy, op, f"{said.name} is no view")
                else:
                    require(sources <= cached, op, f"{said.name} is not new, but lies in {sorted(sources)}")
                    earlier[said.name] = real

    layouts = [(list(x.meta.shape), list(x.meta.strides)) for x in outputs]
    return Op.call(check, (inputs, outputs, layouts), None, name=f"check_{outputs[0].name}") if outputs else None


def with_checks(trace):
    """A finished trace that checks each result of its own kernels: its dtype, shape, strides and memory."""
    cached = {name for op in trace.ops if is_cached(op) for name in op.writes}
    ops = []
    for op in trace.ops:
        ops.append(op)
        is_ours = op.target is not None and not isinstance(op.target, OpOverload) and op.sym.name != "take_inputs"
        if is_ours and not is_cached(op) and (check := _checking(op, cached)) is not None:
            ops.append(check)
    return trace.derive(trace.made_by, ops)


def check_while_running(monkeypatch):
    """`last_traces` does not show the checks."""
    stock = Steps.to_function

    def to_function(steps):
        return stock(Steps([with_checks(steps[-1])]) if isinstance(steps[-1], Trace) else steps)

    monkeypatch.setattr(Steps, "to_function", to_function)
