"""Lists of bare hosts: the hostfiles of MPI and Horovod, and `--host`."""

import re
from collections.abc import Iterable
from pathlib import Path

from ongpu.model import settings
from ongpu.model.findings import refuse
from ongpu.model.settings import Layer
from ongpu.model.text import decode, read_small
from ongpu.sites import config

MOST_HOSTS, LONGEST = 1000, 300
_LINE = re.compile(r"((?:\S+@)?[\w.-]+)(?::(\d+))?((?:\s+[\w-]+\s*=\s*\S+)*)", re.ASCII)


def read(path: str) -> Layer:
    lines = decode(read_small(Path(path), "bad-option")).split("\n")
    named: dict[str, list[int | None]] = {}
    for number, line in enumerate(lines, 1):
        # Horovod's -H takes them with commas between.
        for item in filter(None, map(str.strip, line.partition("#")[0].split(","))):
            found = _LINE.fullmatch(item) if len(item) <= LONGEST else None
            pairs = dict(re.findall(r"([\w-]+)\s*=\s*(\S+)", found[3].lower())) if found else {}
            slots = found and (found[2] or pairs.get("slots") or pairs.get("cpu"))
            unknown = pairs.keys() - {"slots", "cpu", "max_slots", "max-slots"}
            if not found or unknown or (slots and not re.fullmatch(r"0*[1-9][0-9]{0,3}", slots)):
                fix = "write one host a line: NAME, NAME slots=2 or NAME:2"
                raise refuse("bad-option", f"{path}, line {number}: cannot read {item[:60]!r}", fix)
            named.setdefault(found[1], []).append(int(slots) if slots else None)
    if not named:
        raise refuse("bad-option", f"{path} lists no host", "write one a line: NAME slots=2")
    if len(named) > MOST_HOSTS:
        raise refuse("bad-option", f"{path} lists over {MOST_HOSTS:,} hosts", "use a scheduler")
    # To MPI, a host that is named again has one more slot.
    counts = {ssh: None if n == [None] else sum(one or 1 for one in n) for ssh, n in named.items()}
    return _checked(path, {_name_of(ssh): {"ssh": ssh, "slots": n} for ssh, n in counts.items()})


def from_words(words: Iterable[str]) -> Layer:
    hosts: Layer = {}
    for word in words:
        name, _, place = word.rpartition("=")
        ssh, _, private = place.partition(",")
        hosts[name or _name_of(ssh)] = {"ssh": ssh, "address": private or None}
    return _checked("--host", hosts)


def _name_of(ssh: str) -> str:
    return re.sub(r"[^\w.-]+", "-", ssh.removeprefix("ssh://").rpartition("@")[2]).strip("-")


def _checked(where: str, hosts: Layer) -> Layer:
    found: Layer = settings.validate(hosts, config.OWN["hosts"], "bad-option", lambda _: where)
    return found
