"""A Thunder trace made of our ops."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from thunder.core import prims
from thunder.core.codeutils import SigInfo
from thunder.core.proxies import Proxy
from thunder.core.trace import TraceCtx, TraceProvenance

from thunder_amp._ir.ops import Op
from thunder_amp._ir.values import SIZE_FUNCTIONS, Named, Names
from thunder_amp._ir.wrapping import with_short_source, wrapped
from thunder_amp._torch.pytree import tree_leaves


def _with_module_headers(lines: Iterable[Any]) -> Iterator[Any]:
    """Each line at which another module begins says so."""
    current = ""
    for line in lines:
        module = line.site.module if isinstance(line, Op) and line.sym is not prims.python_del else None
        if module is not None and module != current:
            current = module
            line = line.from_bsym(header=f"{line.header}\nIn {module or 'the outermost module'}".lstrip())
        yield line


class Trace(TraceCtx):
    """`def name(*inputs): ops; return results`. Passes leave a trace as it is and derive a new one."""

    def __init__(
        self, name: str, inputs: Sequence[Named], ops: Iterable[Op], results: Any, names: Names, made_by: str
    ) -> None:
        super().__init__()
        self.args = tuple(inputs)
        self.namer, self.names = names, names.taken
        self._siginfo = SigInfo.from_name_and_args(name, inputs)
        self.bound_symbols = [*ops, Op.call(None, (results,), None, sym=prims.python_return, keep=True)]
        self.made_by = made_by
        self.set_provenance(TraceProvenance(made_by))

    def derive(
        self, made_by: str, ops: Iterable[Op], results: Any = None, inputs: Sequence[Named] | None = None
    ) -> "Trace":
        results = self.results if results is None else results
        return Trace(self._siginfo.name, self.args if inputs is None else inputs, ops, results, self.namer, made_by)

    @property
    def ops(self) -> list[Op]:
        return list(self.bound_symbols[:-1])

    @property
    def end(self) -> Op:
        """The return statement."""
        end: Op = self.bound_symbols[-1]
        return end

    @property
    def results(self) -> Any:
        return self.end.args[0]

    @functools.cached_property
    def values(self) -> dict[str, Named]:
        """Every input and every op's output, by name."""
        defined = tree_leaves((self.args, [op.outputs for op in self.ops]))
        return {x.name: x for x in defined if isinstance(x, Proxy)}

    def python(self, *, print_depth: int = 1, include_decorators: bool = False) -> str:
        shown = copy.copy(self)
        shown.scopes = list(self.scopes)
        shown.bound_symbols = list(_with_module_headers(self.bound_symbols))
        # The runtime switches autocast and grad mode off more cheaply than Thunder's decorators.
        text = TraceCtx.python(shown, print_depth=print_depth, include_decorators=False)
        return "\n".join(wrapped(with_short_source(line)) for line in text.split("\n"))

    def python_ctx(self) -> dict[str, Any]:
        return {**SIZE_FUNCTIONS, **super().python_ctx()}

    def to_function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = self.python_callable(print_depth=1)
        return function
