"""Where the lab keeps its files, and how it runs the host's programs."""

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("ONGPU_LAB_DIR", "/var/tmp/ongpu-lab"))
STATE = CACHE / "up"


class LabError(Exception):
    """The lab could not be built or started."""


def run(*words: object, stdin: str = "", env: dict[str, str] | None = None) -> str:
    command = [str(word) for word in words]
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, env={**os.environ, **(env or {})}
    )
    if done.returncode:
        tail = "\n".join((done.stdout + done.stderr).splitlines()[-30:])
        raise LabError(f"{' '.join(command)} exited {done.returncode}:\n{tail}")
    return done.stdout


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def wait_for(
    what: str, ready: Callable[[], object], seconds: float = 90, pause: float = 0.2
) -> None:
    deadline = time.monotonic() + seconds
    last = ""
    while time.monotonic() < deadline:
        try:
            if ready():
                return
        except LabError as error:
            last = f"\n{error}"
        time.sleep(pause)
    raise LabError(f"gave up waiting for {what}{last}")
