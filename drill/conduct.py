"""One site through a list of faults."""

import contextlib
import shutil
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ongpu
from drill import canary, faults, purge, saves, verdict
from drill.ground import Ground

# To show that the drill can fail: a file of ongpu's, a safeguard in it, and what takes its place.
SAFEGUARDS = {
    "claim": (
        "agent/record/run_folder.py",
        'os.mkdir(self.file(f"attempt-{attempt}"))',
        'os.makedirs(self.file(f"attempt-{attempt}"), exist_ok=True)',
    ),
    "resuming": (
        "runs/track/follow.py",
        "pause = min(30, 2 * pause + 0.5)",
        "pause, reader = 0.5, _Reader(run, progress, logs)",
    ),
    "masking": ("model/masking.py", "    if not prints:\n", "    if True:\n"),
    "stock": ("agent/store/stock.py", "[: len(mark)] == mark", "[:0] == []"),
    "keeping": ("runs/results/receiving.py", "elif self._only_adds_to(path):", "elif True:"),
}
# These start their own jobs, and yield what went wrong.
CHECKS = {
    "cut-in-mid-save": saves.cut_in_mid_save,
    "crashed-in-mid-save": saves.crashed_in_mid_save,
    "canary": canary.canary,
    "purged": purge.purged,
}


def without(safeguard: str, folder: Path) -> Path:
    name, old, new = SAFEGUARDS[safeguard]
    path = shutil.copytree(Path(ongpu.__file__).parent, folder / "ongpu") / name
    assert old in path.read_text(), f"{name} has changed"
    path.write_text(path.read_text().replace(old, new))
    return folder


@contextlib.contextmanager
def _again_and_again(action: Callable[[], None], seconds: float) -> Iterator[None]:
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(seconds):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextlib.contextmanager
def _watched(ground: Ground) -> Iterator[list[dict[str, Any]]]:
    """By another terminal, in which a wrong state would show, and by the site's keeper."""
    seen: list[dict[str, Any]] = []

    def look() -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            seen.extend(ground.json("ls")["runs"])

    with _again_and_again(look, 3), _again_and_again(ground.resume_drained, 10):
        yield seen


def conduct(ground: Ground, names: Sequence[str]) -> list[str]:
    """Returns what went wrong."""
    found = []
    for name in names:
        if not ground.scheduler and name in faults.ONLY_WITH_A_SCHEDULER:
            continue
        before, began = len(ground.trials), time.monotonic()
        if name in CHECKS:
            wrong = list(CHECKS[name](ground))
            took = f"{len(wrong)} violations; {time.monotonic() - began:.0f} s"
            print(
                f"{ground.name}, {name}: {took}", *(f"  {x}" for x in wrong), sep="\n", flush=True
            )
            found += [f"{ground.name}, {name}, {one}" for one in wrong]
            continue
        ground.hold_a_shell()
        with _watched(ground) as seen:
            faults.FAULTS[name](ground)
            trials, may_end = ground.trials[before:], faults.may_end_runs(name, ground.scheduler)
            wrong = list(verdict.violations(ground, trials, may_end, seen))
        fates = Counter(" ".join(ground.witnessed(trial)) for trial in trials)
        print(
            f"{ground.name}, {name}: of {len(trials)} runs {fates['start end']} ran to their end, "
            f"{fates['start']} were cut short and {fates['']} never started; "
            f"{len(wrong)} violations; {time.monotonic() - began:.0f} s",
            *(f"  {one}" for one in wrong),
            sep="\n",
            flush=True,
        )
        found += [f"{ground.name}, {name}, {one}" for one in wrong]
        ground.ongpu("clean", "--all", "--yes", "--on", ground.name)
    return found
