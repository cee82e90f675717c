"""The pytest plugin that the stand-in loads: CUDA tensors have values in every test."""

from collections.abc import Iterator

import pytest


@pytest.fixture(autouse=True, scope="session")
def standin_values() -> Iterator[None]:
    from tests.cuda.standin import fusions, triton_kernels, values

    with values.computed(), fusions.evaluated(), triton_kernels.interpreted():
        yield


def pytest_report_header() -> str:
    return "CUDA: a stand-in runtime, not a GPU"
