import pytest
import torch

# These run only when named, each in its own lane of .ci/run. There, a missing NeMo is an error and not a skip.
collect_ignore = ["test_nemo_asr.py", "test_nemo_automodel.py"]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo remembers graphs, and which sizes have varied, for as long as the process lives."""
    torch.compiler.reset()
