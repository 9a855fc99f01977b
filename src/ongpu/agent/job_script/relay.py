"""Tell the signals that Slurm sends to the batch shell alone from those that the whole job gets.

To Slurm the supervisor is the batch shell, so the first kind must be passed on to the script. The
second kind must not be, or the script would get it twice. A witness shows the difference: an idle
process beside the script, in which every signal that arrives stays pending.
"""

import contextlib
import signal
import subprocess
import time
from typing import Iterator, List, Tuple

from ..base import child
from ..base.debug import ignoring

_NAMES = "HUP INT QUIT ABRT USR1 USR2 ALRM TERM CONT URG XCPU XFSZ VTALRM PROF WINCH IO PWR"
PATIENCE = 0.1  # seconds, in which Slurm has signalled every process of the job


class Relay:
    def __init__(self) -> None:
        named = (int(getattr(signal, "SIG" + name)) for name in _NAMES.split())
        self.numbers = [*named, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)]
        self.heard: List[Tuple[int, float]] = []
        # A pending signal cannot be cleared, so a signal that was seen needs a new witness.
        self.witnesses = dict.fromkeys(self.numbers, self._start_a_witness())
        for number in self.numbers:
            signal.signal(number, lambda heard, _: self.heard.append((heard, time.monotonic())))

    def _start_a_witness(self) -> "subprocess.Popen[bytes]":
        def block() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, self.numbers)

        nowhere = subprocess.DEVNULL
        return child.Popen(["cat"], stdin=subprocess.PIPE, stdout=nowhere, preexec_fn=block)

    def pids(self) -> List[int]:
        return sorted({witness.pid for witness in self.witnesses.values()})

    def take(self) -> Iterator[Tuple[int, bool]]:
        """Yield each signal that has come, and whether the whole job has had it."""
        while self.heard:
            number, at = self.heard.pop(0)
            witness = self.witnesses[number]
            while not _is_pending(witness.pid, number) and time.monotonic() < at + PATIENCE:
                time.sleep(0.005)
            is_for_all = _is_pending(witness.pid, number)
            if is_for_all:
                self.witnesses[number] = self._start_a_witness()
                if witness not in self.witnesses.values():
                    _end(witness)
            yield number, is_for_all

    def close(self) -> None:
        for witness in set(self.witnesses.values()):
            _end(witness)


def _end(witness: "subprocess.Popen[bytes]") -> None:
    assert witness.stdin
    witness.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        witness.wait(1)


def _is_pending(pid: int, number: int) -> bool:
    with ignoring(OSError), open("/proc/%d/status" % pid, "rb") as file:
        pending = int(file.read().partition(b"ShdPnd:")[2].split()[0], 16)  # a bit for each signal
        return bool(pending & (1 << (number - 1)))
    return False
