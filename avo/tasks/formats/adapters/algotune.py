"""Builds a solver's setup.py, if it has one, and makes its Solver."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

_here, _built = Path(__file__).parent, Path.home() / "built"
if (_here / "setup.py").exists():
    if not _built.exists():  # the candidate's own folder cannot be written
        shutil.copytree(_here, _built)
        subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=_built, check=True)
    sys.path.insert(0, str(_built))

run = importlib.import_module("solver").Solver().solve
