"""Compiling a module, or some modules inside one."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from thunder_amp._eager import is_detour
from thunder_amp._errors import UnsupportedError
from thunder_amp._jit import thunder_module
from thunder_amp._jit.compiler import Compiler
from thunder_amp._jit.function import wrap
from thunder_amp._jit.options import Options, checked
from thunder_amp._jit.twin import CompiledModule, make_twin, original_of
from thunder_amp._paths import ModulePaths, is_sharded
from thunder_amp._policy import Policy, policy_within, require_matches
from thunder_amp._torch.modules import children_of, compiled_call_of


class _Copyable(CompiledModule):
    """A copy is compiled afresh. The options are shared: transforms and executors are no part of a module's state."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name in thunder_module.ATTRIBUTES and not hasattr(self._twin_original, name):
            return thunder_module.ATTRIBUTES[name](self._twin_original)
        return super().__getattr__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        arguments = self._twin_original, self._twin_forward.given
        return compile_module, arguments, self._twin_override, None, None, _set_forward

    def __prepare_scriptable__(self) -> Any:
        """`torch.jit.script` reads the original's source, and puts the original in this one's place in its parent."""
        return self._twin_original

    def __copy__(self) -> Any:
        twin = compile_module(copy.copy(self._twin_original), self._twin_forward.given)
        _set_forward(twin, self._twin_override)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        original = copy.deepcopy(self._twin_original, memo)
        if id(self) not in memo:  # else its state led back here
            memo[id(self)] = compile_module(original, self._twin_forward.given)
            _set_forward(memo[id(self)], copy.deepcopy(self._twin_override, memo))
        return memo[id(self)]


def _set_forward(twin: torch.nn.Module, forward: Any) -> None:
    twin.forward = forward


class ModuleForward:
    """Traces the whole module, unless an engine for several processes must run between its parts."""

    def __init__(self, module: torch.nn.Module, given: Mapping[str, Any]) -> None:
        self.module, self.given = module, dict(given)
        self.first_part: Any = None
        self.whole: Any = None
        self.around: Callable[..., Any] | None = None  # if set, makes each call: around(forward, args, kwargs)
        self.is_settled = False
        self.generators: dict[str, torch.nn.Module] = {}
        self.last_generator: Any = None
        if isinstance(module, DistributedDataParallel):
            self.first_part = compile_in_place(module, ["module"], given)[0]
            self.is_settled = True
        else:
            compiler = Compiler(Options.parse(module, given), type(module).__name__)
            self.given = dict(compiler.options.given)
            self.whole = wrap(compiler, module.forward, functools.partial(getattr, module, "forward"))

    def __getattr__(self, name: str) -> Any:
        return getattr(next(x for x in (self.last_generator, self.first_part, self.whole) if x is not None), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_settled:
            self.settle()
        self.last_generator = None
        forward = self.whole if self.first_part is None else self.module.forward
        return forward(*args, **kwargs) if self.around is None else self.around(forward, args, kwargs)

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """A wrapper such as peft's hands `generate` to the model inside it, and so would never call this forward."""
        inner = {path: x for path, x in self.module.named_modules() if path and hasattr(type(x), "generate")}
        with contextlib.ExitStack() as stack:
            for path in outermost(list(inner)):
                if isinstance(part := inner[path], CompiledModule):
                    continue
                if original_of(self.generators.get(path)) is not part:
                    policy = _policy_within(Policy(self.given.get("policy")), path, part)
                    self.generators[path] = compile_module(part, {**self.given, "policy": policy})
                parent, _, name = path.rpartition(".")
                siblings = children_of(self.module.get_submodule(parent))
                stack.callback(siblings.__setitem__, name, part)
                siblings[name] = self.last_generator = self.generators[path]
            yield

    @torch.compiler.disable
    def settle(self) -> None:
        """At the first call, since fully_shard may come after compilation."""
        if paths := _distributed_parts(self.module):
            self.first_part = compile_in_place(self.module, paths, self.given)[0]
            shown = [*paths[:3], "..."] if len(paths) > 3 else paths
            warnings.warn(
                f"{type(self.module).__name__} holds modules that talk to other processes, which no trace can span. "
                f"Those ({', '.join(shown)}) are now compiled in place, and the code "
                "around them runs eagerly. To choose the parts yourself, compile them instead of the whole.",
                stacklevel=2,
            )
        self.is_settled = True


def forward_of(twin: CompiledModule) -> ModuleForward:
    """A twin has no public attributes of its own, since they could hide the module's."""
    forward: ModuleForward = twin._twin_forward
    return forward


def is_wrapped(model: Any) -> bool:
    """Whether a compiled module's `forward` has been put inside something, such as the region that accelerate opens."""
    return isinstance(model, CompiledModule) and model._twin_override is not None


def _distributed_parts(module: torch.nn.Module) -> list[str]:
    inner = module.named_modules(remove_duplicate=False)
    return outermost([path for path, x in inner if path and (isinstance(x, DistributedDataParallel) or is_sharded(x))])


def outermost(paths: Sequence[str]) -> list[str]:
    """What lies inside a compiled module is compiled with it."""
    return [path for path in dict.fromkeys(paths) if not any(path.startswith(f"{other}.") for other in paths)]


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return compiled_call_of(module) is not None and not is_detour(compiled_call_of(module))


def compile_module(module: torch.nn.Module, given: Mapping[str, Any]) -> torch.nn.Module:
    module = original_of(module)
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError("A TorchScript module has no Python to trace. Compile the module that it was made of.")
    if is_compiled_in_place(module):
        raise UnsupportedError(f"This {type(module).__name__} is already compiled in place by its compile() method.")
    return make_twin(_Copyable, module, ModuleForward(module, given))


def require_policy_to_fit(twin: Any) -> None:
    """Not a part of `compile_module`, which copies and pickles may call before their module has got its state."""
    forward = forward_of(twin)
    if forward.whole is not None and "policy" in forward.given:
        require_matches(forward.given["policy"], ModulePaths.reached_by(forward.module).classes)


def compile_in_place(root: torch.nn.Module, paths: Sequence[str], given: Mapping[str, Any]) -> list[torch.nn.Module]:
    """Replace these submodules by their twins. A policy's paths may start at `root` or at one of them."""
    given = checked(given)  # as a twin holds them, to see whether it has these already
    parts = {path: root.get_submodule(path) for path in paths}
    policy = Policy(given.get("policy"))
    inside = (pair for path, part in parts.items() for pair in part.named_modules(prefix=path, remove_duplicate=False))
    require_matches(policy, {path: type(module) for path, module in inside}, paths)
    twins: dict[int, torch.nn.Module] = {}
    for path, part in parts.items():
        options = {**given, "policy": _policy_within(policy, path, part)} if policy else dict(given)
        if id(part) not in twins:
            is_current = isinstance(part, CompiledModule) and forward_of(part).given == options
            twins[id(part)] = part if is_current else compile_module(part, options)
    for path, part in parts.items():
        parent, _, name = path.rpartition(".")
        children_of(root.get_submodule(parent))[name] = twins[id(part)]
    return list(twins.values())


def _policy_within(policy: Policy, path: str, part: torch.nn.Module) -> Policy:
    return policy_within(policy, [(path, type(part))], part, ModulePaths())
