import pytest
import torch


@pytest.fixture
def with_cudnn(monkeypatch):
    """As on a GPU. The stand-in turns cuDNN off."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
