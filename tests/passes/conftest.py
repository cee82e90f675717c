import pytest
import torch

from thunder_amp._ir import Builder, Names, Site


@pytest.fixture
def build():
    return Builder(Names(), Site(), torch.device("cpu"))


@pytest.fixture
def build_for_cuda():
    """Writing lines needs no GPU."""
    return Builder(Names(), Site(), torch.device("cuda", 0))
