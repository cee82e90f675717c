"""Builds the stand-in and runs Python under it."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.cuda.standin import LIBRARY_VARIABLE, TRITON_VARIABLE

HERE = Path(__file__).parent


def include_flags() -> list[str]:
    """The runtime's headers must be those that torch was built with. Triton ships the ones that they include."""
    packages = Path(sysconfig.get_path("purelib"))
    candidates = ("nvidia/cu13/include", "nvidia/cuda_runtime/include", "triton/backends/nvidia/include")
    found = [packages / name for name in candidates if (packages / name).is_dir()]
    if not found:
        sys.exit("The stand-in needs a CUDA build of torch for Linux; this Python has no CUDA headers.")
    return [f"-I{folder}" for folder in found]


def main(arguments: list[str]) -> int:
    option = arguments.pop(0) if arguments[:1] in (["--skip-nvrtc"], ["--compile-triton"]) else None
    defines = ["-DSKIP_NVRTC"] if option == "--skip-nvrtc" else []
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        compiler = [os.environ.get("CC", "cc"), "-std=gnu11", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        subprocess.run([*compiler, *defines, *include_flags(), *HERE.glob("*.c"), "-o", library], check=True)
        library.with_name("libcuda.so").symlink_to(library)
        environment = {
            **os.environ,
            LIBRARY_VARIABLE: str(library),
            TRITON_VARIABLE: "1" if option == "--compile-triton" else "",
            "LD_PRELOAD": os.pathsep.join(filter(None, [str(library), os.environ.get("LD_PRELOAD")])),
            "PYTEST_PLUGINS": "tests.cuda.standin.plugin",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE.parents[2]), os.environ.get("PYTHONPATH")])),
            "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # a newer torch would choose cuDNN's attention, which needs a GPU
            "TRITON_LIBCUDA_PATH": folder,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            # Invented timings and empty kernels must not reach the caches that a real GPU would read.
            "TORCHINDUCTOR_CACHE_DIR": str(Path(tempfile.gettempdir(), f"thunder_amp_standin_{os.getuid()}")),
            "PYTORCH_KERNEL_CACHE_PATH": folder,
        }
        return subprocess.run([sys.executable, *arguments], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
