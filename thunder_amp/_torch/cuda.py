"""What only a CUDA build of torch has."""

from collections.abc import Callable

import torch

# Each of these needs CUDA to be initialized, and is several times quicker than its public form.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# It takes a shape, strides and a dtype.
empty_on_current_device = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def raw_stream_getter() -> Callable[[int], int]:
    """Gives the handle of a device's current stream, without making a `Stream`."""
    return torch._C._cuda_getCurrentRawStream


def static_launch() -> Callable[..., None]:
    """Launches a loaded Triton kernel, given its grid, warps, shared memory, argument types, arguments and stream."""
    launch: Callable[..., None] = torch._C._StaticCudaLauncher._launch_kernel
    return launch
