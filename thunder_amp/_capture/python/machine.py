"""Makes each call of the interpreted function: by interpreting it, through a lookaside, or natively under guards."""

import builtins
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from thunder_amp._capture.python import containers, facts, floats, polyfills, unknown
from thunder_amp._capture.python.attributes import Attributes, find
from thunder_amp._capture.python.budget import Abandoned, TracingBudget
from thunder_amp._capture.python.effects import Effects
from thunder_amp._capture.python.frames import Frames
from thunder_amp._capture.python.guards import Guards, Source, is_dict_view
from thunder_amp._capture.python.journal import CONTAINERS, base_container
from thunder_amp._capture.python.literals import MISSING, concrete, is_literal
from thunder_amp._capture.python.lookaside import Lookasides
from thunder_amp._capture.python.native import LIBRARIES, Origin, home, is_interpreted, is_stateful, origin_of, within
from thunder_amp._capture.python.questions import Questions
from thunder_amp._errors import UnsupportedError, summary, value_needed
from thunder_amp._ir import Site
from thunder_amp._torch.tracing import active_fake_mode, is_about_fakes

_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType)
_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
_NOT_THE_USERS = {*LIBRARIES, *sys.stdlib_module_names}
# C code in these takes iterables and callbacks, and does nothing else with its arguments that we could not see.
_ITERATING = (
    "builtins",
    "itertools",
    "collections",
    "_collections",
    "functools",
    "_functools",
    "math",
    "_heapq",
    "_bisect",
)
# The position of an argument that they only keep or hand back.
_KEPT_ARGUMENT = {"repeat": 0, "defaultdict": 0, "fromkeys": 1, "reduce": 2}
# The keywords that they call or iterate over, besides `key`.
_USED_KEYWORDS = ("func", "mycmp", "iterable", "data", "selectors")
_HASHES = ("_hashlib", "_blake2")
# These call the functions that they are given.
_CALLING_BACK = ("numpy", "scipy", "re", "json")


