"""Puts the start-up hook at the top of site-packages, which pyproject.toml cannot ask for."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK = ("thunder_amp/_startup/thunder_amp.pth", "thunder_amp/_startup/_thunder_amp_hook.py")


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel leaves out the build folder, and takes only what is put where it installs from.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        for file in HOOK:
            self.copy_file(file, str(Path(root, Path(file).name)))


setup(cmdclass={"build_py": BuildWithHook})
