"""Jobs that ongpu did not start. They are only read."""

import re
from collections.abc import Sequence
from typing import Protocol

import msgspec

from ongpu.agent.base.removal import RUN_ID
from ongpu.model.findings import Finding
from ongpu.model.job import Request
from ongpu.schedulers.base import JobStatus
from ongpu.sites.connection import Connection

RECENT_DAYS = 7  # of ended jobs that are listed
SAMPLED_S = 6


class Accounted(msgspec.Struct, frozen=True):
    """What a scheduler has counted of a job's use. None is unknown."""

    cpu_s: float | None = None
    peak_memory_mb: float | None = None  # of its largest task
    gpu_utilization: float | None = None  # percent
    gpu_memory_mb: float | None = None


class ForeignJob(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    name: str
    status: JobStatus
    exit_code: int | None = None  # as a shell reports it
    request: Request
    folder: str
    command: tuple[str, ...] = ()
    node: str | None = None
    attempt: int = 1
    submitted_at: float | None = None
    elapsed_s: float | None = None
    logs: tuple[str, ...] = ()  # stdout's path, and stderr's if that is another file
    own_id: str = ""  # the id that the scheduler's programs take, where that differs
    used: Accounted = Accounted()

    @property
    def kept_logs(self) -> list[str]:
        return [path for path in self.logs if path != "/dev/null"]

    @property
    def run_id(self) -> str | None:
        """The run that this job belongs to, if ongpu has started it after all."""
        match = re.search(rf"/runs/({RUN_ID})/?$", self.folder)
        return match[1] if match else None


class ShowsForeignJobs(Protocol):
    """A scheduler that tells of any of the user's jobs."""

    cancel_program: str

    def listed(self, agent: Connection) -> list[ForeignJob]:
        """Return the user's live jobs, and those that have ended lately."""

    def named(self, agent: Connection, job_id: str) -> list[ForeignJob]:
        """Return the user's job, or each task of an array."""

    def in_full(self, agent: Connection, job: ForeignJob) -> ForeignJob:
        """Add the paths of the job's logs, and what it has used."""

    def never_starts(self, agent: Connection, job: ForeignJob) -> Finding | None:
        """Return why a waiting job fits no node, if only the scheduler can tell."""

    def logs_on_the_node(self, job: ForeignJob) -> Sequence[Sequence[str]]:
        """Return the commands that print a running job's logs, if those are not on the site yet."""

    def observing(self, agent: Connection, job: ForeignJob) -> list[str]:
        """Return the command that runs the agent's `observe` on each of a running job's nodes."""
