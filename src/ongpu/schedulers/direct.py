"""A machine with no scheduler: the supervisor waits for free GPUs and locks them."""

import os
import shlex
import shutil
from collections import Counter
from collections.abc import Sequence

import msgspec

from ongpu.agent.gpu.visible import is_slice
from ongpu.agent.rpc import operations
from ongpu.agent.schema.documents import Started
from ongpu.model.findings import Finding, error, info, warning
from ongpu.model.inventory import Card, Inventory, Node, Partition, tally
from ongpu.model.job import Request
from ongpu.model.stack import Gpu
from ongpu.model.status import Allocation
from ongpu.model.units import counted, show_memory
from ongpu.schedulers.base import Cause, JobStatus, JobTrace, Placement, Submission, unused
from ongpu.sites import config
from ongpu.sites.config import LOCAL, Site
from ongpu.sites.connection import Answer, Connection

_FOR_SCHEDULERS = ("memory_mb", "partition", "account", "qos", "constraint", "options", "notify")
_SLOW_DRIVER_S = 10
_PERSISTENCE = "whoever has root there can keep it started, with `nvidia-smi -pm 1`"
_SILENT_DRIVER = f"see whether `nvidia-smi` answers there; {_PERSISTENCE}; or --gpus 0"


class Usage(msgspec.Struct):
    """The GPUs of a bare machine, and who is waiting for them."""

    cards: list[Card]
    driver: str | None
    problem: str | None
    seconds: float | None  # that the driver took to answer, if it did
    waiting: list[int]  # how many GPUs each waiting run wants
    condor: list[str]  # the HTCondor daemons that run here

    @classmethod
    def of(cls, agent: Connection) -> "Usage":
        usage = msgspec.convert(agent.call(operations.gpu_queue.usage), cls)
        usage.cards = usage.cards[: agent.site.slots]
        if "Not Found" in (usage.problem or ""):
            usage.problem = "no NVIDIA driver is installed"
        return usage

    @property
    def is_slow(self) -> bool:
        return (self.seconds or 0) > _SLOW_DRIVER_S

    @property
    def why_no_gpu(self) -> str:
        return self.problem or "none is visible"

    def slowness(self, host: str, site: str | None = None) -> Finding | None:
        if not self.is_slow:
            return None
        took = f"the GPUs' driver on {host} took {self.seconds:.0f} s to start"
        fix = None
        if site:
            fix = f"with sudo there: ongpu hosts setup {site}; or else {_PERSISTENCE}"
        return info("slow-driver", f"{took}, as it will for each job", fix)


class Direct:
    name: str | None = None
    late_files_s = 0
    enforces_time = False
    runs_helper_jobs = False
    starts_images = False
    needs_run_folders = False
    has_multi_node_sweeps = False
    waits_for_records = True

    def inventory(self, agent: Connection) -> Inventory:
        usage, machine = Usage.of(agent), agent.machine
        gpus = tally(card.as_gpus(usage.driver) for card in usage.cards)
        return Inventory((Partition("", (Node(machine.host, machine.cpus, gpus=gpus),)),))

    def waiting(self, agent: Connection) -> int | None:
        return len(Usage.of(agent).waiting)

    def place(self, agent: Connection, request: Request, stated: bool, force: bool) -> Placement:
        """Fit a request to this machine's GPUs. `stated` is whether the user gave --gpus."""
        usage, site = Usage.of(agent), agent.site
        findings = _refuse_if_managed(agent, usage)
        findings += unused(request, "there is no scheduler", *_FOR_SCHEDULERS)
        request, notes = _within_the_machine(request, stated, usage, site)
        findings += notes
        suitable = [card for card in usage.cards if card.as_gpus().suits(request)]
        whole = [card for card in suitable if not is_slice(card.uuid)]
        fitting = whole or suitable
        if suitable and not whole and request.gpus > 1:
            message = f"{_host_of(site)} has its GPUs in MIG slices, and a run can use only one"
            findings.append(error("impossible-request", message, "--gpus 1"))
        elif len(fitting) < request.gpus:
            findings.append(_too_few(_host_of(site), request, usage, len(fitting)))
        count = min(request.gpus, len(fitting))
        locks = {"count": count, "among": [card.uuid for card in fitting], "share": force}
        spare = sum(not card.obstacle for card in fitting) - sum(usage.waiting)
        obstacles = [card.obstacle for card in fitting if card.obstacle]
        if usage.waiting:
            obstacles.append(f"{counted(len(usage.waiting), 'run')} in line")
        busy = count > max(0, spare)
        if busy and request.nodes == 1 and len(fitting) >= request.gpus:
            findings.append(warning("site-busy", f"it waits for a GPU: {'; '.join(obstacles)}"))
        return Placement(
            request,
            tuple(findings),
            locks if usage.cards else None,
            tuple(Gpu(card.name, card.capability, usage.driver) for card in fitting),
            starts_in_s=None if busy else 0,
            obstacle="; ".join(obstacles) if busy else None,
            spare_gpus=spare,
        )

    def render(self, submission: Submission, site: Site) -> dict[str, str]:
        # Over ssh no profile has been read, and that is where CUDA's paths and proxies are set.
        script = "#!/bin/sh\n" + submission.body(in_a_login_shell=bool(site.ssh))
        if not submission.batch:
            return {"job.sh": script}
        *agent, _, folder = submission.supervisor
        words = shlex.join([*agent, "dispatch", folder, str(submission.batch.parallel)])
        comment = "# Starts member.sh for each job of the sweep, only so many at a time.\n"
        return {
            "job.sh": f"#!/bin/sh\n{submission.comment()}{comment}exec {words}\n",
            "member.sh": script,
        }

    def attach(self, started: Started, words: Sequence[str]) -> list[str]:
        return list(words)

    def submit_command(self, submission: Submission, folder: str) -> list[str] | None:
        return None

    def job_id(self, answer: Answer) -> str | None:
        return answer.out

    def refusal(self, answer: Answer, site: Site) -> Finding | None:
        return None

    def cluster(self, options: Sequence[str], answer: Answer | None) -> str | None:
        return None

    def poll(
        self, agent: Connection, jobs: Sequence[JobTrace], max_age: float
    ) -> dict[str, JobStatus] | None:
        statuses = {}
        for job in jobs:
            if job.is_alive and job.has_started:
                statuses[job.allocation.name] = JobStatus(None, "running")
            elif job.is_alive:
                statuses[job.allocation.name] = JobStatus(
                    None, "queued", job.waits_for, obstacle="busy" if job.waits_for_gpus else None
                )
        return statuses

    def history(self, agent: Connection, allocation: Allocation) -> Cause | None:
        return "node-failure"

    def recorded(self, job: JobTrace) -> JobStatus | None:
        return None

    def cancel(self, agent: Connection, allocation: Allocation) -> Finding | None:
        return None  # the supervisor looks for the mark in the run's folder


