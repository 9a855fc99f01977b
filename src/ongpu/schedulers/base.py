"""The protocols that a scheduler meets, and the values that go to and from it."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import msgspec

from ongpu.agent.base.encoding import Json
from ongpu.agent.host import profiles
from ongpu.agent.schema.documents import Inside, Started
from ongpu.model.findings import Finding, warning
from ongpu.model.inventory import Inventory, Node
from ongpu.model.job import Request
from ongpu.model.limits import Limit
from ongpu.model.sbatch.terms import Terms
from ongpu.model.stack import Gpu
from ongpu.model.status import Allocation, Obstacle
from ongpu.model.text import printable
from ongpu.sites.config import Site
from ongpu.sites.connection import Answer, Connection

# Why a job was cut short.
Cause = Literal["cancel", "time-limit", "preempted", "node-failure", "host-out-of-memory"]


@dataclass(frozen=True)
class Placement:
    """A request in the form in which a site will get it, with what is known of where it may run."""

    request: Request
    findings: tuple[Finding, ...] = ()
    gpu_locks: Json | None = None  # for the supervisor, where no scheduler hands out GPUs
    cards: tuple[Gpu, ...] = ()  # that the job could get, if the site shows them
    nodes: tuple[Node, ...] = ()  # that the job could get, if the site shows no cards
    is_spooled: bool = False  # the nodes do not see the site's root, so files are sent along
    runtimes: frozenset[str] = frozenset()  # which of docker, singularity and sif they have
    starts_in_s: float | None = None
    obstacle: str | None = None  # why the job cannot start now
    spare_gpus: int = 0  # on a bare machine: free, and not waited for
    limits: tuple[Limit, ...] = ()
    array_size: int | None = None
    machines: int = 0  # how many fit the job, where its nodes cannot ask that; 0 if unknown
    inside: Inside | None = None  # if the run is a guest in a shell's allocation


class Batch(msgspec.Struct, frozen=True):
    """The jobs of a sweep, which are submitted together."""

    count: int
    parallel: int | None
    size: int  # the most jobs in one array
    pack: int = 1  # the most runs in one job

    @property
    def parts(self) -> list[range]:
        return [range(n, min(n + self.size, self.count)) for n in range(0, self.count, self.size)]


class Submission(msgspec.Struct, frozen=True):
    """All that a scheduler needs to write a run's job script."""

    run_id: str
    folder: str
    request: Request
    command: Sequence[str]
    supervisor: Sequence[str]
    after: Sequence[str] = ()  # jobs that must succeed first
    retries: int = 0
    batch: Batch | None = None
    cards: Sequence[Gpu] = ()
    is_spooled: bool = False
    environments: Sequence[str] = ()  # their keys, for a spooled job
    data: Sequence[str] = ()  # the keys of the staged inputs, for a spooled job
    image: str | None = None  # for the scheduler to start
    only_docker: bool = False
    takes_turns: bool = False  # the jobs of `after` need only end, and need not succeed
    replaces_its_shell: bool = False  # the user's profile starts another shell
    script: Terms | None = None  # if the command is the user's own job script
    machines: int = 0  # as in its placement

    @property
    def first_line(self) -> str:
        """Ask for a login shell, or `module` would be missing. See `body` for the other case."""
        return "#!/bin/bash\n" if self.replaces_its_shell else "#!/bin/bash -l\n"

    def comment(self) -> str:
        return f"# Runs: {printable(shlex.join(self.command))}".rstrip("\\") + "\n"

    def body(self, number: str = '"$1"', in_a_login_shell: bool = False) -> str:
        """Return the end of a job script. `number` is shell code for a sweep job's number."""
        words = [*self.supervisor]
        if self.replaces_its_shell or in_a_login_shell:
            words = [*profiles.login_shell('exec "$@"', self.replaces_its_shell), "bash", *words]
        if self.batch and self.batch.pack > 1:
            comment = (
                f"# Each job starts ongpu's supervisor for up to {self.batch.pack} runs at once.\n"
            )
            return f"{self.comment()}{comment}exec {shlex.join(words)} {number}\n"
        suffix = f"_{number}" if self.batch else ""
        return self.comment() + (
            "# ongpu's supervisor copies the code to work/, runs start.sh and records the result.\n"
            f"exec {shlex.join(words)}{suffix}\n"
        )


