"""Read HTCondor's event log. A spooled job cannot see the run's claim, and uses this instead."""

import os
import re

from ..base import fs

NAME = "events.log"
_SUBMITTED, _IMAGE_SIZE = "000", "006"  # HTCondor's codes of events
_START = "\n001 ("
_EVENT = re.compile(r"(?ms)^(?P<code>\d{3}) \((?P<job>\d+)\..*?^\.\.\.\n")


def read(path: str) -> str:
    """Return the events of the job that was queued first, without the many about its size."""
    events = list(_EVENT.finditer(fs.tail(path, 1 << 24)))
    first_job = next((event["job"] for event in events if event["code"] == _SUBMITTED), None)
    return "".join(
        event.group()
        for event in events
        if event["code"] != _IMAGE_SIZE and first_job in (None, event["job"])
    )


def has_started(log: str) -> bool:
    return _START in log


def has_left_the_queue(log: str) -> bool:
    return bool(re.search(r"(?m)^(005|009) \(", log))


def was_removed(log: str) -> bool:
    return bool(re.search(r"(?m)^009 \(", log))


def since_the_last_start(log: str) -> str:
    return log.rpartition(_START)[2]


def is_a_duplicate() -> bool:
    """Return whether another job was queued for this run before the current one.

    Call this on the node, which gets a copy of the log as it is when the job is sent there.
    """
    first_event = _EVENT.search(read(NAME))
    own_job = os.environ.get("ONGPU_JOB_ID", "")
    return bool(first_event and own_job.isdigit() and int(first_event["job"]) != int(own_job))


def has_started_before() -> bool:
    """Return whether the current job has started before. Call this on the node.

    HTCondor's own count of starts will not do, since it is lost when a shadow process is killed.
    """
    return has_started(read(NAME))
