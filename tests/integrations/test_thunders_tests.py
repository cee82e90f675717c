"""Tests from Thunder's own wheel, after `install()`. This file is also the pytest plugin that calls it."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

import thunder_amp

FILES = ("autocast", "extend", "transforms", "recipes", "jit_general", "examine")
WITHOUT_MODELS = "not litgpt and not hf and not llama and not nanogpt"

# Those that pass only without us, and what each asserts of Thunder's internals.
OF_INTERNALS = {
    "test_add_numbers": "torch.add of two numbers is a number; eager's is a tensor",
    "test_args_order": "the names and the order of a trace's inputs",
    "test_proxy_no_multiple_renames[cpu]": "the names and the order of a trace's inputs",
    "test_cache_symbolic_values_basic": "a dimension's index is a symbol",
    "test_cache_symbolic_values_constraints": "a branch on a symbolic number is an error",
    "test_compile_within_jit": "torch.compile inside a jitted function is an error",
    "test_jitting_through_opaque_torch_symbols_error": "torch.allclose is an error",
    "test_failing_prologue_in_last_prologue_traces": "a prologue fails on a value that it has just read",
    "test_dce_duplicate_number_proxies": "the number of prims.shape in a trace",
    "test_matmul_nd_times_2d_runs_2d_gemm[cpu]": "prims.matmul is in a trace",
    "test_debug_transform": "three unfused lines, with Thunder's names",
    "test_prune_prologue_checks": "the number of Thunder's checks in a prologue",
    "test_nn_module": "the result is a ThunderModule, and a Sequential cannot be indexed",
}


def pytest_configure():
    thunder_amp.install()


def run(folder, root, *options):
    """The names of the tests that passed, and of those that failed. Thunder's conftest serves only GPUs."""
    modules, report = [f"thunder.tests.test_{name}" for name in FILES], folder / "report.xml"
    (folder / "pytest.ini").touch()
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--noconftest",
        "-c",
        folder / "pytest.ini",
        f"--junitxml={report}",
    ]
    subprocess.run([*command, "--tb=short", "--disable-warnings", *options, "--pyargs", *modules], cwd=root)
    outcomes = {case.get("name"): {x.tag for x in case} for case in ElementTree.parse(report).iter("testcase")}
    failed = {name for name, tags in outcomes.items() if tags & {"failure", "error"}}
    return {name for name, tags in outcomes.items() if "skipped" not in tags} - failed, failed


@pytest.mark.slow
def test_only_those_of_its_internals_fail(tmp_path, pytestconfig):
    plugin = "tests.integrations.test_thunders_tests"
    passed, failed = run(tmp_path, pytestconfig.rootpath, "-p", plugin, "-k", WITHOUT_MODELS)
    assert len(passed) >= 78 and not passed & OF_INTERNALS.keys()
    # The others must fail on stock Thunder too: they need litgpt, or an older torch.
    if others := failed - OF_INTERNALS.keys():
        names = " or ".join(name.partition("[")[0] for name in others)
        passed_on_stock, _ = run(tmp_path, pytestconfig.rootpath, "-k", f"({names}) and {WITHOUT_MODELS}")
        assert not passed_on_stock & others
