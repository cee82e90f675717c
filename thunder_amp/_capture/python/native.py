"""Which code is interpreted, and which may run as it is, unwatched.

Native code runs once, while tracing. That is right only if it is known to be one of these:

- pure: its result depends on its arguments alone, and it changes nothing that outlives the call;
- traced: all else that it does goes through torch's dispatcher, or to the thread's autocast and grad state;
- a question about the process, which the guards can ask again.

Any other call makes its part of the model run eagerly.
"""

import enum
import functools
import pathlib
import re
import types
from typing import Any, NamedTuple

from thunder_amp._torch import homes

# Their code is never the user's own.
LIBRARIES = ("torch", "thunder", "thunder_amp", "contextlib", "functools")
_PURE_PYTHON = (
    *("abc", "enum", "inspect", "linecache", "re", "string", "textwrap", "traceback", "typing", "typing_extensions"),
    *("warnings", "weakref", "_weakrefset", "importlib", "_frozen_importlib", "pathlib", "fractions", "decimal"),
    *("numbers", "json", "packaging", "numpy", "scipy", "sympy", "thunder_amp"),
)
_PURE_C = (
    *("builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "collections"),
    *("_collections", "_heapq", "_bisect", "_struct", "array", "types", "_typing", "_abc", "_ast", "ast", "_sre"),
    *("_string", "unicodedata", "_codecs", "binascii", "zlib", "_hashlib", "_blake2", "_json", "_decimal"),
    *("_statistics", "datetime", "_datetime", "_weakref", "_contextvars", "_warnings", "_random", "_wrappers"),
)
_TRACED_TORCH = (
    *("torch.functional", "torch.fft", "torch.linalg", "torch.special", "torch.signal", "torch.sparse", "torch.nested"),
    *("torch.masked", "torch.return_types", "torch.overrides", "torch.autograd", "torch.func", "torch.compiler"),
    *("torch.nn.functional", "torch.nn.init", "torch.nn.grad", "torch.nn.parameter", "torch.nn.attention"),
    *("torch.amp.autocast_mode", "torch.cuda.amp.autocast_mode", "torch.cpu.amp.autocast_mode"),
    *("torch.backends", "torch.torch_version", "torch.fx.experimental", "torch.cuda.nvtx"),
    *homes.TRACED,
)
# These are neither pure nor worth interpreting: what they may do is listed below, by name.
_BY_NAME = (
    *("logging", "threading", "torch.distributed", "torch.random", "torch.serialization", "torch.storage"),
    *("torch.cuda", "torch.cpu", "torch.xpu", "torch.mps", "torch.accelerator"),
)
# Python inside the packages above that holds or calls the user's code and state.
_INTERPRETED = (
    *homes.CALLING_BACK,
    "thunder_amp._capture.python.polyfills",
    "thunder_amp._inspect.locate",  # its hooks are traced with the model
    "thunder_amp._jit.twin",
)

# Each is matched against the whole of `module:qualified name`. A function that torch renames is merely unknown.
_ALSO_PURE = re.compile(
    r"""
      sys:(intern|getsizeof|is_finalizing|get\w+encoding)
    | (posix|nt):(fspath|_path_\w+)
    | logging:(getLogger|getLevelName|Logger\.getChild) | gc:collect
    | _ctypes:(_SimpleCData|sizeof|alignment) | torch\.cpu:synchronize
    | threading:RLock | _thread:(allocate_lock|_local|lock|RLock)
    | _io:(StringIO|BytesIO|_IOBase|_TextIOBase)(\.\w+)?
    | torch:(_VariableFunctionsClass\.\w+|Sym\w+(\..+)?|_make_user_magic\..+|_?sym_\w+|_check\w*|_assert|typename
        |is_tensor|is_storage|_get_sym_math_fn\..+|(Size|device|dtype|[fi]info|Tensor|\w+Tensor)(\.\w+)?)
    | torch\._C:(_?TensorBase(\.\w+)?|_FunctionBase\.\w+|_has_torch_function\w*|_infer_size|_log_api_usage_once
        |_LegacyVariableBase
        |_group_tensors_by_device_and_dtype|(DisableTorchFunctionSubclass|_DisableAutocast)(\.\w+)?)
    | torch\.cuda:device(_of)?(\.\w+)?
    # The thread's autocast and grad state, and the default dtype and device: they are in a trace's key.
    | torch(\._C)?:_?(is|get|set)_(grad_enabled|inference_mode_enabled|default_dtype|autocast_\w+)
    | torch(\._C)?:(autocast_\w+_nesting|clear_autocast_cache|get_default_device)
    # What holds for a process from start to end.
    | torch\.[\w.]+:(is_scripting|is_\w*(available|built|supported)|get_device_\w+)
    """,
    re.VERBOSE,
)
_NOT_PURE = re.compile(
    r"""
      builtins:(input|exec|eval|breakpoint|exit|quit)
    | _?datetime:\w+\.(now|utcnow|today)
    | _?decimal:setcontext | inspect:(stack|trace|get\w+frames) | traceback:(print_\w+|\w+_stack)
    | json:(dump|load) | importlib:reload | importlib\.resources[\w.]*:.+
    | (numpy|scipy)[\w.]*:(\w+\.)?(load\w*|save\w*|\w*fromtxt|fromfile|tofile|dump|\w*memmap|set\w*(err|options)|rvs)
    | scipy\.(io|datasets|cluster|stats\._(qmc|kde|resampling))[\w.]*:.+ | sympy\.core\.random:.+
    | ((scipy|sympy)[\w.]*|numpy\.matlib):(\w+\.)?rand\w* | weakref:finalize
    """,
    re.VERBOSE,
)
_QUESTION = re.compile(
    r"""
      torch[\w.]*:_?((get|is|are|has|current)_\w+|(?!_?set_)\w+_enabled|initial_seed|device_count)
    | torch\._C:Generator\.initial_seed
    | _thread:get_(ident|native_id) | (posix|nt):(getpid|cpu_count|sched_getaffinity)
    | sys:get(recursionlimit|trace|profile)
    | logging:Logger\.(getEffectiveLevel|hasHandlers) | gc:isenabled | _thread:lock\.locked
    | threading:(Event\.is_set|Thread\.(name|ident|native_id|daemon))
    """,
    re.VERBOSE,
)
_STATEFUL = re.compile(r"threading:(Condition|Event|\w*Semaphore|Barrier)|(_io|_ctypes|_hashlib|_blake2):\w+")


class Origin(NamedTuple):
    """Whose code a callable runs."""

    module: str
    name: str  # qualified

    def __str__(self) -> str:
        return f"{self.module}.{self.name}".removeprefix("builtins.")


class Nature(enum.Enum):
    KNOWN = enum.auto()  # pure or traced
    QUESTION = enum.auto()
    UNKNOWN = enum.auto()


def within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


def home(function: types.FunctionType) -> str:
    """The module whose code it is; `functools.wraps` overwrites `__module__`."""
    return str(function.__globals__.get("__name__", ""))


@functools.cache
def _is_native_module(module: str) -> bool:
    is_listed = module == "torch" or within(module, (*_PURE_PYTHON, *_TRACED_TORCH, *_BY_NAME))
    return is_listed and not within(module, _INTERPRETED)


def is_interpreted_class(kind: type) -> bool:
    return kind.__new__ is object.__new__ and not _is_native_module(kind.__module__)


def is_interpreted(function: Any) -> bool:
    if type(function) is not types.FunctionType:
        return False
    if not _is_native_module(home(function)):
        return True
    # A decorator of torch's, such as autocast or no_grad, is interpreted for the sake of what it wraps.
    return is_interpreted(function.__dict__.get("__wrapped__"))


def origin_of(fn: Any) -> Origin:
    kind = type(fn)
    if kind is types.FunctionType:
        return Origin(home(fn), fn.__qualname__)
    if kind in (staticmethod, classmethod, types.MethodType):
        return origin_of(fn.__func__)
    if issubclass(kind, type):
        return _origin_of_class(fn)
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType):
        return Origin(fn.__objclass__.__module__, f"{fn.__objclass__.__name__}.{fn.__name__}")
    if kind is types.BuiltinFunctionType and isinstance(fn.__self__, type):  # `__new__`, or a class method
        owner = next((base for base in fn.__self__.__mro__ if fn.__name__ in vars(base)), fn.__self__)
        return Origin(owner.__module__, f"{owner.__name__}.{fn.__name__}")
    if kind is types.BuiltinFunctionType:
        is_op = fn.__qualname__.startswith("_VariableFunctionsClass.")
        return Origin(fn.__module__ or type(fn.__self__).__module__, fn.__qualname__ if is_op else fn.__name__)
    if kind.__name__ in ("cython_function_or_method", "_ArrayFunctionDispatcher"):
        return Origin(fn.__module__, fn.__qualname__)
    owner = next((base for base in kind.__mro__ if "__call__" in vars(base)), kind)
    return Origin(owner.__module__, f"{owner.__name__}.__call__")