def _host_of(site: Site) -> str:
    return site.host or "this machine"


def _within_the_machine(
    request: Request, stated: bool, usage: Usage, site: Site
) -> tuple[Request, list[Finding]]:
    """Take out of a request what this machine cannot give at all, and say so."""
    cleared = {key: getattr(Request(), key) for key in _FOR_SCHEDULERS}
    request = msgspec.structs.replace(request, **cleared)
    findings = []
    # A machine whose driver is silent may well have GPUs, and other runs may be using them.
    driver_is_silent = bool(request.gpus) and usage.seconds is None
    if driver_is_silent:
        message = f"on {_host_of(site)}, {usage.why_no_gpu}"
        findings.append(error("gpu-hardware-fault", message, _SILENT_DRIVER))
        request = msgspec.structs.replace(request, gpus=0)
    if slowness := usage.slowness(_host_of(site), site.name):
        findings.append(slowness)
    if site.name == LOCAL and not (usage.cards or stated or driver_is_silent):
        message = f"no GPU here ({usage.why_no_gpu}); running on the CPU"
        findings.append(info("no-gpu-visible", message))
        request = msgspec.structs.replace(request, gpus=0)
    if site.name == LOCAL and request.nodes > 1:
        findings.append(error("impossible-request", "this machine is one node", "--nodes 1"))
        request = msgspec.structs.replace(request, nodes=1)
    return request, findings


def _too_few(host: str, request: Request, usage: Usage, fitting: int) -> Finding:
    cards = usage.cards
    if not cards:
        message = f"you asked for a GPU, and {host} has none: {usage.why_no_gpu}"
        return error("impossible-request", message, "--gpus 0 for the CPU, or --on SITE")
    if request.gpu_memory_mb:
        names = Counter(f"{card.name} of {show_memory(card.memory_mb or 0)}" for card in cards)
    else:
        names = Counter(card.name for card in cards)
    has = ", ".join(f"{count} {name}" for name, count in names.items())
    wanted = Request(request.gpus, request.gpu_type, gpu_memory_mb=request.gpu_memory_mb)
    kind = f"{request.gpu_type}:" if fitting and request.gpu_type else ""
    fix = f"--gpus {kind}{fitting or min(request.gpus, len(cards))}"
    if request.gpu_memory_mb and not fitting:
        fix += f" --gpu-memory {show_memory(max(card.memory_mb or 0 for card in cards))}"
    return error("impossible-request", f"you asked for {wanted}; {host} has {has}", fix)


def _refuse_if_managed(agent: Connection, usage: Usage) -> list[Finding]:
    """Refuse a direct run that would take a scheduler's GPUs, or put load on a login node."""
    site = agent.site
    over_ssh = f" --ssh {site.ssh}" if site.ssh else ""
    fix = f"ongpu site add pool{over_ssh}, once; then --on pool"
    if usage.condor and site.pool in config.names():
        fix = f"--on {site.pool}"
    if "condor_startd" in usage.condor:
        return [error("login-node", f"HTCondor hands out the GPUs of {agent.machine.host}", fix)]
    if usage.condor and not usage.cards:
        return [error("login-node", f"{agent.machine.host} is an HTCondor pool's submit host", fix)]
    if site.ssh or "SLURM_JOB_ID" in os.environ or not shutil.which("scontrol"):
        return []
    if "is UP" not in agent.ask("scontrol", "ping").out:
        return []
    message = "this is a cluster's login node: Slurm answers here, and you are in no allocation"
    return [error("login-node", message, fix)]
