"""Torch's private names are all in `thunder_amp._torch`, and the installed torch has each of them."""

import ast
import importlib
import pkgutil
import re
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import thunder_amp
from thunder_amp._torch.dispatch import all_operator_names

ROOT = Path(thunder_amp.__file__).parent
INSIDE = sorted((ROOT / "_torch").glob("*.py"))
OUTSIDE = sorted(set(ROOT.rglob("*.py")) - set(INSIDE))
PRIVATE = re.compile(r"(^|\.)_[A-Za-z]")
# The code does without these where torch lacks them.
IN_SOME_RELEASES = {"_cached_launcher", "_fsdp_param_groups", "_should_skip_dynamo", "_swap_data_ptr_"}
IN_SOME_RELEASES |= {"torch._inductor.runtime.static_cuda_launcher"}
# A method of ours, and the end of one of our names. A module's method and an op happen to be called so too.
ALSO_OURS = {"_apply", "_backward"}
# It runs before the package can be imported, so it names a private module itself.
NAME_A_MODULE = {ROOT / "_patches/importing.py"}


def private_attributes(*objects):
    return {name for x in objects for name in dir(x) if PRIVATE.match(name)}


def torch_names(tree):
    """The dotted names in torch that a file imports or spells out."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and re.match(r"torch\b", node.module or ""):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"torch(\.\w+)+", ast.unparse(node)):
            yield ast.unparse(node)


def strings(tree):
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def quoted_modules(tree):
    """The private modules of torch that a file has in strings."""
    return {x.rstrip(".") for x in strings(tree) if re.fullmatch(r"torch\.[\w.]+", x) and PRIVATE.search(x)}


def private_uses(path):
    """ATen's ops may be used anywhere, as attributes of `aten`."""
    tree = ast.parse(path.read_text())
    yield from () if path in NAME_A_MODULE else quoted_modules(tree)
    yield from (name for name in torch_names(tree) if PRIVATE.search(name) and ".aten." not in name)
    leaf = torch.ones(1, requires_grad=True)
    attributes = private_attributes(leaf, leaf.sin().grad_fn, torch.nn.Module(), torch.ops.aten.add.Tensor)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in attributes:
            if not re.fullmatch(r"self|super\(\)|_[A-Z]\w+|(torch.ops.)?aten|thunder_amp", ast.unparse(node.value)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # as for `getattr`
            is_op = re.fullmatch(r"_[a-z]\w*", node.value) and hasattr(torch.ops.aten, node.value)
            if (
                (is_op and node.value not in ALSO_OURS)
                or node.value in attributes
                or re.match(r"_(torch)?dynamo_", node.value)
            ):
                yield node.value
        elif isinstance(node, ast.ClassDef):
            methods = {method.name for method in node.body if isinstance(method, ast.FunctionDef)}
            yield from (methods - ALSO_OURS) & private_attributes(torch.nn.Module)


def test_no_other_package_uses_one():
    assert {path.name: uses for path in OUTSIDE if (uses := list(private_uses(path)))} == {}
    assert {"module._forward_hooks", "_parameters"} <= set(private_uses(ROOT / "_torch/modules.py"))


@pytest.mark.parametrize(
    "code",
    [
        "x in ('torch._refs',)",
        "name == '_to_copy'",
        "class Ours:\n def _call_impl(self): ...",
        "torch._C._nn",
        "x._base",
    ],
)
def test_each_way_to_use_one_is_noticed(code, tmp_path):
    (path := tmp_path / "ours.py").write_text(code)
    assert list(private_uses(path))


def test_this_torch_has_the_modules_and_the_ops_that_any_file_names():
    """A string that matches nothing raises no error, and an op inside a function is not looked up until that runs."""
    trees = [ast.parse(path.read_text()) for path in (*INSIDE, *OUTSIDE)]
    modules = {name for tree in trees for name in quoted_modules(tree)}
    attributes = {ast.unparse(node) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    ops = {match[2] for name in attributes if (match := re.fullmatch(r"(torch\.ops\.)?aten\.([\w.]+)", name))}
    prefixes = {x for tree in trees for x in strings(tree) if re.fullmatch(r"aten::\w+", x)}
    assert "torch._refs" in modules and "_assert_async.msg" in ops and "aten::_foreach_" in prefixes
    for name in modules - IN_SOME_RELEASES:
        pkgutil.resolve_name(name)
    for name in ops:
        attrgetter(name)(torch.ops.aten)
    assert [x for x in prefixes if not any(name.startswith(x) for name in all_operator_names())] == []


@pytest.mark.parametrize("path", INSIDE, ids=lambda path: path.stem)
def test_this_torch_has_them_all(path):
    importlib.import_module(f"thunder_amp._torch.{path.stem}")
    for name in set(torch_names(ast.parse(path.read_text()))):
        if path.stem != "cuda" or torch.backends.cuda.is_built():
            pkgutil.resolve_name(name)


def member_names(tree):
    """The private names that a file looks up on objects, or overrides. Importing the file tries none of them."""
    own = {
        node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not re.fullmatch(r"torch(\.\w+)+", ast.unparse(node)):
            names = [node.attr]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value]
        elif isinstance(node, ast.ClassDef):
            names = [method.name for method in node.body if isinstance(method, ast.FunctionDef)]
        else:
            continue
        yield from (name for name in names if re.fullmatch(r"_[a-z]\w*[^\W_]", name) and name not in own)


def names_known_to_torch():
    """Those in its Python sources and stubs, and those that only its C++ code defines."""
    sources = (path.read_bytes() for path in Path(torch.__file__).parent.rglob("*.py*") if path.suffix != ".pyc")
    names = {name.decode() for source in sources for name in re.findall(rb"\b_[a-z]\w+", source)}
    leaf = torch.ones(1, requires_grad=True)
    return names | private_attributes(leaf, leaf.sin().grad_fn, torch.autograd.function.BackwardCFunction)


def test_this_torch_knows_the_names_of_members():
    """Where one is looked up with a default, its loss would otherwise go unnoticed."""
    used = {name for path in INSIDE for name in member_names(ast.parse(path.read_text()))}
    assert {"_dynamo_source", "_should_skip_dynamo", "_mp_policy"} <= used
    assert used - names_known_to_torch() - IN_SOME_RELEASES == set()


def test_the_objects_that_we_look_into_have_their_members():
    """The test above is content with a name that only a comment of torch's still has."""
    leaf = torch.ones(1, requires_grad=True)
    custom = torch.library.custom_op("names::sin", torch.sin, mutates_args=(), schema="(Tensor x) -> Tensor")
    operators = torch.ops.aten.add, torch.ops.aten.add.Tensor, custom
    modules = torch.nn.modules.module, torch.nn.Module(), torch.compile(torch.nn.Identity())
    real = private_attributes(leaf, *operators, *modules) | modules[-1]._modules.keys()
    for stem in ("modules", "tensors", "overloads"):
        assert set(member_names(ast.parse((ROOT / f"_torch/{stem}.py").read_text()))) - real == set()
