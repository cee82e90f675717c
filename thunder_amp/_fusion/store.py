"""What one process leaves on disk for the next: small values by key, in a folder of Inductor's cache.

Inductor's own cache is asked with a recorded and decomposed graph. To get that far takes a tenth of a second for each
region, and seconds of imports and of probing the compiler. These keys are known before any of it.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from thunder_amp._processor import describe_processor
from thunder_amp._torch import inductor

_VARIABLES = ("CXX", "ATEN_CPU_CAPABILITY")


@functools.cache
def _machine() -> str:
    """Kernels are built for this very CPU, Python and torch."""
    processor = platform.machine(), describe_processor()
    return repr((processor, sys.version, torch.__version__, torch.version.git_version, torch.__file__))


@functools.cache
def own_code() -> str:
    """For the key of anything that this package's code has a say in."""
    files = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _folder() -> Path:
    return Path(inductor.cache_folder(), "thunder_amp", _digest(_machine(), *map(os.getenv, _VARIABLES)))


def is_store_empty() -> bool:
    return not _folder().exists()


class Slot:
    """The place of one value. It depends on Inductor's settings as they are now."""

    def __init__(self, *key: Any) -> None:
        self._path = _folder() / _digest(inductor.current_settings(), *key) if inductor.caches() else None

    def read(self) -> Any:
        """None if there is nothing, or nothing readable."""
        with contextlib.suppress(Exception):
            return self._path and pickle.loads(self._path.read_bytes())
        return None

    def write(self, value: Any) -> None:
        if self._path is None:
            return
        with contextlib.suppress(OSError):  # the next process just takes longer
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as file:
                pickle.dump(value, file)
            os.replace(file.name, self._path)
