"""Runs the compile step as part of a build, as for any native extension. The rest is in pyproject.toml."""

import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithBinaries(build_py):
    def run(self) -> None:
        shutil.rmtree(self.build_lib, ignore_errors=True)  # an earlier build's files must not reach this wheel
        super().run()
        folder = [] if self.editable_mode else [Path(self.build_lib, "skinny_kernels", "binaries").absolute()]
        subprocess.run([sys.executable, "-m", "kernel_src.build", *folder], cwd=Path(__file__).parent, check=True)


setup(cmdclass={"build_py": BuildWithBinaries})