class JobTrace(msgspec.Struct, frozen=True):
    """An allocation, with what its job has left on the site's disk."""

    allocation: Allocation
    submitted_at: float = 0
    restarts: int = 0  # how many the job is allowed
    log: str = ""  # the end of what the scheduler has written to the job's own output
    events: str = ""  # the scheduler's event log, if it keeps one there
    # Where there is no scheduler, the supervisor is the job.
    is_alive: bool = False
    has_started: bool = False
    waits_for: str | None = None
    waits_for_gpus: bool = False


class JobStatus(msgspec.Struct, frozen=True):
    """What a scheduler says of one job."""

    id: str | None
    state: Literal["queued", "running", "ended"]
    detail: str | None = None
    expected_start: float | None = None
    obstacle: Obstacle | None = None
    cause: Cause | None = None
    finding: Finding | None = None  # the scheduler's own account of why the job ended
    certain: bool = False  # all of the job's files are back on the submit host
    provisional: bool = False  # the scheduler's next event may correct the cause


def unused(request: Request, why: str, *keys: str) -> list[Finding]:
    """Warn that these fields of the request have no effect, if any of them is set."""
    given = [key.removesuffix("_mb") for key in keys if getattr(request, key)]
    if not given:
        return []
    return [warning("no-effect", f"{why}, so this has no effect: {', '.join(given)}")]


class Scheduler(Protocol):
    """What every way of getting GPUs provides, a bare machine included."""

    name: str | None  # as in a site's settings, and in the agent's `runtimes`
    late_files_s: int  # how long another node's last writes may take to show
    enforces_time: bool
    runs_helper_jobs: bool  # such as a build, which another job then waits for
    starts_images: bool
    needs_run_folders: bool  # all of a sweep's runs must have their folders when it is submitted
    has_multi_node_sweeps: bool
    waits_for_records: bool  # `--after` watches the runs' records, and not their jobs

    def inventory(self, agent: Connection) -> Inventory: ...

    def waiting(self, agent: Connection) -> int | None:
        """Count the jobs of all users that wait for GPUs."""

    def render(self, submission: Submission, site: Site) -> dict[str, str]:
        """Return the run's scripts by name. The first is the one to show a help desk."""

    def attach(self, started: Started, words: Sequence[str]) -> list[str]:
        """Return the command that runs `words` on a running job's first node, with our streams."""

    def submit_command(self, submission: Submission, folder: str) -> list[str] | None:
        """Return the command that submits the job, or None if the agent starts it directly."""

    def job_id(self, answer: Answer) -> str | None:
        """Read the job's id from the answer to `submit_command`."""

    def refusal(self, answer: Answer, site: Site) -> Finding | None:
        """Return why a submission failed, or None if it may have gone through all the same."""

    def cluster(self, options: Sequence[str], answer: Answer | None) -> str | None:
        """Return the cluster that a job went to, if that is not the site's own."""

    def poll(
        self, agent: Connection, jobs: Sequence[JobTrace], max_age: float
    ) -> dict[str, JobStatus] | None:
        """Return the jobs' states by allocation name, or None if the scheduler does not answer.

        All jobs are covered by one query.
        """

    def history(self, agent: Connection, allocation: Allocation) -> Cause | None:
        """Ask what became of a job that `poll` does not show any more."""

    def recorded(self, job: JobTrace) -> JobStatus | None:
        """Read what the scheduler itself has written about the job to the site's disk."""

    def cancel(self, agent: Connection, allocation: Allocation) -> Finding | None:
        """Cancel the job. Return a warning if the scheduler could not be told."""


