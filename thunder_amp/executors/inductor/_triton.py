"""A kernel for CUDA. Once Inductor has tuned its launches, they are made without the layers round them."""

import ast
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_amp._fusion import Kernel
from thunder_amp._torch import inductor
from thunder_amp._torch.cuda import current_device
from thunder_amp._torch.storage import address_of

_ALIGNMENT = 16  # bytes. The kernels are compiled for it, and Inductor's wrapper copies an input that lacks it.


class _Thread(threading.local):
    # A new thread has no current CUDA context. Inductor's wrapper gives it one; a launcher may take that for granted.
    has_context = False


_thread = _Thread()


class TritonKernel:
    def __init__(self, generated: Any, inputs: Sequence[Any], device: torch.device) -> None:
        """`generated` is what Inductor made of a graph with these fake inputs."""
        self._boxed, self._source, self._device = generated.current_callable, generated.source_code, device.index
        self._itemsizes = [x.element_size() for x in inputs if isinstance(x, torch.Tensor)]
        self._names = inductor.names_in_wrapper(generated)

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        results: Sequence[torch.Tensor] = self._boxed(list(args))
        _thread.has_context = True
        return results

    def shortcut(self, usual: Kernel, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Kernel:
        if self._direct is None:
            return usual
        bind, kernels = self._direct
        launchers = [inductor.tuned_launcher(self._names[name]) for name in kernels]
        return usual if None in launchers else bind(usual, *launchers, *sizes)

    @functools.cached_property
    def _direct(self) -> tuple[Callable[..., Kernel], list[str]] | None:
        """A function of the usual way, the launchers and the sizes; and the names of the kernels to launch."""
        functions = (x for x in ast.walk(ast.parse(self._source)) if isinstance(x, ast.FunctionDef))
        match next((function.body for function in functions if function.name == "call"), None):
            case [ast.Assign([ast.Tuple(targets)], ast.Name("args")), *body] if self._names:
                parameters = list(map(ast.unparse, targets))
            case _:
                return None
        tensors, sizes = parameters[: len(self._itemsizes)], parameters[len(self._itemsizes) :]
        editor = _Editor(tensors)
        edited = editor.visit(ast.Module(body, []))
        if any(isinstance(x, ast.Name) and x.id in ("args", "self", *tensors) for x in ast.walk(edited)):
            return None  # it does more with an input than hand it to a kernel
        # An address leaves the weight cache's mark alone, and the launcher need not ask the driver about it.
        addresses = [
            f"{name}_at = address_of({name}) + {name}.storage_offset() * {itemsize}"
            for name, itemsize in zip(tensors, self._itemsizes, strict=True)
        ]
        misaligned = f"({' | '.join(['0', *(f'{name}_at' for name in tensors)])}) % {_ALIGNMENT}"
        arguments = ", ".join([*tensors, "*symbols"])
        lines = [
            f"def bind({', '.join(['usual', *editor.kernels, *sizes])}):",
            f"  def launch({arguments}):",
            *(f"    {line}" for line in addresses),
            f"    if {misaligned} or current_device() != {self._device} or not thread.has_context or is_profiling():",
            f"      return usual({arguments})",
            *(f"    {line}" for line in ast.unparse(edited).splitlines()),
            "  return launch",
        ]
        namespace = {
            **self._names,
            "address_of": address_of,
            "current_device": current_device,
            "is_profiling": inductor.is_profiling,
            "thread": _thread,
        }
        exec(compile("\n".join(lines), "<direct launches>", "exec"), namespace)
        return namespace["bind"], list(editor.kernels)


class _Editor(ast.NodeTransformer):
    """Cuts Inductor's wrapper down to what aligned inputs on the current device need."""

    def __init__(self, inputs: Sequence[str]) -> None:
        self._inputs = inputs
        self.kernels: dict[str, None] = {}

    def visit_With(self, node: ast.With) -> Any:
        self.generic_visit(node)
        return node.body if "DeviceGuard(" in ast.unparse(node.items[0]) else node

    def visit_Delete(self, node: ast.Delete) -> Any:
        node.targets = [target for target in node.targets if ast.unparse(target) not in self._inputs]
        return node if node.targets else None

    def visit_Assign(self, node: ast.Assign) -> Any:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("copy_if_misaligned"))) if name in self._inputs:
                return None
        return node

    def visit_Expr(self, node: ast.Expr) -> Any:
        match node.value:
            case ast.Call(function) if ast.unparse(function) in ("args.clear", "torch.cuda.set_device"):
                return None
            case ast.Call(ast.Attribute(ast.Name(kernel), "run"), args, [ast.keyword("stream", stream)]):
                self.kernels[kernel] = None
                args = [ast.Name(f"{name}_at") if (name := ast.unparse(x)) in self._inputs else x for x in args]
                return ast.Expr(ast.Call(ast.Name(kernel), [*args, stream], []))
        return node
