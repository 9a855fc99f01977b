"""Find the outputs that a command left half-written, or "torn".

Once a process is dead, nothing shows what it had open, and a scheduler's signal reaches the command
as soon as it reaches the supervisor. So the command's open files are watched while it lives.
"""

import os
import re
import time
from typing import Callable, Dict, Iterable, List, Optional, Set

from ..base import fs
from ..base.debug import ignoring
from ..base.trees import Marks
from . import checkpoints
from .base import Workspace
from .open_files import open_in

SHARE = 0.001  # of a core, which watching may take
CREDIT_S = 0.05  # the most CPU time that watching may save up
OFTEN_S = 0.1  # the shortest time between two looks
NEWEST = 50  # outputs whose content is looked at
UNSYNCED_S = 35  # for which Linux may keep what was written from the disk
DYING_S = 0.3  # from a process's last moment to our knowing of its end
BUFFER = 8192  # bytes, below which a file is written in one step
_A_FAILED_WRITE = re.compile(
    rb"(?i)quota exceeded|no space left|file too large|input/output error|write failed"
    rb"|failed writing|unexpected pos|stale file handle"
)


class Watch:
    """Watches which of a command's files are open for writing."""

    def __init__(self, space: Workspace, pids: Callable[[], List[int]]) -> None:
        self.run, self.space, self.pids = space.run, space, pids
        self.open: Set[str] = set()
        self._closed_at: Dict[str, float] = {}
        self._looked_at = 0.0
        self._credit = CREDIT_S
        self._has_printed = False  # since the last look
        self._open_at_the_stop: Set[str] = set()
        self._open_when_killed: Set[str] = set()
        self._ended_at: Optional[float] = None
        self.ignores_logs = False  # since only monitors still write them
        self.stays_open: Set[str] = set()  # a job script's own logs, whatever they are called

    def look(self, is_urgent: bool = False, has_printed: bool = False) -> None:
        """Note the open files, as often as is cheap.

        Half of the CPU credit is kept for when the command prints, as it may before a save.
        """
        self._has_printed |= has_printed
        now = time.monotonic()
        credit = min(CREDIT_S, self._credit + (now - self._looked_at) * SHARE)
        needed = 0.001 if self._has_printed else CREDIT_S / 2
        is_due = now > self._looked_at + OFTEN_S and credit > needed
        if not (is_due or is_urgent or now > self._looked_at + 10):
            return
        cpu_before = time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID)
        before, self.open = self.open, set(open_in(self.space, self.pids())) - self.stays_open
        recent = {n: at for n, at in self._closed_at.items() if at > now - DYING_S}
        self._closed_at = {**recent, **dict.fromkeys(before - self.open, now)}
        self._credit = max(
            0, credit + cpu_before - time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID)
        )
        self._looked_at, self._has_printed = now, False

    def patience(self, wait: float) -> float:
        """Shorten a wait, if the command has printed too soon after a look to get another."""
        left = self._looked_at + OFTEN_S - time.monotonic()
        return min(wait, left) if self._has_printed and left > 0 else wait

    def note_end(self) -> None:
        """Note that the command has ended, or has been told to. Only the first call counts."""
        if self._ended_at is None:
            self._ended_at = time.monotonic()
            just_closed = {n for n, at in self._closed_at.items() if at > self._ended_at - DYING_S}
            self._open_at_the_stop = self.open | just_closed

    def note_signal(self, is_fatal: bool) -> None:
        """Note the open files just before the supervisor sends the command a signal."""
        names = open_in(self.space)
        if self._ended_at is None:
            self._ended_at = time.monotonic()
        self._open_at_the_stop.update(names)
        if is_fatal:
            self._open_when_killed.update(
                x for x in names if not (self.ignores_logs and checkpoints.GROWS.search(x))
            )

    def torn(self, code: int, stopped: bool, last_words: bytes) -> List[str]:
        """Return the half-written outputs, once all of the command's processes are gone.

        `stopped` is whether the command was told to end, and `last_words` is the end of its stderr.
        """
        outputs = self.space.made() if code or stopped or self._open_when_killed else {}
        outputs = {name: mark for name, mark in outputs.items() if name not in self.stays_open}
        if not outputs:
            return []
        if not (code or stopped):
            killed = {name: outputs[name] for name in self._open_when_killed & set(outputs)}
            return among(self.space, killed, killed)
        suspects = set(self._open_when_killed)
        end = fs.now(self.run.root) - (time.monotonic() - (self._ended_at or time.monotonic()))
        # A command that wrote on after the signal, and then ended by itself, has saved. A signal
        # handler that exits at once only flushes its buffers.
        saved = _changed_since(outputs, end + DYING_S) if stopped and code <= 128 else []
        suspects.update(self._open_at_the_stop.difference(saved))
        if _A_FAILED_WRITE.search(last_words):
            suspects.update(_changed_since(outputs, end - 5))
        elif code > 128 and not stopped:  # killed, as by the kernel for lack of memory
            suspects.update(_changed_since(outputs, end - 1))
        elif code > 128:  # a write may have begun since the last look
            begun = _changed_since(outputs, end - DYING_S)
            suspects.update(name for name in begun if not 0 < outputs[name][0] <= BUFFER)
        return among(self.space, outputs, suspects)


