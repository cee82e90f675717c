"""The process that compiles in the background.

A thread would not do. Inductor is Python, and would take the interpreter's lock from a call after each of its ops. It
also sets the random generators back when it is done, and changes flags that `torch.compile` reads in other threads.
"""

import collections
import functools
import io
import itertools
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import Any

import torch

from thunder_amp._fusion.builds import CompileError, settle, starting, summary
from thunder_amp._ir import Number, Op, Value
from thunder_amp._torch import inductor
from thunder_amp._torch.dispatch import OpOverload

_IDLE_SECONDS = 30.0  # then it ends, and gives back its memory
_POLL_SECONDS = 0.05
# In a process group of its own, it gets no Ctrl-C, and can end its compilers along with itself.
_MAIN = f"import os; os.setpgid(0, 0); os.nice(10); from {__name__} import serve; serve({{}})"

Job = Callable[..., "Future[Any]"]


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


class _Pickler(pickle.Pickler):
    """Of an op it takes what a region's body reads."""

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, OpOverload):
            return _operator, (str(x),)
        if isinstance(x, Value):
            return Value, (x.name, x.meta)
        if isinstance(x, Number):
            return Number, (x.name, x.symbols, x.example)
        if isinstance(x, Op):
            fields = ("target", "operator_arguments", "inputs", "output")
            return types.SimpleNamespace, (), {name: getattr(x, name) for name in fields}
        return NotImplemented


class _Client:
    """One thread talks to the worker, for as long as there is one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unsent: collections.deque[tuple[bytes, Future[Any]]] = collections.deque()
        self._is_running = False
        self.connection: Connection | None = None

    def submit(self, message: bytes, future: "Future[Any]") -> None:
        with self._lock:
            self._unsent.append((message, future))
            if not self._is_running:
                threading.Thread(target=self._run, name="thunder_amp worker", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        sent: dict[int, Future[Any]] = {}
        try:
            self._run_process(sent)
        except Exception as error:
            with self._lock:
                for future in (*sent.values(), *(future for _, future in self._unsent)):
                    future.set_exception(error)
                self._unsent.clear()
                self._is_running = False

    def _run_process(self, sent: dict[int, "Future[Any]"]) -> None:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "CUDA_VISIBLE_DEVICES": ""}
        ours, theirs = multiprocessing.Pipe()
        self.connection = ours
        with ours, theirs, tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                [sys.executable, "-c", _MAIN.format(theirs.fileno())],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            theirs.close()
            try:
                self._talk(ours, sent)
            except (EOFError, OSError):
                ours.close()
                status = process.wait()
                log.seek(0)
                last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise CompileError(f"The process that compiles ended with status {status}. {last_line}") from None
        process.wait()

    def _talk(self, connection: Connection, sent: dict[int, "Future[Any]"]) -> None:
        numbers, last_busy = itertools.count(), time.monotonic()
        while True:
            while self._unsent:
                number = next(numbers)
                message, sent[number] = self._unsent.popleft()
                connection.send((number, message))
            if sent:
                last_busy = time.monotonic()
            if connection.poll(_POLL_SECONDS):
                number, result, failure = connection.recv()
                future = sent.pop(number)
                if failure is None:
                    future.set_result(result)
                else:
                    future.set_exception(CompileError(failure))
            with self._lock:
                if not self._unsent and not sent and time.monotonic() - last_busy > _IDLE_SECONDS:
                    self._is_running = False
                    return


_client = _Client()


def _after_fork() -> None:
    """The worker must see the end of its connection when its own parent is gone."""
    global _client
    if _client.connection is not None:
        _client.connection.close()
    _client = _Client()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def torch_settings() -> tuple[int, torch.dtype, bool]:
    """Those that a kernel depends on, besides Inductor's."""
    return torch.get_num_threads(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()


def in_worker(job: Job, *args: Any) -> "Future[Any]":
    """What `job(*args)` gives, with this thread's settings. All of it must be fit for pickling."""
    future: Future[Any] = Future()
    message = io.BytesIO()
    try:
        _Pickler(message).dump((torch_settings(), inductor.current_settings(), job, args))
        _client.submit(message.getvalue(), future)
    except Exception as error:
        future.set_exception(error)
    return future


def _start(message: bytes) -> "Future[Any]":
    (threads, dtype, deterministic), settings, job, args = pickle.loads(message)
    torch.set_num_threads(threads)
    torch.set_default_dtype(dtype)
    torch.use_deterministic_algorithms(deterministic)
    inductor.adopt_settings(settings)
    started: Future[Any] = job(*args)
    return started


def serve(descriptor: int) -> None:
    """The worker's main function. Jobs start one after the other, and end in any order."""
    connection, lock = Connection(descriptor), threading.Lock()
    inbox: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        try:
            while True:
                inbox.put(connection.recv())
        finally:
            os.killpg(os.getpid(), signal.SIGTERM)

    def answer(number: int, future: "Future[Any]") -> None:
        error = future.exception()
        with lock:
            connection.send((number, None, summary(error)) if error else (number, future.result(), None))

    def begin(number: int, message: bytes) -> None:
        started = settle(Future(), _start, message)
        outcome = started if started.exception() else started.result()
        outcome.add_done_callback(functools.partial(answer, number))

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent may ignore it
    threading.Thread(target=receive, daemon=True).start()
    while True:
        first = inbox.get()
        with starting():
            begin(*first)
            while not inbox.empty():
                begin(*inbox.get())