class Machine:
    def __init__(self, guards: Guards, lookasides: Lookasides, record_history: bool) -> None:
        self.guards, self.effects, self.questions = guards, Effects(guards), Questions(guards)
        self.budget = TracingBudget()
        self.created: dict[int, Any] = {}  # objects made while tracing, by id; for a tensor, its TensorAttributes
        self.attributes = Attributes(guards, self.effects, self.call, self.created)
        self.frames = Frames(self, record_history)
        self._lookasides = lookasides
        self.interruption: BaseException | None = None  # such as Ctrl-C
        self.modules: list[tuple[str, type]] = []  # those being called, outermost first: (path, class)
        self.failure: UnsupportedError | None = None
        self.failure_site = Site()  # that of the failure; without one, of the last error
        self._last_error: BaseException | None = None
        self._caller_has_fakes = active_fake_mode() is not None  # then an error about fakes is eager's too
        self.native_site: Site | None = None  # set by code that has no frames here but knows its own lines

    def site(self) -> Site:
        """The innermost line of the user's own code; failing that, of torch's modules."""
        module = self.modules[-1][0] if self.modules else None
        if self.native_site is not None:
            return replace(self.native_site, module=module)
        for packages in (_NOT_THE_USERS, ("thunder", "thunder_amp")):
            for frame in reversed(self.frames.stack):
                if frame.globals.get("__name__", "").partition(".")[0] not in packages:
                    return Site(filename=frame.code.co_filename, line=frame.line, module=module)
        return Site(module=module)

    def note_failure(self, error: BaseException) -> None:
        """The function may catch what we raise. The trace is lost all the same."""
        if not isinstance(error, (Exception, Abandoned, GeneratorExit)) and id(error) not in self.created:
            self.interruption = self.interruption or error
        if self.failure is not None or error is self._last_error:
            return
        self._last_error, self.failure_site = error, self.site()
        if isinstance(error, GuardOnDataDependentSymNode):
            self.failure = value_needed()
        elif isinstance(error, RecursionError):  # the interpreter needs more of the stack than the function does
            self.failure = Abandoned("its calls are nested too deep").error
        elif isinstance(error, Abandoned):
            self.failure = error.error
        elif isinstance(error, UnsupportedError):
            self.failure = error
        elif is_about_fakes(error) and not self._caller_has_fakes:
            self.failure = UnsupportedError(f"Fake tensors cannot follow this call ({summary(error)}).")

    def fail(self, error: UnsupportedError, site: Site) -> NoReturn:
        """For a cause that shows only after the function has returned."""
        self.failure, self.failure_site = error, site
        raise error

    def load_global(self, namespace: dict[str, Any], name: str) -> Any:
        if namespace.get("__name__") == "thunder.core.interpreter":  # the helpers of its own handlers
            return namespace[name] if name in namespace else getattr(builtins, name)
        self.guards.adopt(namespace, "").attributes = True
        if (value := self.guards.item(namespace, name)) is not MISSING:
            return value
        if not hasattr(builtins, name):
            raise NameError(f"name {name!r} is not defined")
        return getattr(builtins, name)

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(fn)
        if kind is types.MethodType:
            return self.call(fn.__func__, fn.__self__, *args, **kwargs)
        if kind in _BOUND and (unbound := _unbound(fn)) is not None:
            return self.call(unbound, fn.__self__, *args, **kwargs)
        if (lookaside := self._lookasides.find(fn, args)) is not None:
            return lookaside(*args, **kwargs)
        if kind is types.FunctionType and (is_interpreted(fn) or _is_functional_with_callback(fn, args, kwargs)):
            return self.interpret(fn, args, kwargs)
        if kind in _UNBOUND and args and issubclass(fn.__objclass__, CONTAINERS):
            return containers.call_method(self, fn, args[0], args[1:], kwargs)
        if (method := self.attributes.special(fn, "__call__")) is not None:  # for a class, its metaclass's
            return self.call(method, fn, *args, **kwargs)
        if issubclass(kind, type):
            return self.construct(fn, *args, **kwargs)
        if issubclass(kind, torch.nn.Module):  # with a `__call__` of torch's, which has a lookaside or is unknown
            return self.call(self.attributes.of_class(kind, "__call__"), fn, *args, **kwargs)
        return self.natively(fn, args, kwargs)

    def interpret(self, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.budget.enter(len(self.frames.stack))
        if (source := self.guards.source(function)) is not None and not source.contents_guarded:
            self._guard_function(source)
        return self.frames.run(function, args, kwargs)

    def _guard_function(self, source: Source) -> None:
        """Its closure, its code and its defaults."""
        guards, function = self.guards, source.value
        source.contents_guarded = True
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for index, (name, cell) in enumerate(cells):
            if source.pinned:
                guards.adopt(cell, name)
            else:
                guards.alias(f"{source.variable}.__closure__[{index}]", cell, name)
        # A notebook's autoreload edits the user's functions in place. Nobody does that to torch's.
        is_users = not within(home(function), LIBRARIES)
        if is_users and source.pinned:
            guards.read(f"{source.variable}.__code__", function.__code__, f"the code of {function.__name__}")
        for name in ("__defaults__", "__kwdefaults__"):
            if (defaults := getattr(function, name)) and (is_users or not source.pinned):
                guards.read(f"{source.variable}.{name}", defaults, f"the defaults of {function.__name__}")
                if (known := guards.source(defaults)) is not None:
                    guards.contents(known)

    def construct(self, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        """`type.__call__`."""
        new, init = find(kind, "__new__")[0], find(kind, "__init__")[0]
        new = getattr(new, "__func__", new)
        if is_interpreted(find(kind, "__del__")[0]):
            raise UnsupportedError(f"It makes a {kind.__name__}, whose __del__ would run only while tracing.")
        has_native_metaclass = type(kind).__call__ is not type.__call__ and not is_interpreted(type(kind).__call__)
        if has_native_metaclass or not (is_interpreted(new) or is_interpreted(init)):
            obj = self.natively(kind, args, kwargs)
            if new is object.__new__ or _is_exit(obj):
                self.created[id(obj)] = obj
            return obj
        if is_interpreted(new):
            obj = self.call(self.attributes.get(kind, "__new__"), kind, *args, **kwargs)
        else:
            obj = self.call(new, kind) if new is object.__new__ else self.call(new, kind, *args, **kwargs)
        if isinstance(obj, kind) and init is not object.__init__:
            self.call(self.attributes.get(type(obj), "__init__"), obj, *args, **kwargs)
        return obj

    def natively(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call code that we cannot look into, having guarded all that it can see."""
        if fn is str.format or fn is str.format_map:  # these read attributes and items, and print them
            self.guards.escape((args, kwargs), pin=True)
            return fn(*concrete(args), **concrete(kwargs))
        module = (origin := origin_of(fn)).module
        if unknown.is_question(origin, args, kwargs):
            return self.questions.ask(fn, args, kwargs)
        if not self._works_on_own_state(fn, origin, args):
            unknown.refuse(self.guards, fn, origin, args, kwargs)
        if module == "weakref" and isinstance(fn, type) and any(map(_is_callback, args[1:])):
            raise UnsupportedError("The callback of a weak reference would run only while tracing.")
        if within(module, _CALLING_BACK):
            args = tuple(self.callback(x) if _is_callback(x) else floats.fixed(x) for x in args)
            kwargs = {key: self.callback(x) if _is_callback(x) else floats.fixed(x) for key, x in kwargs.items()}
        iterating = module in _ITERATING and getattr(fn, "__name__", "") != "__get__"  # it binds the very object
        if iterating and not (isinstance(fn, type) and issubclass(fn, (BaseException, functools.partial, property))):
            kept = _KEPT_ARGUMENT.get(getattr(fn, "__name__", ""))
            args = tuple(arg if index == kept else self.watched(arg) for index, arg in enumerate(args))
            kwargs = {key: self.watched(arg) if key in _USED_KEYWORDS else arg for key, arg in kwargs.items()}
            kwargs = self.with_watched_key(kwargs)
        if fn is map and args and isinstance(args[0], type):  # `watched` leaves classes
            args = (self.callback(args[0]), *args[1:])
        if fn is set or fn is frozenset:
            args = tuple(self.call(list, arg) for arg in args)
            self.guards.hashed(tuple(args[0] if args else ()))
        for value in (fn, *args, *kwargs.values()):
            self.guards.escape(value, pin=not iterating)
        # A callback's own writes are recorded, and torch and the built-ins write into no argument.
        may_write = not (within(module, ("builtins", "torch")) or any(map(callable, (*args, *kwargs.values()))))
        with self.effects.refusing_writes((*args, *kwargs.values()) if may_write else ()):
            result = self.guards.arrays.call(fn, args, kwargs)
        unknown.refuse_unseen_alias(self.guards, origin, (args, kwargs), result)
        if (type(result) is fn or module in _HASHES) and is_stateful(type(result)):
            self.created[id(result)] = result
        return result

    def _works_on_own_state(self, fn: Any, origin: Origin, args: tuple[Any, ...]) -> bool:
        """Whether it makes an Event or its like, or is a method of one that this call has made."""
        if origin.module != "threading":
            return False
        return is_stateful(fn) if isinstance(fn, type) else bool(args) and self.is_private(args[0])

    def is_private(self, value: Any) -> bool:
        return id(value) in self.created and is_stateful(type(value))

    def callback(self, fn: Any) -> Callable[..., Any]:
        """`fn` for native code to call: it is interpreted all the same."""

        def call(*args: Any, **kwargs: Any) -> Any:
            is_over = not vars(self)  # an object of C's has kept it
            return fn(*args, **kwargs) if is_over else self.call(fn, *args, **kwargs)

        self.guards.callbacks[call] = fn
        return call

    def with_watched_key(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keywords for a built-in such as `sorted`, which compares the results of its `key`."""
        if not callable(kwargs.get("key")):
            return kwargs
        key = self.callback(kwargs["key"])

        def watched_key(item: Any) -> Any:
            result = key(item)
            self.guards.escape(result, pin=True)
            return result

        return {**kwargs, "key": watched_key}

    def watched(self, value: Any) -> Any:
        """An argument for a built-in such as `zip` or `map`, made so that we see the Python that it runs."""
        kind = type(value)
        if is_literal(value) or issubclass(kind, (torch.Tensor, type)):
            return value
        if any(self.attributes.special(value, name) is not None for name in ("__iter__", "__next__")):
            return _Watched(self, value)
        if self.attributes.special(value, "__getitem__") is not None and not issubclass(kind, CONTAINERS):
            return _Watched(self, value)
        if callable(value):
            return self.callback(value)
        unknown.refuse_outer_iterator(self.guards, value)
        return value

    def iterate(self, value: Any) -> Any:
        """`iter`."""
        if (method := self.attributes.special(value, "__iter__")) is not None:
            return self.call(method, value)
        if find(type(value), "__iter__")[0] is MISSING and self.attributes.special(value, "__getitem__") is not None:
            return self.call(polyfills.iterate_by_index, value)
        unknown.refuse_outer_iterator(self.guards, value)
        if isinstance(value, CONTAINERS) and (source := facts.untouched(self.guards, value)) is not None:
            if base_container(value).__len__(value) > facts.FEW_ITEMS:
                return facts.Items(self.guards, source)
        self.reveal(value)
        return iter(value)

    def advance(self, iterator: Any) -> Any:
        """`next`."""
        if (method := self.attributes.special(iterator, "__next__")) is not None:
            return self.call(method, iterator)
        unknown.refuse_outer_iterator(self.guards, iterator)
        return next(iterator)

    def reveal(self, value: Any) -> None:
        """Native code reads the items of `value`, but does not look into them."""
        if is_dict_view(value):
            self.guards.escape(value)
        elif not isinstance(value, CONTAINERS):
            self.guards.escape(value, pin=True)
        elif (source := self.guards.source(value)) is not None:
            self.guards.contents(source)


def _is_exit(obj: Any) -> bool:
    """An exception that is no error, such as SystemExit. One that the function has made itself is no interruption."""
    return issubclass(type(obj), BaseException) and not issubclass(type(obj), Exception)


class _Watched:
    """Stands for an iterable or a mapping written in Python while a built-in consumes it."""

    def __init__(self, machine: Machine, value: Any) -> None:
        self._machine, self._value = machine, value
        if find(type(value), "keys")[0] is not MISSING:
            self.keys = lambda: machine.call(list, machine.call(machine.attributes.get(value, "keys")))

    def __iter__(self) -> Iterator[Any]:
        iterator: Iterator[Any] = self._machine.call(polyfills.drive, self._value)
        return iterator

    def __getitem__(self, key: Any) -> Any:
        return self._machine.call(operator.getitem, self._value, key)


def _is_callback(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (torch.nn.Module, functools.partial)):
        return True
    if kind in _BOUND:
        return isinstance(value.__self__, CONTAINERS)  # it may write into that
    return is_interpreted(value.__func__ if kind is types.MethodType else value)


def _is_functional_with_callback(fn: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return home(fn) == "torch.nn.functional" and any(map(_is_callback, (*args, *kwargs.values())))


def _unbound(method: Any) -> Any:
    """The descriptor that a bound C method came from; None for a plain function."""
    obj = method.__self__
    if obj is None or isinstance(obj, types.ModuleType):
        return None
    for kind in type(obj).__mro__:
        found: Any = kind.__dict__.get(method.__name__)
        if type(found) in _UNBOUND and found.__get__(obj) == method:
            return found
    return None
