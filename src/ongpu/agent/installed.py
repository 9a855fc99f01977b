"""What uv has installed in an environment."""

import base64
import csv
import glob
import os
import re
from typing import Dict, List, Set

from . import files, store


def _by_uv(prefix: str) -> List[str]:
    infos = glob.glob(glob.escape(prefix) + "/lib/*/site-packages/*.dist-info")
    return [info for info in infos if store.tail(info + "/INSTALLER", 99).strip() == "uv"]


def only_uvs(prefix: str, frozen: List[str]) -> List[str]:
    """`uv pip freeze` lists conda's packages too."""

    def plain(name: str) -> str:
        return re.sub(r"[-_.]+", "_", name).lower()

    ours = {plain(os.path.basename(info).partition("-")[0]) for info in _by_uv(prefix)}
    return [x for x in frozen if x.startswith("-e ") or plain(re.split("[= ]", x)[0]) in ours]


def _recorded(prefix: str) -> Dict[str, Set[str]]:
    """Each file's hashes, by its wheels' own lists. Two wheels may have a file of one name."""
    found: Dict[str, Set[str]] = {}
    for info in _by_uv(prefix):
        with open(os.path.join(info, "RECORD"), "rb") as file:
            rows = csv.reader(os.fsdecode(file.read()).splitlines())
        for row in (row for row in rows if len(row) > 1 and not row[0].endswith(".pyc")):
            found.setdefault(os.path.join(os.path.dirname(info), row[0]), set()).add(row[1])
    return found


def unlike_their_wheels(prefix: str, by_content: bool) -> List[str]:
    """Files that uv should have installed otherwise. It trusts its cache, whatever befell that."""

    def is_right(path: str, hashes: Set[str]) -> bool:
        if not (by_content and all(one.startswith("sha256=") for one in hashes)):
            return os.path.lexists(path)
        digest = bytes.fromhex(files.digest_of(path) or "")
        return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=") in hashes

    return [path for path, hashes in _recorded(prefix).items() if not is_right(path, hashes)]


def unblamed(constraints: List[str], said: str) -> List[str]:
    """Those that uv does not name as it finds no solution; none, if it names none."""
    named = set(re.findall(r"[a-z0-9-]+", re.sub(r"[_.]+(?=[a-z])", "-", said.lower())))
    names = (re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", x)[0]).lower() for x in constraints)
    kept = [line for line, name in zip(constraints, names) if name not in named]
    return kept if len(kept) < len(constraints) else []
