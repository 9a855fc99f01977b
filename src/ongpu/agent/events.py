"""HTCondor's event log, which also stands in for the claim where a job's files travel."""

import os
import re
from typing import Optional

from . import store

NAME = "events.log"
_EVENT = re.compile(r"(?ms)^(\d{3}) \((\d+)\..*?^\.\.\.\n")


def read(path: str) -> str:
    """Of the job that was queued first, and less the many notes on its size."""
    found = list(_EVENT.finditer(store.tail(path, 1 << 24)))
    first = next((one.group(2) for one in found if one.group(1) == "000"), None)
    return "".join(x.group() for x in found if x.group(1) != "006" and first in (None, x.group(2)))


def is_a_duplicate() -> bool:
    """On the node, which gets a copy of the log as it is when the job is sent there."""
    first, own = _EVENT.search(read(NAME)), _of_this_job("ClusterId")
    return bool(first and own and int(first.group(2)) != own)


def may_have_started() -> int:
    """How often before. HTCondor's own count of starts is lost when a shadow is killed."""
    false_starts, is_running = 0, False
    for kind, _ in _EVENT.findall(read(NAME)):
        if kind in ("004", "007", "012"):  # evicted, failed, held
            false_starts += not is_running
        is_running = kind == "001" or (is_running and kind not in ("004", "007", "012", "024"))
    return (_of_this_job("JobRunCount") or 1) - 1 - false_starts


def _of_this_job(attribute: str) -> Optional[int]:
    ad = store.tail(os.environ.get("_CONDOR_JOB_AD", ".job.ad"), 1 << 20)
    found = re.search(r"(?mi)^{} = (\d+)$".format(attribute), ad)
    return int(found.group(1)) if found else None
