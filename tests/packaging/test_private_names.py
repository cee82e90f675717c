"""Torch's private names are all in `thunder_amp._torch`, and the installed torch has each of them."""

import ast
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import thunder_amp

ROOT = Path(thunder_amp.__file__).parent
INSIDE = sorted((ROOT / "_torch").glob("*.py"))
OUTSIDE = sorted(set(ROOT.rglob("*.py")) - set(INSIDE))
PRIVATE = re.compile(r"(^|\.)_[A-Za-z]")
# The code does without these where torch lacks them.
IN_SOME_RELEASES = {"_fsdp_param_groups", "_should_skip_dynamo", "_swap_data_ptr_"}


def private_attributes(*objects):
    return {name for x in objects for name in dir(x) if PRIVATE.match(name)}


def torch_names(tree):
    """The dotted names in torch that a file imports or spells out."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and re.match(r"torch\b", node.module or ""):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"torch(\.\w+)+", ast.unparse(node)):
            yield ast.unparse(node)


def private_uses(path):
    tree = ast.parse(path.read_text())
    yield from (name for name in torch_names(tree) if PRIVATE.search(name) and ".aten." not in name)
    leaf = torch.ones(1, requires_grad=True)
    attributes = private_attributes(leaf, leaf.sin().grad_fn, torch.nn.Module(), torch.ops.aten.add.Tensor)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in attributes:
            if not re.fullmatch(r"self|super\(\)|_[A-Z]\w+|(torch.ops.)?aten|thunder_amp", ast.unparse(node.value)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # as for `getattr`
            if node.value in attributes or re.match(r"_(torch)?dynamo_", node.value):
                yield node.value


def test_no_other_package_uses_one():
    assert {path.name: uses for path in OUTSIDE if (uses := list(private_uses(path)))} == {}
    assert {"module._forward_hooks", "_parameters"} <= set(private_uses(ROOT / "_torch/modules.py"))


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
