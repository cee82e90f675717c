import random
import uuid

import numpy as np
import pytest
import torch


def pytest_configure(config):
    """Running eagerly never counts as compiling. A test that expects it says so, with `pytest.warns` or a filter."""
    config.addinivalue_line("filterwarnings", "error::thunder_amp.FallbackWarning")


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers in each run, whichever tests came before it."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


@pytest.fixture(autouse=True, scope="session")
def own_regions():
    """No test finds the regions that an earlier run has stored, and that it expects to see compiled."""
    from thunder_amp._fusion import store

    run = uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "own_code", lambda: run)
        yield


@pytest.fixture(autouse=True)
def own_traces():
    """No test uses the trace of a module that an earlier one has left alive."""
    from thunder_amp._jit import sharing

    sharing._offers.clear()


@pytest.fixture(autouse=True, scope="session")
def verified_passes():
    """Each pass of each compilation has its result verified."""
    from tests.verifier import checked
    from thunder_amp._jit import pipeline
    from thunder_amp._transforms import autocast

    with pytest.MonkeyPatch.context() as patch:
        for name in ("lowering", "finishing"):
            stock = getattr(pipeline, name)
            patch.setattr(pipeline, name, lambda backends, stock=stock: list(map(checked, stock(backends))))
        patch.setattr(autocast, "emit_casts", checked(autocast.emit_casts))  # the transform comes before the lists
        yield


@pytest.fixture
def verified_results(monkeypatch):
    """Each result of a kernel of ours is what its trace states."""
    from tests.real_results import check_while_running

    check_while_running(monkeypatch)