@runtime_checkable
class SplitsArrays(Protocol):
    """A scheduler whose arrays have a largest size, so that a sweep may need several."""

    def submit_part(self, submission: Submission, part: range, after: str) -> list[str]:
        """Return the command that submits a further array. `after` is the previous array's id."""

    def log_of(self, submission: Submission, number: int) -> str:
        """Return the name of the scheduler's log of one job, in the sweep's folder."""

    def array_of(self, job_id: str) -> str:
        """Return the id of the array that a job belongs to, or the job's own id if it has none."""


@runtime_checkable
class NamesNodes(Protocol):
    """A scheduler whose raw options can choose nodes by name, or exclude them."""

    def possible_nodes(self, request: Request, inventory: Inventory) -> list[Node]:
        """Return all the nodes that the scheduler could choose, or none if they are not known."""

    def named_nodes(self, options: Sequence[str]) -> tuple[set[str], set[str]]:
        """Return the names of the nodes that the options choose, and of those that they exclude."""

    def option_to_choose(self, name: str) -> str: ...

    def option_to_exclude(self, names: Sequence[str], options: Sequence[str] = ()) -> str:
        """Return an option that excludes these nodes, and those that `options` exclude."""


@runtime_checkable
class NamesArchitectures(Protocol):
    """A scheduler that keeps a job to the submit host's architecture, unless it names another."""

    def architecture_in(self, request: Request) -> str | None:
        """Return the architecture that the request names, if it names exactly one."""

    def with_architecture(self, request: Request, architecture: str) -> Request:
        """Make the request ask for an architecture, unless the user's own constraint does so."""


@dataclass(frozen=True)
class Trial:
    """What a scheduler says of a request that is not submitted."""

    answered: bool = False
    refusal: Finding | None = None
    starts_in_s: float | None = None
    is_full: bool = False
    doubt: Finding | None = None  # a warning that the job may never start
    cpus: int | None = None  # that the job would get, on all its nodes together
    nodes: int | None = None
    partition: str | None = None
    # What the refusal is about:
    partition_is_unknown: bool = False
    partition_is_for_other_groups: bool = False
    too_many_jobs: bool = False
    fix_is_a_site_setting: bool = False


@runtime_checkable
class RunsJobScripts(Protocol):
    """A scheduler that reads the `#SBATCH` lines of a user's own script.

    It gets them in `Submission.script`. The agent adds the script's path to the submit command.
    """

    def try_script(self, agent: Connection, terms: Terms) -> Trial: ...

    def folders_in_use(self, agent: Connection) -> dict[str, str] | None:
        """Return the working folder of each live job of the user, or None without an answer."""


class Queue(Scheduler, Protocol):
    """A real scheduler, with which a request is checked before it is submitted."""

    submit_program: str  # by which `site add` recognises the scheduler
    default_variables: Mapping[str, str]  # a login shell's variables, and the resource each sets

    def detect(self, agent: Connection) -> Inventory | None:
        """Return a new site's inventory, or None if the programs there belong to no cluster."""

    def translate(self, request: Request, site: Site) -> tuple[Request, list[Finding]]:
        """Return the request in the site's terms, and findings on what has no meaning there."""

    def dry_run(self, agent: Connection, request: Request, nodes: Sequence[Node]) -> Trial: ...

    def maintenance(
        self, agent: Connection, request: Request, nodes: Sequence[Node]
    ) -> Finding | None:
        """Warn if maintenance leaves too few of the nodes, and begins before the job could end."""

    def in_use(self, agent: Connection) -> tuple[int, int] | None:
        """Count this user's running jobs, and their GPUs."""

    def queued(self, agent: Connection) -> int:
        """Count this user's jobs, waiting or running."""

    def completed(self, placed: Placement, inventory: Inventory, site: Site) -> Placement:
        """Add to a placement what only this scheduler knows."""