def _origin_of_class(kind: type) -> Origin:
    """That of the first base that has a say in making an instance."""
    owner = next(base for base in kind.__mro__ if "__new__" in vars(base) or "__init__" in vars(base))
    maker = vars(owner).get("__init__") or vars(owner)["__new__"]
    maker = getattr(maker, "__func__", maker)
    if type(maker) is types.FunctionType and _is_native_module(home(maker)):
        return Origin(home(maker), owner.__name__)
    return Origin(owner.__module__, owner.__name__)


@functools.lru_cache(maxsize=4096)
def nature_of(origin: Origin) -> Nature:
    text = f"{origin.module}:{origin.name}"
    if _ALSO_PURE.fullmatch(text):
        return Nature.KNOWN
    if _QUESTION.fullmatch(text):
        return Nature.QUESTION
    if _NOT_PURE.fullmatch(text) or (within(origin.module, ("pathlib",)) and _touches_files(origin.name)):
        return Nature.UNKNOWN
    return Nature.KNOWN if is_known_package(origin.module) else Nature.UNKNOWN


def is_stateful(kind: type) -> bool:
    """Whether its instances change, out of our sight. One that a call makes is harmless while it stays inside."""
    return any(_STATEFUL.fullmatch(f"{base.__module__}:{base.__name__}") for base in kind.__mro__)


def is_known_package(module: str) -> bool:
    return within(module, (*_PURE_PYTHON, *_PURE_C, *_TRACED_TORCH))


def _touches_files(name: str) -> bool:
    return "." in name and not hasattr(pathlib.PurePath, name.rpartition(".")[2])
