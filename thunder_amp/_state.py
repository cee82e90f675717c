"""The calling thread's autocast state, and the other modes that decide what a trace looks like."""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch

from thunder_amp._torch.autograd import (
    set_grad_mode,
)
from thunder_amp._torch.cuda import current_device
from thunder_amp._torch.dispatch import (
    DispatchKey,
    count_function_modes,
)
from thunder_amp._torch.modes import (
    DeviceContext,
    compiler_stance,
    function_modes,
    in_dual_level,
    in_func_transform,
    is_cudnn_deterministic,
    is_cudnn_enabled,
    is_deterministic,
    is_jit_tracing,
    is_onednn_enabled,
    sdp_priority,
    sdp_switches,
)


def _autocast_device_types() -> tuple[str, ...]:
    keys = DispatchKey.__members__
    names = {key.removeprefix("Autocast").lower() for key in keys if key.startswith("Autocast")}
    # Torch exports the dispatch keys of some devices only; the others have a module of their own.
    names |= {
        name for name, module in vars(torch).items() if hasattr(module, "__dict__") and "is_available" in vars(module)
    }
    available = []
    for name in sorted(names):
        with contextlib.suppress(RuntimeError):  # not the name of a device type
            if torch.amp.is_autocast_available(name):
                available.append(name)
    return tuple(available)


DEVICE_TYPES = _autocast_device_types()


def nesting_depth() -> int:
    """How many autocast regions are open."""
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


@contextlib.contextmanager
def autocast_cache(enabled: bool) -> Iterator[None]:
    """Set autocast's cache flag for a while."""
    outer = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(enabled)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(outer)


@dataclass(frozen=True)
class AutocastState:
    """For each device type whether autocast is on and its dtype, and the cache flag."""

    devices: tuple[tuple[str, bool, torch.dtype], ...]
    cache_enabled: bool

    @classmethod
    def read(cls) -> "AutocastState":
        devices = tuple((d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in DEVICE_TYPES)
        return cls(devices, torch.is_autocast_cache_enabled())

    def dtype_on(self, device_type: str) -> torch.dtype | None:
        """None if autocast is off there."""
        return next((dtype for device, enabled, dtype in self.devices if enabled and device == device_type), None)

    def write(self) -> None:
        for device, enabled, dtype in self.devices:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self.cache_enabled)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        outer = AutocastState.read()
        self.write()
        try:
            yield
        finally:
            outer.write()

    def __str__(self) -> str:
        on = [f"{device} {dtype}" for device, enabled, dtype in self.devices if enabled]
        return f"{', '.join(on) or 'off'}; cache {'on' if self.cache_enabled else 'off'}"


@dataclass(frozen=True)
class ThreadState:
    """All that a function may change about its thread and leave changed."""

    autocast: AutocastState
    depth: int
    grad_enabled: bool
    default_dtype: torch.dtype

    @classmethod
    def read(cls) -> "ThreadState":
        return cls(AutocastState.read(), nesting_depth(), torch.is_grad_enabled(), torch.get_default_dtype())

    def write(self) -> None:
        self.autocast.write()
        for _ in range(self.depth - nesting_depth()):
            torch.autocast_increment_nesting()
        for _ in range(nesting_depth() - self.depth):
            torch.autocast_decrement_nesting()
        set_grad_mode(self.grad_enabled)
        if torch.get_default_dtype() is not self.default_dtype:
            torch.set_default_dtype(self.default_dtype)


# The device types whose tensors Thunder can hold. A trace that asks about another one guards the answer itself.
KEYED_DEVICE_TYPES = ("cpu", "cuda")
_MODE_NAMES = (
    "CPU autocast",
    "the CPU autocast dtype",
    "CUDA autocast",
    "the CUDA autocast dtype",
    "autocast's cache flag",
    "grad mode",
    "inference mode",
    "the default dtype",
    "the default device",
    "the transform of torch.func",
    "the level of forward AD",
    "torch.jit.trace",
    "the stance of torch.compiler",
    "the number of threads",
    "the choice of deterministic algorithms",
    "the use of oneDNN",
    "the use of flash attention",
    "the use of plain attention",
    "the CUDA device or one of CUDA's flags",
)

# Looked up once, since `modes` runs on every call.
_enabled, _dtype, _cache = torch.is_autocast_enabled, torch.get_autocast_dtype, torch.is_autocast_cache_enabled
_grad, _inference, _default_dtype = torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype
_threads, _has_cuda = torch.get_num_threads, torch.backends.cuda.is_built()
_flash, _efficient, _math, _cudnn = sdp_switches


def _function_modes() -> Hashable:
    """A default device is a function mode, and the only one that a trace can be made for."""
    if not all(type(mode) is DeviceContext for mode in function_modes()):
        return "others"
    device = torch.get_default_device()
    return 0 if device.type == "cpu" else device


def _cuda_modes() -> Hashable:
    # Before CUDA is initialized, its device is the first.
    device = current_device() if torch.cuda.is_initialized() else 0
    return device, _efficient(), _cudnn(), *sdp_priority(), is_cudnn_enabled(), is_cudnn_deterministic()


def modes() -> tuple[Hashable, ...]:
    """The snapshot of the caller's state that a trace is made for, in the order of _MODE_NAMES."""
    return (
        _enabled("cpu"),
        _dtype("cpu"),
        _enabled("cuda"),
        _dtype("cuda"),
        _cache(),
        _grad(),
        _inference(),
        _default_dtype(),
        count_function_modes() and _function_modes(),
        in_func_transform(),
        in_dual_level(),
        is_jit_tracing(),
        compiler_stance() == "force_eager",
        _threads(),
        is_deterministic(),
        is_onednn_enabled(),
        _flash(),
        _math(),
        _has_cuda and _cuda_modes(),
    )


def settled(before: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """The modes that a trace was really made for, given those from before the tracing.

    On some GPUs, the first attention in a process begins by changing the order in which torch prefers its kernels.
    """
    return *before[:-1], modes()[-1]


def changed_modes(old: tuple[Hashable, ...], new: tuple[Hashable, ...]) -> str:
    changes = zip(_MODE_NAMES, old, new, strict=True)
    return "; ".join(f"{name} is no longer {before}, but {now}" for name, before, now in changes if before != now)


def untraceable_mode() -> str | None:
    """What in the caller's state must see each of the function's own calls, if anything does. It shows in `modes`."""
    if in_func_transform():
        return "a transform of torch.func"
    if in_dual_level():
        return "forward-mode AD"
    if is_jit_tracing():
        return "torch.jit.trace"
    others = [type(mode).__name__ for mode in function_modes() if type(mode) is not DeviceContext]
    return f"the TorchFunctionMode {others[-1]}" if others else None
