"""Read a job's event log, which tells all that `condor_q` would and costs the scheduler nothing."""

import re

from ongpu.model.findings import Finding, error
from ongpu.schedulers.base import Cause, JobStatus

SUBMITTED = "000"
EXECUTING = "001"
EVICTED = "004"
TERMINATED = "005"
EXCEPTION = "007"
ABORTED = "009"
HELD = "012"
RELEASED = "013"
STARTER_ERROR = "021"
DISCONNECTED = "022"
RECONNECTED = "023"
LOST = "024"
_OFF_ITS_NODE = (EVICTED, EXCEPTION, LOST)
BY_THE_USER = (1, 15)  # the hold codes of condor_hold, and of a job that is submitted on hold
MOST_FALSE_STARTS = 3
_MORE_DISK = "--option 'request_disk = 50G'"
# Each row has hold codes, a pattern for the hold's reason, and a finding's code, message and fix.
# The codes are those of condor_holdcodes.h. Sites have codes of their own, hence the patterns.
_HOLDS: tuple[tuple[set[int], str, str, str, str | None], ...] = (
    ({12}, "output", "file-transfer-failed", "its outputs could not be sent back", "ongpu doctor"),
    (
        {13},
        "input",
        "file-transfer-failed",
        "its files could not be sent to the node",
        "ongpu rerun",
    ),
    ({32, 33}, "transfer", "file-transfer-failed", "its files are over the pool's limit", None),
    ({34}, "memory", "host-out-of-memory", "it used more memory than it had", "a larger --memory"),
    ({46, 47}, "time|duration", "time-limit", "it reached the pool's time limit", "a shorter run"),
    (set(), "disk", "disk-full", "it used more disk than it had", _MORE_DISK),
    ({35, 45}, "image", "environment-failed", "its image could not be started", "check `image`"),
    ({6, 7, 8, 14}, "execute", "never-started", "the node could not start it", "ongpu site show"),
)


def parse(log: str, retries: int = 0) -> JobStatus | None:
    """Return the job's state after the last event, or None if the log has no event yet."""
    events = re.findall(r"^(\d{3}) \((\d+)\.\d+\.\d+\) \S+ \S+ (.*?)^\.\.\.$", log, re.M | re.S)
    if not events:
        return None
    job = _Job(str(int(events[0][1])), retries)
    for kind, _, text in events:
        job.count_false_start(kind)
        if ending := job.ended_by(kind, text):
            return ending
        job.advance(kind)
    return job.status


class _Job:
    """A job's state, as far as its events have been read."""

    def __init__(self, job_id: str, retries: int) -> None:
        self.id = job_id
        self.retries = retries
        self.starts = 0
        self.false_starts = 0  # it was sent to a node, and came back before it had ever started
        self.status = self._waiting()

    def _waiting(self, cause: Cause | None = None) -> JobStatus:
        return JobStatus(self.id, "queued", "waiting for a slot that fits it", cause=cause)

    def count_false_start(self, kind: str) -> None:
        if kind in _OFF_ITS_NODE and not self.starts:
            self.false_starts += 1

    def ended_by(self, kind: str, text: str) -> JobStatus | None:
        """Return the job's last state, if no later event can change it."""
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        if kind == HELD and _hold_code(text) not in BY_THE_USER:
            return JobStatus(self.id, "ended", finding=_held(_hold_code(text), lines[1:2]))
        if kind == STARTER_ERROR and re.search(r"(?i)singularity|apptainer|docker|image", text):
            return JobStatus(self.id, "ended", finding=_image_failed(lines[1:]))
        if kind in (TERMINATED, ABORTED):
            by_user = kind == ABORTED and "PeriodicRemove" not in text
            cause = "cancel" if by_user else self.status.cause
            return JobStatus(self.id, "ended", cause=cause, certain=True)
        if kind == HELD and self.starts:  # by the user, and the job may not start a second time
            return JobStatus(self.id, "ended", cause="cancel")
        if self.false_starts >= MOST_FALSE_STARTS + self.retries:
            message = f"it was sent to a node {self.false_starts} times, and never started"
            finding = error("never-started", message, "check `image`, if it has one", lines[:3])
            return JobStatus(self.id, "ended", finding=finding)
        return None

    def advance(self, kind: str) -> None:
        is_running = self.status.state == "running"
        if kind in _OFF_ITS_NODE and is_running:
            self._interrupt("preempted" if kind == EVICTED else "node-failure")
        elif kind == EXECUTING:
            if not is_running:
                self.starts += 1
            self.status = JobStatus(self.id, "running")
        elif kind == HELD:
            detail = f"you have put it on hold; condor_release {self.id} frees it"
            self.status = JobStatus(self.id, "queued", detail)
        elif kind == RELEASED and not self.starts:
            self.status = self._waiting()
        elif kind == DISCONNECTED and is_running:
            detail = "HTCondor has lost touch with its node, and is retrying"
            self.status = JobStatus(self.id, "running", detail)
        elif kind == RECONNECTED and is_running:
            self.status = JobStatus(self.id, "running")

    def _interrupt(self, cause: Cause) -> None:
        if self.starts <= self.retries:
            self.status = self._waiting(cause)
        else:
            # An eviction comes first when a job is removed or held, and the next event says which.
            self.status = JobStatus(self.id, "ended", cause=cause, provisional=True)


def _image_failed(lines: list[str]) -> Finding:
    full = [line for line in lines if re.search(r"(?i)no space left|quota exceeded", line)]
    if not full:
        message = "the node could not start its image"
        return error("environment-failed", message, "check the spelling of `image`", lines[:2])
    fix = _MORE_DISK
    if "/var/lib/docker" in full[0]:  # which is not the job's disk
        fix = "a smaller `image`; or ask the pool's administrator to make room in /var/lib/docker"
    return error("disk-full", "the node had no room for its image", fix, full[:2])


def _hold_code(text: str) -> int:
    match = re.search(r"Code (\d+) Subcode", text)
    return int(match[1]) if match else 0


def _held(hold_code: int, reason: list[str]) -> Finding:
    code, what, fix = reason_for_a_hold(hold_code, reason)
    if code == "held":
        return error(code, "HTCondor put it on hold, so it was removed", fix, reason)
    return error(code, f"{what}; HTCondor held it, so it was removed", fix, reason)


def reason_for_a_hold(hold_code: int, reason: list[str]) -> tuple[str, str, str | None]:
    """Return a finding's code, what has happened, and the fix."""
    words = " ".join(reason)
    # 34 is for any resource, and only the reason tells which.
    code_misleads = hold_code == 34 and "disk" in words.lower()
    rows = [] if code_misleads else [row for row in _HOLDS if hold_code in row[0]]
    rows = rows or [row for row in _HOLDS if re.search(row[1], words, re.I)]
    return (
        rows[0][2:] if rows else ("held", "the pool has stopped it", "ask the pool's administrator")
    )
