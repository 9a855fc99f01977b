"""A cold build against venv with pip, and what a warm run starts.

Both sides get empty caches, the same Python and the same index, in turns. Each is timed to the end
of a first import, since pip compiles bytecode as it installs and uv leaves that to the import.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.harness import ONGPU, compare, interleaved

PACKAGES = ["keras>=3", "jax", "scikit-learn"]  # the digits example's
IMPORT = "import os; os.environ['KERAS_BACKEND'] = 'jax'; import keras, sklearn.datasets"


def timed(folder: Path, *commands: list[str]) -> list[float]:
    """Seconds from the start to the end of each command."""
    own = {"ONGPU_HOME": "home", "UV_CACHE_DIR": "cache", "PIP_CACHE_DIR": "cache"}
    env = os.environ | {name: str(folder / part) for name, part in own.items()}
    began, ends = time.monotonic(), []
    for command in commands:
        subprocess.run(command, cwd=folder / "project", env=env, check=True, capture_output=True)
        ends.append(time.monotonic() - began)
    return ends


def with_pip(folder: Path) -> list[float]:
    python = str(folder / "venv/bin/python")
    make = [sys.executable, "-m", "venv", str(folder / "venv")]
    return timed(folder, make, [python, "-m", "pip", "install", *PACKAGES], [python, "-c", IMPORT])[
        1:
    ]


def with_ongpu(folder: Path) -> list[float]:
    version = ".".join(map(str, sys.version_info[:2]))
    job = f"resources.gpus = 0\n[environment]\npython = '{version}'\npackages = {PACKAGES}"
    (folder / "project/ongpu.toml").write_text(job)
    ends = timed(folder, [ONGPU, "env", "build"], [ONGPU, "run", "python", "-c", IMPORT])
    trace = folder / "trace"
    timed(folder, ["strace", "-fqe", "execve", "-o", str(trace), ONGPU, "run", "true"])
    started = {Path(x.split('"')[1]).name for x in trace.read_text().splitlines() if "execve(" in x}
    assert "true" in started, "the trace did not reach the job"
    assert not started & {"uv", "pip", "pip3", "micromamba"}, "a warm run started an installer"
    return ends


def main() -> None:
    def cold(build: Callable[[Path], list[float]]) -> list[float]:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "project").mkdir()
            return build(Path(scratch))

    sides = {"venv and pip": partial(cold, with_pip), "ongpu": partial(cold, with_ongpu)}
    results = interleaved(sides, 3)
    compare("A cold build", {x: [one[0] for one in results[x]] for x in sides}, ongpu=0.25)
    compare("  with its first import", {x: [one[1] for one in results[x]] for x in sides})
