"""Find foreign jobs, and give each the status that a run would have."""

import re
from dataclasses import dataclass

from ongpu import schedulers
from ongpu.model.findings import Finding, error, refuse
from ongpu.model.progress import Progress
from ongpu.model.status import State, Status, signal_name
from ongpu.model.units import counted, show_memory, show_time
from ongpu.runs.track import lookup
from ongpu.schedulers.foreign import ForeignJob, ShowsForeignJobs
from ongpu.sites import config
from ongpu.sites.connection import Connection

_FIRST: tuple[State, ...] = ("failed", "running", "queued", "cancelled", "succeeded")


@dataclass(frozen=True)
class Foreign:
    agent: Connection
    scheduler: ShowsForeignJobs
    job: ForeignJob

    def __enter__(self) -> "Foreign":
        return self

    def __exit__(self, *_: object) -> None:
        self.agent.close()

    @property
    def status(self) -> Status:
        return status_of(self.agent.site.name, self.job)

    def afresh(self) -> "Foreign | None":
        """Ask the scheduler again. Return None if it has forgotten the job."""
        jobs = [
            job for job in self.scheduler.named(self.agent, self.job.id) if job.id == self.job.id
        ]
        if not jobs:
            return None
        return Foreign(self.agent, self.scheduler, self.scheduler.in_full(self.agent, jobs[0]))


def find(name: str, progress: Progress) -> Foreign:
    """Find a job by SITE:JOBID. Of an array, take the task that most needs looking at."""
    site, _, job_id = name.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,12}([._][0-9]{1,9})?", job_id):
        raise refuse(
            "no-such-run", f"{job_id!r} is not a job's id", f"ongpu ls --foreign --on {site}"
        )
    agent = Connection(config.load(site))
    scheduler = schedulers.foreign_jobs(agent.site.scheduler)
    if scheduler is None:
        raise refuse("no-such-run", f"{site} has no scheduler, and so no job {job_id}", "ongpu ls")
    jobs = scheduler.named(agent, job_id)
    if not jobs:
        message = f"{site} knows no job {job_id} of yours; it may have forgotten one that has ended"
        raise refuse("no-such-run", message, "ongpu ls --foreign; or ongpu why --log FILE")
    job = min(jobs, key=lambda one: (_FIRST.index(status_of(site, one).state), len(one.id), one.id))
    if len(jobs) > 1:
        progress.say(f"{name} has {counted(len(jobs), 'task')}; this is {site}:{job.id}")
    if job.run_id:
        message = f"{name} was started by ongpu, as {job.run_id}"
        raise refuse("bad-option", message, f"give {job.run_id} in its place")
    return Foreign(agent, scheduler, scheduler.in_full(agent, job))


def listing(site: str | None, latest: int | None) -> tuple[list[Status], list[Finding]]:
    """Return the latest foreign jobs and every live one, oldest first, and the sites' failures."""

    def ask(agent: Connection) -> list[Status]:
        scheduler = schedulers.foreign_jobs(agent.site.scheduler)
        jobs = scheduler.listed(agent) if scheduler else []
        return [status_of(agent.site.name, job) for job in jobs if not job.run_id]

    answers, failures = lookup.on_each_site(ask, site)
    return lookup.latest_of([x for found in answers.values() for x in found], latest), [
        *failures.values()
    ]


def status_of(site: str, job: ForeignJob) -> Status:
    said = job.status
    state: State = "queued" if said.state == "queued" else "running"
    finding = said.finding
    if said.state == "ended" and said.cause == "cancel":
        state = "cancelled"
    elif said.state == "ended" and (said.cause or job.exit_code != 0):
        state, finding = "failed", _failure(job)
    elif said.state == "ended":
        state = "succeeded"
    return Status(
        id=f"{site}:{job.id}",
        site=site,
        state=state,
        exit_code=job.exit_code,
        scheduler_id=job.id,
        attempt=job.attempt,
        reason=finding.code if finding else None,
        detail=finding.message if finding else said.detail,
        findings=(finding,) if finding else (),
        name=job.name,
        command=job.command or None,
        request=job.request,
        node=job.node,
        submitted_at=job.submitted_at,
        expected_start=said.expected_start,
        obstacle=said.obstacle,
        elapsed_s=job.elapsed_s,
    )


def _failure(job: ForeignJob) -> Finding:
    """Return what the scheduler's record alone says of a failure."""
    cause, request, code = job.status.cause, job.request, job.exit_code
    if cause == "time-limit":
        limit = f" of {show_time(request.time_s)}" if request.time_s else ""
        return error(cause, f"it reached its time limit{limit}", "ask for a longer --time")
    if cause == "host-out-of-memory":
        had = f"its {show_memory(request.memory_mb)}" if request.memory_mb else "it had"
        return error(cause, f"it used more memory than {had}", "ask for more, as with --mem")
    if cause == "preempted":
        return error(cause, "the scheduler took its node for another job", "submit it again")
    if cause == "node-failure":
        return error(cause, "its node went down", "submit it again")
    if code is None:
        return error("never-started", "the scheduler failed it, and gives no exit status")
    if name := signal_name(code - 128, "linux"):
        return error("killed", f"it ended with {name} (status {code})")
    return error("script-error", f"the job exited with status {code}")
