"""The forms of a run's id, for code that has nothing but the id, such as one that a user typed.

A sweep or a scaling study `ID` has the runs `ID_0`, `ID_1` and so on. An id that starts with a dot
is hidden: `.ID.2` is the part of run `ID` on its third host, and `.prepare-KEY` runs `prepare`.
"""

import re
from typing import Optional, Tuple

_MEMBER = re.compile(r"(.*-[a-z0-9]{6})_(\d+)")
_PART = re.compile(r"\.(.+)\.(\d+)")


def member_id(parent: str, index: object) -> str:
    return f"{parent}_{index}"


def parent_of(run_id: str) -> Optional[str]:
    """Return the id of the sweep or study that the run belongs to."""
    match = _MEMBER.fullmatch(run_id)
    return match.group(1) if match else None


def index_of(run_id: str) -> Optional[int]:
    """Return the run's number in its sweep or study."""
    match = _MEMBER.fullmatch(run_id)
    return int(match.group(2)) if match else None


def listed_id(run_id: str) -> str:
    """Return the id under which `ls` lists the run: its parent's, or else its own."""
    return parent_of(run_id) or run_id


def part_id(run_id: str, node: int) -> str:
    return f".{run_id}.{node}"


def as_a_part(run_id: str) -> Optional[Tuple[str, int]]:
    """Return the run that this hidden id is a part of, and the number of the part's node."""
    match = _PART.fullmatch(run_id)
    return (match.group(1), int(match.group(2))) if match else None


def is_foreign(name: Optional[str]) -> bool:
    """Return whether a name is SITE:JOBID, for a job that ongpu did not start."""
    return bool(re.fullmatch(r"[\w.-]+:[^/*]*", name or ""))


def is_hidden(run_id: str) -> bool:
    return run_id.startswith(".")


def shown_id(run_id: str) -> str:
    """Return the id as the user knows it."""
    return run_id.strip(".").partition(".")[0]
