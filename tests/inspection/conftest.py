import pytest
import thunder
import torch

import thunder_amp
from tests.helpers import unfused


def _installed(fn, **options):
    thunder_amp.install()
    try:
        return thunder.jit(fn, executors=["torch"], **options)
    finally:
        thunder_amp.uninstall()


def _transform(fn, **options):
    return thunder.jit(fn, transforms=[thunder_amp.AutocastTransform()], executors=["torch"], **options)


def _dynamo(fn, **options):
    torch.compiler.reset()
    return torch.compile(fn, backend="thunder_amp", options={"executors": ["torch"], **options})


@pytest.fixture(params=[unfused, _installed, _transform, _dynamo], ids=["jit", "install", "transform", "dynamo"])
def jit(request):
    """Each way to compile."""
    return request.param
