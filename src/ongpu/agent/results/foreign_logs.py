"""Read the logs of a job that ongpu did not start."""

import os
from typing import List

from ..base import wire
from ..base.call import Call
from .log_excerpt import sift


def send(call: Call, paths: List[str], offsets: List[int]) -> List[int]:
    """Send some of each log from its offset on. Return the new offsets: -1 for a missing log."""
    reached = []
    for stream, (path, offset) in enumerate(zip(paths, offsets)):
        if not os.path.isfile(path):
            reached.append(-1)
            continue
        with open(path, "rb", 0) as file:
            if os.fstat(file.fileno()).st_size >= offset:  # else a requeue has emptied it
                file.seek(max(0, offset))
            data = file.read(wire.CHUNK)
            if data:
                call.emit({"type": "log", "stream": stream}, data)
            reached.append(file.tell())
    return reached


def excerpts(call: Call, paths: List[str], words: List[str]) -> None:
    """Send the telling parts of each log that is there."""
    for path in filter(os.path.isfile, paths):
        with open(path, "rb") as file:
            call.emit({"type": "excerpt", "name": path}, sift(file, words))
