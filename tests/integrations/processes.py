"""Running a module in two gloo processes on loopback, as torchrun would."""

import json
import os
import socket
import subprocess
import sys


def run_in_two_processes(module, folder, root):
    """Each runs `python -m module FOLDER` and reports through `write_result`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    environments = [{**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    processes = [subprocess.Popen([sys.executable, "-m", module, folder], cwd=root, env=env) for env in environments]
    try:
        assert [process.wait(900) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def write_result(result):
    with open(os.path.join(sys.argv[1], f"{os.environ['RANK']}.json"), "w") as file:
        json.dump(result, file)
