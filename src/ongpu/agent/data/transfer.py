"""Move an input's bytes from the client onto the site, and show progress."""

import contextlib
import os
import time
from typing import TYPE_CHECKING, Callable, List, Optional, Tuple

from ..base import fs, wire
from ..base.call import Call
from ..store.staged import Staged

if TYPE_CHECKING:
    from ..schema.channel_messages import Part

DOWNLOAD = "../download"  # the name of a download, which lies beside the content
AfterAPiece = Callable[[str, int, int], None]  # gets a name, its size so far and its open file


class Transfer:
    def __init__(self, call: Call, entry: Staged) -> None:
        self.call, self.entry = call, entry
        self.received = 0  # bytes
        self.total: Optional[int] = None
        self._reported_at = 0.0

    def path(self, name: str) -> str:
        """Return the path of a file of the input."""
        return os.path.normpath(f"{self.entry.content}/{name}")

    def report(self, news: "Optional[Part]" = None) -> None:
        """Send the client `news`, or else the count of bytes, at most five times a second."""
        if time.monotonic() > self._reported_at + 0.2:
            self._reported_at = time.monotonic()
            self.call.emit(news or {"type": "received", "has": self.received, "total": self.total})

    def receive(self, request: "Part", after_a_piece: Optional[AfterAPiece] = None) -> None:
        """Ask the client for files, and write the pieces that it sends.

        Each frame lists `[name, offset, length]` pieces. A frame with no pieces ends the transfer.
        """
        wire.widen(0)
        self.call.emit(request)
        failure = None
        with contextlib.closing(_FrameWriter(self.path, after_a_piece)) as writer:
            for message, data in iter(self.call.receive, ({"pieces": []}, b"")):
                try:
                    if "version" in message:
                        fs.write_json(self.entry.file("version.json"), message["version"])
                    if not failure:
                        writer.write(message["pieces"], data)
                except OSError as error:  # keep reading, since the client is still writing
                    failure = error
                    self.call.emit({"type": "stop-sending"})
        if failure:
            raise failure


class _FrameWriter:
    """Writes the pieces in the client's frames. A file stays open from one piece to the next."""

    def __init__(self, path_of: Callable[[str], str], after_a_piece: Optional[AfterAPiece]) -> None:
        self.path_of, self.after_a_piece = path_of, after_a_piece
        self.name: Optional[str] = None
        self.file = -1

    def write(self, pieces: List[Tuple[str, int, int]], data: bytes) -> None:
        view = memoryview(data)
        start = 0
        for name, offset, length in pieces:
            if name != self.name or offset == 0:
                self._open(name, is_new=offset == 0)
            written = 0
            while written < length:
                rest = view[start + written : start + length]
                written += os.pwrite(self.file, rest, offset + written)
            start += length
            if self.after_a_piece:
                self.after_a_piece(name, offset + length, self.file)

    def _open(self, name: str, is_new: bool) -> None:
        self.close()
        flags = os.O_WRONLY | os.O_CREAT
        if is_new:
            flags |= os.O_TRUNC
        self.file = os.open(self.path_of(name), flags, 0o644)
        self.name = name

    def close(self) -> None:
        file, self.file = self.file, -1  # so that a failed `os.close` is not tried again
        if file >= 0:
            os.close(file)
