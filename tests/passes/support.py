"""Gives a test the very trace that a pass would get, so that it can call the pass itself."""

import pytest
import thunder
import torch

from tests.backends import partitioned
from tests.helpers import unfused
from tests.verifier import checked
from thunder_amp._ir import Trace
from thunder_amp._jit import pipeline
from thunder_amp._transforms.passes import Context, on_each

CONTEXT = Context({}, "auto", select=lambda op: True, is_slow=lambda op: False, compile=None)


class Reached(BaseException):
    """Ends the compilation."""


def trace_of(build, inputs, results):
    """Of the lines that a `Builder` has written by hand. Passes can be called on it with `CONTEXT`."""
    ops, build.ops = build.ops, []
    return Trace("computation", inputs, ops, results, build.names, "By hand")


def captured(fn, *args):
    """The trace before any pass. Call it inside the autocast region."""
    compiled = unfused(fn)
    compiled(*args)
    return thunder.last_traces(compiled)[0]


def before_and_after(step, fn, *args, on_both=False):
    """What `step` gets when `fn` is compiled under CPU autocast, and what it makes of that.

    `on_both` is for a pass of single traces that the pipeline runs on the forward and the backward.
    """

    def stop(given, context):
        raise Reached(given, context)

    def stopping(stock):
        return lambda backends: [stop if x.__name__ == step.__name__ else x for x in stock(backends)]

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Reached) as reached, torch.autocast("cpu"):
        for name in ("lowering", "finishing"):
            patch.setattr(pipeline, name, stopping(getattr(pipeline, name)))
        partitioned(fn)(*args)
    given, context = reached.value.args
    return given, checked(on_each(step) if on_both else step)(given, context)


def names(trace):
    """Of the lines that do more than view."""
    return [op.sym.name for op in trace.ops if not op.is_view]
