"""The pipes to an agent, which give up on one that has shown no sign of life for too long."""

import io
import os
import select
import time
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

SILENCE_S = 180


class Pipe(io.RawIOBase):
    """`errors` is the file of the agent's stderr, which grows for as long as it is at work."""

    def __init__(self, pipe: IO[bytes], errors: IO[bytes]) -> None:
        self.pipe, self.errors, self.has_deadline = pipe, errors, True
        os.set_blocking(pipe.fileno(), False)

    def fileno(self) -> int:
        return self.pipe.fileno()

    def readable(self) -> bool:
        return self.pipe.readable()

    def writable(self) -> bool:
        return self.pipe.writable()

    def readinto(self, buffer: "WriteableBuffer") -> int:
        while True:
            try:
                return os.readv(self.fileno(), [buffer])
            except BlockingIOError:
                self._wait(select.POLLIN)

    def write(self, data: "ReadableBuffer") -> int:
        while True:
            try:
                return os.write(self.fileno(), data)
            except BlockingIOError:
                self._wait(select.POLLOUT)

    def _wait(self, event: int) -> None:
        poll, said, heard_at = select.poll(), None, time.monotonic()
        poll.register(self.fileno(), event)
        while not poll.poll(500):
            before, said = said, os.fstat(self.errors.fileno()).st_size
            if said != before:
                heard_at = time.monotonic()
            elif self.has_deadline and time.monotonic() > heard_at + SILENCE_S:
                raise TimeoutError
