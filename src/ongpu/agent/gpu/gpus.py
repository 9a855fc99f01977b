"""This machine's GPUs, and the locks that give each to one run."""

import os
import re
import socket
import sys
import time
from typing import Dict, List, NamedTuple, Optional, Set

from ..base import encoding, location
from ..base.encoding import Json
from ..host import programs
from . import attribution, visible

PATIENCE = 120  # seconds; without persistence mode, a driver starts anew for each process
_HOLDER = r"@ongpu/([^/\s]+)/([^/\s]+)/(\S*)"


def _survey() -> Json:
    """Return the cards. Another process asks the driver, since the driver can hang."""
    began = time.monotonic()
    answer = programs.run([sys.executable, "-ISB", location.AGENT, "gpus"], timeout=PATIENCE)
    if answer["status"] == 0:
        return dict(encoding.loads(answer["out"].encode()), seconds=time.monotonic() - began)
    if answer["status"] is None:
        problem = f"the GPUs' driver gave no answer in {PATIENCE} s"
    else:
        detail = answer["err"].strip()[-200:] or "status {}".format(answer["status"])
        problem = "asking the GPUs' driver crashed: " + detail
    return {"cards": [], "driver": None, "problem": problem, "seconds": None}


def cards() -> Json:
    """Return the GPUs that this process may use."""
    report = _survey()
    return dict(report, cards=visible.allowed(report["cards"], os.environ))


def note_obstacles(listed: List[Json]) -> Set[str]:
    """Give each card the `obstacle` that keeps it from being free. Return the holders' ids."""
    holders = _holders()
    for card in listed:
        card["obstacle"] = _obstacle(card, holders.get(_lock_name(card)))
    return {holder.run_id for holder in holders.values()}


class _Holder(NamedTuple):
    run_id: str
    user: str

    def __str__(self) -> str:
        return f"run {self.run_id} of {self.user}"


def _holders() -> Dict[str, _Holder]:
    try:
        with open("/proc/net/unix", "rb") as file:
            listing = file.read().decode(errors="replace")
    except OSError:
        return {}
    return {uuid: _Holder(*who) for uuid, *who in re.findall(_HOLDER, listing)}


def _lock_name(card: Json) -> str:
    """Return the card's UUID without slashes, which a slice's UUID has before driver 470."""
    return str(card["uuid"]).replace("/", "_")


def _obstacle(card: Json, holder: object) -> Optional[str]:
    which = "a slice of GPU {}" if visible.is_slice(card["uuid"]) else "GPU {}"
    which = which.format(card["index"])
    if holder:
        return f"{which} is held by {holder}"
    occupants = attribution.occupants(card["reading"])
    if not occupants:
        return None
    obstacle = f"{which} is used by process {occupants[0]}"
    name = attribution.name_of(occupants[0])
    return f"{obstacle} ({name})" if name else obstacle


def _bind(name: str) -> socket.socket:
    """Take a lock, as an abstract socket: that holds across accounts, and ends with its holder."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(("\0ongpu/" + name)[:107])
    except OSError:
        lock.close()
        raise
    return lock


def take(run_id: str, wanted: Json, env: Dict[str, str], held: List[object]) -> Optional[str]:
    """Lock all the wanted GPUs and return None, or lock none and return what is in the way."""
    listed = _survey() if wanted["count"] else {"cards": []}
    taken: List[Json] = []
    locks: List[socket.socket] = []
    obstacles = []
    for card in visible.allowed(listed["cards"], os.environ):
        if card["uuid"] not in wanted["among"] or len(taken) == wanted["count"]:
            continue
        name = _lock_name(card)
        try:
            lock = _bind(name)
        except OSError:
            obstacles.append(_obstacle(card, _holders().get(name, "another run")))
            continue
        obstacle = None if wanted["share"] else _obstacle(card, None)
        if obstacle:
            obstacles.append(obstacle)
            lock.close()
        else:
            user = os.environ.get("USER") or os.getuid()
            locks += [lock, _bind(f"{name}/{run_id}/{user}")]
            taken.append(card)
    if len(taken) < wanted["count"]:
        for lock in locks:
            lock.close()
        return "; ".join(map(str, obstacles)) or listed["problem"] or "the driver lists no such GPU"
    held.append(locks)
    visible.give(taken, listed["cards"], env)
    return None
