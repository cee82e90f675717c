"""DDP and FSDP2 in two gloo processes on loopback. One pair of processes runs all the cases in ranks.py."""

import json
import os
import subprocess
import sys

import pytest

from tests.integrations.ranks import CASES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.integrations.ranks", str(folder)]
    processes = [subprocess.Popen([*command, rank], cwd=pytestconfig.rootpath, env=env) for rank in "01"]
    try:
        assert [process.wait() for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("case", CASES)
def test_two_processes(outcomes, case):
    for outcome in outcomes:
        if outcome[case] != "passed":
            pytest.fail(outcome[case], pytrace=False)
