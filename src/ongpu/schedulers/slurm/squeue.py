"""Put what `squeue` says into plain words. The states and reasons are those of its manual."""

import re

from ongpu.model.status import Obstacle
from ongpu.schedulers.base import Cause, JobStatus

# Named text fields: `--json` changes shape between versions. Those with free text come last.
_FIELDS = "--Format=JobArrayID:|,State:|,StartTime:|,Reason:|,Name:|,STDOUT:|"
SQUEUE = ("squeue", "--me", "--all", "--array", "--states=all", "-h", _FIELDS)

CAUSES: dict[str, Cause] = {
    "CANCELLED": "cancel",
    "TIMEOUT": "time-limit",
    "DEADLINE": "time-limit",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node-failure",
    "BOOT_FAIL": "node-failure",
    "OUT_OF_MEMORY": "host-out-of-memory",
}
_ENDED = {*CAUSES, "COMPLETED", "FAILED", "REVOKED"}
_RUNNING = {"RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT", "RESIZING"}
SPENT = r"(Assoc|QOS)Grp(?!\w*Run)\w*(Minutes|Wall)\w*"
# Slurm's reasons, our words for them, and the kind of obstacle. The first match counts.
_REASONS: tuple[tuple[str, str, Obstacle | None], ...] = (
    (r"None|", "waiting for the scheduler's next round", None),
    (r"Resources", "waiting for GPUs, CPUs or memory to come free", "busy"),
    (r"Priority", "other jobs are ahead of it", "busy"),
    (r"Dependency", "waiting for another job", None),
    (
        r"DependencyNeverSatisfied",
        "it cannot start: the job that it waits for has failed",
        "permanent",
    ),
    (r"JobArrayTaskLimit", "waiting for its turn, since only so many may run at once", None),
    (r"BeginTime", "waiting for its start time", None),
    (r"JobHeldUser", "you have put it on hold", None),
    (r"JobHeldAdmin|.*held.*", "it is on hold, and waits until it is released", None),
    (r"PartitionTimeLimit|.*MaxWall.*", "it cannot start: its time is over the limit", "permanent"),
    (
        r"PartitionNodeLimit|PartitionConfig|BadConstraints",
        "it cannot start: no node fits it",
        "permanent",
    ),
    (r"Partition(Down|Inactive)", "its partition is closed", None),
    (
        r"InvalidAccount|InvalidQOS|.*NotAllowed",
        "it cannot start with this account or QOS",
        "permanent",
    ),
    (r".*(maintenance|Reserv).*", "the nodes are reserved, as for maintenance", "busy"),
    (
        r"ReqNodeNotAvail.*|NodeDown|Nodes required.*",
        "the nodes that it needs are not available",
        "busy",
    ),
    (
        SPENT,
        "it cannot start: the allocation is spent, or too little is left for its --time",
        "permanent",
    ),
    (
        r"(QOS|Assoc).*PerJob.*",
        "it cannot start: it asks for more than one job may have",
        "permanent",
    ),
    (r"(QOS|Assoc|Max).*", "you or your group are at a limit", None),
    (r"Prolog|Cleaning", "its node is being made ready", None),
)


def parse(text: str) -> dict[str, JobStatus]:
    """Return each job's state, by the name of its allocation."""
    statuses: dict[str, JobStatus] = {}
    for line in text.splitlines():
        if not (row := re.fullmatch(r"(\d\S*)\|([A-Z_]+)\|([^|]*)\|([^|]*)\|(.*)", line)):
            continue
        job, state, start, reason, name_and_log = row.groups()
        name = _allocation_name(job, name_and_log)
        status = status_of(job, state, start, reason)
        if status.state != "ended" or name not in statuses:
            statuses[name] = status
    return statuses


def status_of(job: str, state: str, start: str, reason: str) -> JobStatus:
    if state in _ENDED:
        return JobStatus(job, "ended", cause=CAUSES.get(state))
    if state in _RUNNING:
        return JobStatus(job, "running", "suspended" if state == "SUSPENDED" else None)
    detail, obstacle = _explained(reason)
    return JobStatus(job, "queued", detail, float(start) if start.isdigit() else None, obstacle)


def _allocation_name(job: str, name_and_log: str) -> str:
    """Return the name by which ongpu knows a job. Only a user's own script keeps its own name."""
    name, task = name_and_log.partition("|")[0], job.partition("_")[2]
    in_a_record = re.search(r"/runs/([\w-]+)/(scheduler|\1_0\.[^/]+)\.log\|\s*$", name_and_log)
    if in_a_record and not name.startswith(in_a_record[1]):
        return f"{in_a_record[1]}_{task}" if task else in_a_record[1]
    first_run = re.fullmatch(r"(.*_)(\d+)", name)
    if task.isdigit() and first_run:  # a sweep's array is named for its first run
        return f"{first_run[1]}{int(first_run[2]) + int(task)}"
    return name


def array_of(job_id: str) -> str:
    """Return the array's part of an id like `1234_7`."""
    return job_id.partition("_")[0]


def _explained(reason: str) -> tuple[str, Obstacle | None]:
    """Explain why a job waits. Slurm's own word stays beside ours, for a help desk."""
    for known, words, obstacle in _REASONS:
        if re.fullmatch(known, reason):
            return words if reason in ("None", "") else f"{words} ({reason})", obstacle
    return f"waiting ({reason})", None