def _changed_since(outputs: Marks, moment: float) -> List[str]:
    return [name for name, mark in outputs.items() if mark[1] / 1e9 >= moment]


def among(space: Workspace, outputs: Marks, suspects: Iterable[str]) -> List[str]:
    """Return the half-written outputs.

    A file's content decides where it can. Otherwise a file is half-written if it is among the
    `suspects`.
    """
    doubted = set(suspects) & set(outputs)
    newest = sorted(outputs, key=lambda name: outputs[name][1])[-NEWEST:]
    torn = []
    for name in sorted(doubted.union(newest)):
        path = space.path(name)
        if checkpoints.stays_open(name) or os.path.islink(path):
            continue
        with ignoring(OSError):  # the file is gone, or `pull` says that it cannot be read
            is_whole = checkpoints.is_whole(path, name)
            if is_whole is None and name in doubted:
                is_whole = checkpoints.ends_in_mid_line(path) is False
            if is_whole is False:
                torn.append(name)
    return torn


def _torn_by_content(space: Workspace, outputs: Marks) -> List[str]:
    return among(space, {name: mark for name, mark in outputs.items() if mark[0]}, ())


def of_an_attempt(space: Workspace, attempt: int, outputs: Marks) -> List[str]:
    """Return the outputs that an attempt left half-written.

    The attempt's supervisor has noted them. If the supervisor died, the suspects are the files that
    it last saw open.
    """
    run, folder = space.run, f"attempt-{attempt}/"
    ending = run.read(folder + "exit.json")
    if ending and ending.get("seconds") is not None:
        torn = {name for name in ending.get("was_writing", ()) if name in outputs}
        # The supervisor checks nothing after a success, but a pipe into `tee` hides a crash.
        if ending["code"] == 0 and not ending["stopped"]:
            torn.update(_torn_by_content(space, outputs))
        return sorted(torn)
    if not run.has(folder + "heartbeat") or not space.sees_the_root:
        return []
    return among(space, outputs, run.read(folder + "open.json") or ())


def doubtful(space: Workspace, outputs: Marks) -> List[str]:
    """Return the half-written outputs.

    After a node went down, that includes all that may not have reached the disk.
    """
    run = space.run
    beat = fs.changed_at(run.file(run.its("heartbeat")))
    if run.has(run.its("exit.json")):
        return of_an_attempt(space, run.attempt, outputs)
    if not (beat and run.is_over()):
        return []
    recent = (
        n for n in _changed_since(outputs, beat - UNSYNCED_S) if not checkpoints.GROWS.search(n)
    )
    return sorted({*recent, *of_an_attempt(space, run.attempt, outputs)})


def fit_to_hand_on(space: Workspace) -> "tuple[Marks, List[str]]":
    """Return an ended run's outputs for `--from`, and the half-written files left out."""
    outputs = space.outputs()
    torn = checkpoints.with_their_folders(of_an_attempt(space, space.run.attempt, outputs), outputs)
    return {name: outputs[name] for name in outputs.keys() - set(torn)}, torn
