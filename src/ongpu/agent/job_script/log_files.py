"""A job script's --output and --error files, which are read while it writes them."""

import os
import stat
from typing import Optional

from ..base import wire
from ..base.debug import ignoring
from ..base.errors import Refusal


class LogFile:
    """A file that the script writes to directly, and that is read from behind it."""

    def __init__(self, path: str, appends: bool) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self.writer = os.open(path, flags, 0o666)
            self.reader = os.open(path, os.O_RDONLY)
        except OSError as error:
            message = f"cannot write the job's log {path}: {error.strerror}"
            raise Refusal(
                "site-error", message, "change --output or --error in the script"
            ) from None
        self.offset = os.fstat(self.reader).st_size

    def read(self) -> bytes:
        """Return some of what is new."""
        with ignoring(OSError):
            size = os.fstat(self.reader).st_size
            if size < self.offset:  # as after `echo > /dev/stdout`
                self.offset = 0
            if size > self.offset:
                data = os.pread(self.reader, wire.CHUNK, self.offset)
                self.offset += len(data)
                return data
        return b""


def open_if_regular(path: str, appends: bool) -> Optional[LogFile]:
    """Open a log, unless it is a device such as /dev/null, from which nothing can be read back."""
    is_special = os.path.exists(path) and stat.S_ISCHR(os.stat(path).st_mode)
    return None if is_special else LogFile(path, appends)
