"""The file whose time shows that a supervisor lives."""

import contextlib
import os
import threading
from typing import Callable, Optional

from ..base.debug import ignoring
from ..record.pulse import PulseFile
from ..record.run_folder import RunFolder
from .logs import Logs

HEARTBEAT = 5  # seconds


class Heartbeat:
    """The file stays open, or a shared disk would look up its whole path at each beat."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.file: Optional[int] = None

    def touch(self) -> None:
        try:
            if self.file is None:
                self.file = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
            os.utime(self.file)
        except OSError:  # as for a stale handle, so the next beat opens the file again
            self.close()
            raise

    def close(self) -> None:
        file, self.file = self.file, None
        if file is not None:
            with ignoring(OSError):
                os.close(file)


def beat(
    run: RunFolder,
    logs: Logs,
    is_over: threading.Event,
    at_each_beat: Callable[[], None],
    each_second: Callable[[int], None],
) -> None:
    """Keep the heartbeat, the pulse and the logs fresh for other hosts, until the run is over."""
    heartbeat, tick = Heartbeat(run.file(run.its("heartbeat"))), 0
    with PulseFile(run.path) as pulse, contextlib.closing(heartbeat):
        announcer = threading.Thread(target=logs.announce, args=(pulse, is_over), daemon=True)
        announcer.start()
        while not is_over.wait(1):
            tick += 1
            logs.flush(older=True)
            with ignoring(OSError):
                if tick % HEARTBEAT == 0:
                    at_each_beat()
                    heartbeat.touch()
                    pulse.beat()
                    pulse.push()
                each_second(tick)
        logs.has_grown.set()
        announcer.join()
