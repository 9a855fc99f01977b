"""Find out whom a signal from Slurm was meant for.

To Slurm the supervisor is the batch shell. Slurm may signal that shell alone, its process group, or
every process of the job. Only the first two must be passed on, or the script would get a signal
twice. Two witnesses show the difference: idle processes in which every signal stays pending. One
is in the supervisor's process group, and the other is not.
"""

import contextlib
import signal
import subprocess
import time
from typing import Iterator, List, NamedTuple, Tuple

from ..base import child
from ..base.debug import ignoring

_NAMES = "HUP INT QUIT ABRT USR1 USR2 ALRM TERM CONT URG XCPU XFSZ VTALRM PROF WINCH IO PWR"
PATIENCE = 0.1  # seconds, in which Slurm has signalled every process of the job
SHELL, GROUP, JOB = "shell", "group", "job"


class _Witnesses(NamedTuple):
    in_the_group: "subprocess.Popen[bytes]"
    outside: "subprocess.Popen[bytes]"

    def end(self) -> None:
        for witness in self:
            assert witness.stdin
            witness.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                witness.wait(1)


class Relay:
    def __init__(self) -> None:
        named = (int(getattr(signal, "SIG" + name)) for name in _NAMES.split())
        self.numbers = [*named, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)]
        self.heard: List[Tuple[int, float]] = []
        # A pending signal cannot be cleared, so a signal that was seen needs new witnesses.
        self.witnesses = dict.fromkeys(self.numbers, self._start_witnesses())
        for number in self.numbers:
            signal.signal(number, lambda heard, _: self.heard.append((heard, time.monotonic())))

    def _start_witnesses(self) -> _Witnesses:
        def start(is_outside: bool) -> "subprocess.Popen[bytes]":
            return child.Popen(
                ["cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=is_outside,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, self.numbers),
            )

        return _Witnesses(start(False), start(True))

    def pids(self) -> List[int]:
        return sorted({witness.pid for both in self.witnesses.values() for witness in both})

    def take(self) -> Iterator[Tuple[int, str]]:
        """Yield each signal that has come, and whom it was for: `SHELL`, `GROUP` or `JOB`."""
        while self.heard:
            number, at = self.heard.pop(0)
            both = self.witnesses[number]
            while not _is_pending(both.outside.pid, number) and time.monotonic() < at + PATIENCE:
                time.sleep(0.005)
            meant = GROUP if _is_pending(both.in_the_group.pid, number) else SHELL
            if _is_pending(both.outside.pid, number):
                meant = JOB
            if meant != SHELL:
                self.witnesses[number] = self._start_witnesses()
                if both not in self.witnesses.values():
                    both.end()
            yield number, meant

    def close(self) -> None:
        for both in set(self.witnesses.values()):
            both.end()


def _is_pending(pid: int, number: int) -> bool:
    with ignoring(OSError), open("/proc/%d/status" % pid, "rb") as file:
        pending = int(file.read().partition(b"ShdPnd:")[2].split()[0], 16)  # a bit for each signal
        return bool(pending & (1 << (number - 1)))
    return False
