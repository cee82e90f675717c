"""A contender's own process: stock Thunder's autocast outlives its region, and peak memory must be one contender's."""

import gc
import multiprocessing
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.gpu_steps import CONTENDERS, OURS, WORKLOADS, floor_of
from tests.cuda import launches, standin

FLOOR = "torch's calls alone"
_ROUND_SECONDS = 0.02 if standin.is_active() else 0.1


class Failed(Exception):
    pass


class Contender:
    """What runs in that process. It has one workload at a time."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._step: Callable[[], Any] | None = None

    def prepare(self, workload: str) -> dict[str, Any]:
        """Compile and warm up. Other contenders do the same meanwhile, so nothing is timed closely here."""
        torch.manual_seed(0)
        start = time.perf_counter()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step = self._step = WORKLOADS[workload](CONTENDERS["eager" if self._name == FLOOR else self._name])
            first = step().detach().float().cpu().numpy()
            figures = {"first": first, "start_s": time.perf_counter() - start}
            for _ in range(4):
                step()
        if self._name in OURS and (unfused := [str(x.message) for x in caught if "runs unfused" in str(x.message)]):
            figures["unfused"] = unfused
        if self._name == FLOOR:
            self._step = floor_of(step)
        self.rest()
        return figures

    def milliseconds(self) -> float:
        """Of a step, in one round. Under the stand-in no kernel runs, so the CPU time is the work of issuing it."""
        clock = time.process_time if standin.is_active() else time.perf_counter
        steps = max(round(_ROUND_SECONDS / max(self._seconds(1, clock), 1e-4)), 1)
        return self._seconds(steps, clock) * 1000 / steps

    def _seconds(self, steps: int, clock: Callable[[], float]) -> float:
        torch.cuda.synchronize()
        start = clock()
        for _ in range(steps):
            self._step()
        torch.cuda.synchronize()
        return clock() - start

    def peak_mib(self) -> float:
        torch.cuda.reset_peak_memory_stats()
        self._step()
        return torch.cuda.max_memory_allocated() / 2**20

    def launches(self) -> launches.Launches:
        return launches.count(self._step)

    def rest(self) -> None:
        """Leave the GPU and its spare memory to the others."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def forget(self) -> None:
        self._step = None
        torch.compiler.reset()  # or Dynamo would take the next model's sizes for varying ones
        gc.collect()
        self.rest()


def _serve(name: str, connection: Connection) -> None:
    contender = Contender(name)
    while True:
        method, args = connection.recv()
        try:
            connection.send(getattr(contender, method)(*args))
        except Exception as error:
            traceback.print_exc()
            connection.send(Failed(f"{type(error).__name__}: {error}"[:500]))


class Worker:
    """Calls a `Contender`'s methods. After a failure the process is replaced, since CUDA's errors stick."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._process: Any = None

    def call(self, deadline: float | None, method: str, *args: Any) -> Any:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._name, theirs))
            self._process.start()
            theirs.close()
        try:
            self._connection.send((method, args))
            is_in_time = self._connection.poll(None if deadline is None else max(deadline - time.monotonic(), 0))
            answer = self._connection.recv() if is_in_time else Failed("stopped, for lack of time")
        except (EOFError, ConnectionError):
            self._process.join(5)
            answer = Failed(f"its process ended with status {self._process.exitcode}")
        if isinstance(answer, Failed):
            self.stop()
            raise answer
        return answer

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
