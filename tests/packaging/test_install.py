"""Each way of installing gives a package that works from outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]

SNIPPET = """
import thunder, thunder_amp, torch
import importlib.metadata, importlib.util, pathlib, sys
import thunder_amp.executors

assert thunder_amp.executors.__file__.startswith(sys.argv[1]), thunder_amp.executors.__file__
assert pathlib.Path(thunder_amp.__file__).with_name("py.typed").exists()
assert importlib.util.find_spec("executors") is None
assert callable(importlib.metadata.distribution("thunder_amp").entry_points["thunder_amp"].load())

thunder_amp.install()
model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
fn = thunder.jit(model)
with torch.autocast("cpu", torch.bfloat16):
    torch.testing.assert_close(fn(x), model(x))
assert any("Autocast" in str(trace.get_provenance()) for trace in thunder.last_traces(fn))
"""


def run(*command: str | Path, cwd: Path) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path: Path) -> Path:
    """A repository of the files that are built, so that builds leave nothing in the real one."""
    copy = tmp_path / "checkout"
    copy.mkdir()
    shutil.copytree(ROOT / "thunder_amp", copy / "thunder_amp", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, copy)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Test", cwd=copy)
    return copy


@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_install(way, checkout, tmp_path):
    env = tmp_path / "env"
    venv.create(env, with_pip=True)
    python = env / "bin" / "python"
    if way == "wheel":  # `build` makes it from the sdist, so this checks both
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=checkout)
        target = list((tmp_path / "dist").glob("*.whl"))
    else:
        target = [f"git+{checkout.as_uri()}"] if way == "git" else ["--editable", checkout]
    run(python, "-m", "pip", "install", "--no-deps", *target, cwd=tmp_path)

    # Borrow torch and Thunder from this environment. A folder listed in a .pth does not have its own .pth files read.
    (site_packages,) = env.glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-c", SNIPPET, checkout if way == "editable" else env, cwd=tmp_path)
