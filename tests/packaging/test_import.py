"""Thunder imports, quietly and in either order, and torch is left as it was."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import thunder
import torch

from thunder_amp._patches import versions

ROOT = Path(__file__).parents[2]

AFTER_IMPORT = """
import sys
assert sys.modules["thunder"] is thunder
assert set(vars(torch.Tensor)) == tensor_attributes
assert vars(torch.autograd.Function)["apply"] is apply

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 5

x = torch.ones(1, requires_grad=True)
thunder.jit(lambda x: Scale.apply(x))(x).backward()
assert x.grad.item() == 5
"""


def run_python(code: str, cwd: Path) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("imports", ["thunder, thunder_amp", "thunder_amp, thunder"])
def test_either_order_is_quiet_and_leaves_stock_thunder_working(imports, tmp_path):
    before = "import torch, torch._dynamo\n"
    before += "tensor_attributes, apply = set(vars(torch.Tensor)), vars(torch.autograd.Function)['apply']\n"
    done = run_python(
        f"{before}import {imports}\nprint('imported', file=__import__('sys').stderr)" + AFTER_IMPORT, tmp_path
    )
    assert done.stdout == ""
    assert done.stderr.startswith("imported")


def test_the_hook_imports_nothing_until_thunder_is_imported(tmp_path):
    code = """
import importlib.util, sys
assert "_thunder_amp_hook" in sys.modules, "install the project first: pip install -e ."
assert importlib.util.find_spec("thunder").origin
assert not {"torch", "thunder", "thunder_amp"} & sys.modules.keys()
"""
    run_python(code, tmp_path)


def test_the_hook_passes_over_a_finder_of_the_older_kind(tmp_path):
    code = f"""
import runpy, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__name__ != "ThunderFinder"]
class Older:
    def find_module(self, name, path=None): ...
sys.meta_path.insert(0, Older())
runpy.run_path({str(ROOT / "thunder_amp/_startup/_thunder_amp_hook.py")!r})
assert sys.meta_path[0].find_spec("thunder").origin
"""
    run_python(code, tmp_path)


def test_the_package_has_no_symbolic_links():
    """Git on Windows checks them out as text files."""
    assert [path for path in (ROOT / "thunder_amp").rglob("*") if path.is_symlink()] == []


def test_thunder_can_still_list_the_operators_it_registered():
    fn = thunder.jit(lambda x: torch.special.i0e(x))
    fn(torch.ones(2))
    assert thunder.get_auto_registered_torch_op_names(fn) == {"torch.special.i0e"}


@pytest.mark.parametrize(("version", "count"), [("2.13.1+cpu", 0), ("2.10.0a0+git12", 0), ("2.1.0", 1), ("2.16.0", 1)])
def test_only_an_untested_torch_gets_a_warning(version, count, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        versions.warn_if_untested()
    assert [version in str(warning.message) for warning in caught] == [True] * count
