"""A lock that needs only `mkdir`, and so holds on NFS and Lustre.

Holders take numbered turns. Nobody ever removes another's turn, so two who find a dead holder
cannot both take its place.
"""

import contextlib
import os
import threading
from typing import Iterator, Optional

from . import store
from .call import Call

STALE = 60


def _turns(folder: str) -> "list[str]":
    names = store.names_in(folder)
    return [x for x in names if len(x) == 6 and x.isdigit() and os.path.isdir(folder + "/" + x)]


def is_held(root: str, folder: str) -> bool:
    turns = _turns(folder)
    return bool(turns) and _is_live(root, os.path.join(folder, turns[-1]))


@contextlib.contextmanager
def hold(call: Call, folder: str, what_the_other_does: str) -> Iterator[None]:
    waited = False
    while True:
        with try_hold(call.root, folder) as held:
            if held:
                yield
                return
        if not waited:
            call.emit({"step": "waiting for another run that " + what_the_other_does})
            waited = True
        call.sleep(0.5)


@contextlib.contextmanager
def try_hold(root: str, folder: str) -> Iterator[bool]:
    turn = _take_turn(root, folder)
    if turn is None:
        yield False
        return
    released = threading.Event()

    def beat(path: str) -> None:
        while not released.wait(5):
            with contextlib.suppress(OSError):
                os.utime(path)

    holder = os.path.join(turn, "holder.json")
    try:
        store.write_json(holder, {"host": os.uname().nodename, "pid": os.getpid()})
        threading.Thread(target=beat, args=(holder,), daemon=True).start()
        yield True
    finally:
        released.set()
        with contextlib.suppress(OSError):
            store.touch(os.path.join(turn, "released"))


def _take_turn(root: str, folder: str) -> Optional[str]:
    os.makedirs(folder, exist_ok=True)
    turns = _turns(folder)
    if turns and _is_live(root, os.path.join(folder, turns[-1])):
        return None
    turn = os.path.join(folder, "{:06}".format(int(turns[-1]) + 1 if turns else 1))
    try:
        os.mkdir(turn)
    except FileExistsError:
        return None
    return turn


def _is_live(root: str, turn: str) -> bool:
    if store.changed_at(os.path.join(turn, "released")) is not None:
        return False
    path = os.path.join(turn, "holder.json")
    holder = store.read_json(path)
    if holder and holder["host"] == os.uname().nodename:
        try:
            os.kill(holder["pid"], 0)
        except OSError:
            return False
    return store.now(root) - (store.changed_at(path) or os.stat(turn).st_mtime) < STALE
