"""Overrides of torch's choice of dtype, for modules and ops that the user names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, NoReturn

import torch

from thunder_amp._paths import ModulePaths, join_paths
from thunder_amp._spellings import CONVERSIONS, dtype_name, look_up, near, op_key, parse_dtype

Key = str | type  # a path, a glob, a class's name or an op's dotted name; or a module class
ModuleStack = Sequence[tuple[str, type]]  # the modules being called, outermost first: (path, class)


class Override(NamedTuple):
    """What a policy says about one call."""

    dtype: torch.dtype
    key: str
    forced: bool  # the call runs in `dtype`; if not, `dtype` only takes the place of autocast's own


class Policy(Mapping[Key, torch.dtype]):
    """Dtypes for some modules or ops, wherever autocast is on. An immutable mapping.

        Policy({"lm_head": torch.float32, "layers.*.router": "fp32", nn.LayerNorm: "fp32", torch.bmm: "half"})

    A key is a module's path or a glob of paths, a module class or its name, or a torch op or its dotted name.
    A float32 module runs every op in float32. A 16-bit module keeps torch's rules, with that dtype as autocast's.

    The innermost module that has a key decides; for one module a path beats a glob, and a glob beats a class.
    A key for an op holds everywhere but in a float32 module. The order of the keys does not matter.
    """

    __slots__ = ("_dtypes", "_names")
    _dtypes: dict[Key, torch.dtype]
    _names: tuple[str, ...]  # the keys that are paths, globs or names of classes; the strongest first

    def __init__(self, overrides: Mapping[Any, Any] | None = None, /) -> None:
        if not isinstance(overrides, Mapping | None):
            raise TypeError(
                "A policy is a thunder_amp.Policy or a mapping such as {'lm_head': 'fp32'}, "
                f"not {type(overrides).__name__} ({overrides!r:.60})."
            )
        dtypes: dict[Key, torch.dtype] = {}
        for given, value in _flattened(overrides or {}):
            key = _parse_key(given)
            dtype = parse_dtype(value, _label(key))
            if dtypes.setdefault(key, dtype) is not dtype:
                raise ValueError(f"Policy: {_label(key)} is given twice, as {dtypes[key]} and as {dtype}.")
        names = [key for key in dtypes if isinstance(key, str) and not _is_op_key(key)]
        names.sort(key=lambda name: (_is_glob(name), -len(name.replace("*", "")), name))
        object.__setattr__(self, "_dtypes", dtypes)
        object.__setattr__(self, "_names", tuple(names))

    def __getitem__(self, key: Any) -> torch.dtype:
        try:
            return self._dtypes[_parse_key(key)]
        except (TypeError, ValueError):
            raise KeyError(key) from None

    def __iter__(self) -> Iterator[Key]:
        return iter(self._dtypes)

    def __len__(self) -> int:
        return len(self._dtypes)

    def __hash__(self) -> int:
        return hash(frozenset(self._dtypes.items()))

    def __or__(self, other: Mapping[Any, Any]) -> "Policy":
        return Policy({**self._dtypes, **Policy(other)._dtypes})

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError("A Policy cannot be changed. `policy | {key: dtype}` makes a new one.")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self._dtypes,)

    def __repr__(self) -> str:
        items = (f"{key.__name__ if isinstance(key, type) else repr(key)}: {dtype}" for key, dtype in self.items())
        return f"Policy({{{', '.join(items)}}})"

    def to_dict(self) -> dict[str, str]:
        """Strings only, as for a YAML file. A class becomes its name."""
        return {_label(key): dtype_name(dtype) for key, dtype in self._dtypes.items()}


def resolve(
    policy: Policy | None, op: Callable[..., Any] | None, modules: ModuleStack, paths: ModulePaths
) -> Override | None:
    """The override for a call of `op` inside `modules`: by `policy`, or else by that of a compiled module inside.

    Without an op, only the keys for modules count.
    """
    if policy and (override := _resolve(policy, op, modules, paths.aliases)):
        return override
    for index, (root, _) in enumerate(modules):
        if root in paths.policies:
            inner = [(path.removeprefix(root).lstrip("."), kind) for path, kind in modules[index:]]
            if override := _resolve(paths.policies[root], op, inner, {}):
                return override
    return None


def _resolve(
    policy: Policy, op: Callable[..., Any] | None, modules: ModuleStack, aliases: Mapping[str, Sequence[str]]
) -> Override | None:
    dtypes = policy._dtypes
    key = _module_key(policy, modules, aliases)
    if key is not None and dtypes[key] is torch.float32:
        return Override(torch.float32, _label(key), True)
    if (name := op_key(op)) is not None and name in dtypes:
        return Override(dtypes[name], name, True)
    return None if key is None else Override(dtypes[key], _label(key), False)


def policy_within(policy: Policy | None, modules: ModuleStack, part: torch.nn.Module, paths: ModulePaths) -> Policy:
    """What `resolve` says about `part`, which is the last of `modules`, in paths that start there."""
    outer_policies = [paths.policies[path] for path, _ in reversed(modules) if path in paths.policies]
    dtypes: dict[Any, torch.dtype] = {
        key: each[key] for each in (*outer_policies, policy or Policy()) for key in each if _is_op_key(key)
    }
    stacks: dict[str, ModuleStack] = {"": modules}
    for name, module in part.named_modules(remove_duplicate=False):
        if name:
            path = join_paths(modules[-1][0], name)
            stacks[name] = [*stacks[name.rpartition(".")[0]], (path, type(module))]
        if (override := resolve(policy, None, stacks[name], paths)) is not None:
            dtypes[name] = override.dtype
    return Policy(dtypes)


def require_matches(policy: Policy, modules: Mapping[str, type], outermost: Sequence[str] = ()) -> None:
    """Raise if a path, glob or class name fits none of `modules`, which are all that there are."""
    paths = [form for path in modules for part in _lineage(path) for form in _forms(part, outermost)]
    classes = {base.__name__ for kind in modules.values() for base in kind.__mro__}
    for name in policy._names:
        if name and name not in classes and not any(_names_path(name, path) for path in paths):
            torchs = [f"nn.{kind}" for kind in classes if hasattr(torch.nn, kind)]
            hint = near(name, [*filter(None, paths), *classes, *torchs])
            for op in (f"torch.{name}", f"torch.nn.functional.{name}"):
                if _names_an_op(op):
                    hint += f" For the op, write {op!r}."
                    break
            listed = list(dict.fromkeys(filter(None, paths)))
            hint = hint or (f" The paths begin with {', '.join(listed[:6])}." if listed else " No module is called.")
            raise ValueError(f"Policy: {name!r} matches no module's path or class.{hint}")


def _names_an_op(text: str) -> bool:
    try:
        return op_key(look_up(text)) is not None
    except ValueError:
        return False


def _module_key(policy: Policy, modules: ModuleStack, aliases: Mapping[str, Sequence[str]]) -> Key | None:
    outermost = [path for path, _ in modules[:1]]
    for path, kind in reversed(_with_containers(modules)):
        forms = [form for alias in aliases.get(path, [path]) for form in _forms(alias, outermost)]
        for name in policy._names:
            if any(_names_path(name, form) for form in forms):
                return name
        for base in kind.__mro__:
            for key in (base, base.__name__):
                if key in policy._dtypes:
                    return key
    return "" if "" in policy._dtypes else None


def _with_containers(modules: ModuleStack) -> list[tuple[str, type]]:
    """The stack with the modules that hold its members but are never called, such as a ModuleList."""
    result: list[tuple[str, type]] = []
    for path, kind in modules:
        seen = {known for known, _ in result}
        result += [(parent, object) for parent in _lineage(path)[:-1] if parent not in seen]
        result.append((path, kind))
    return result


def _names_path(name: str, path: str) -> bool:
    if name == path or not _is_glob(name):  # `models[0]` is a path too
        return name == path != ""
    # `layers.*` names each layer. If it named all that is inside them too, no key could be more specific.
    return bool(path) and [part for part in _lineage(path) if fnmatchcase(part, name)][:1] == [path]


def _lineage(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _forms(path: str, outermost: Sequence[str]) -> list[str]:
    """In a function that calls `model`, both `model.head` and `head` name the same module."""
    return [path, *(path[len(root) + 1 :] for root in outermost if root and path.startswith(f"{root}."))]


def _is_op_key(key: Key) -> bool:
    return isinstance(key, str) and key.startswith("torch.")


def _is_glob(name: str) -> bool:
    return any(character in name for character in "*?[")


def _label(key: Key) -> str:
    return key if isinstance(key, str) else key.__name__


def _flattened(mapping: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """Config libraries turn `layers.0: fp32` into `{layers: {0: fp32}}`."""
    for key, value in mapping.items():
        if isinstance(value, Mapping) and isinstance(key, str | int):
            yield from ((f"{key}.{inner}", dtype) for inner, dtype in _flattened(value))
        else:
            yield key, value


def _parse_key(given: Any) -> Key:
    if type(given) is int:  # YAML's reading of a Sequential's child
        return str(given)
    key = look_up(given) if isinstance(given, str) else given
    if key is None and isinstance(given, str):
        return given
    if isinstance(key, type) and issubclass(key, torch.nn.Module):
        return key
    if isinstance(key, torch.nn.Module):
        raise TypeError(f"Policy: name this {type(key).__name__} by its path or its class, not by the module itself.")
    if (name := op_key(key)) is None:
        raise TypeError(f"Policy: the key {given!r} is not a module's path, a module class or a torch op.")
    short = name.rpartition(".")[2]
    if short in CONVERSIONS or (short.endswith("_") and not short.endswith("__")):
        raise ValueError(f"Policy: the dtype of {name} is that of its target, and cannot be overridden.")
    return name
