"""HTCondor: build its commands and read its answers."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from ongpu.agent.base.debug import ignoring
from ongpu.agent.rpc import operations
from ongpu.agent.schema.documents import Started
from ongpu.model.findings import Finding, error, refuse, warning
from ongpu.model.inventory import Inventory, Node
from ongpu.model.job import Request
from ongpu.model.stack import Gpu
from ongpu.model.status import Allocation
from ongpu.model.units import Invalid, parse_size, parse_time, show_time
from ongpu.schedulers.base import Cause, JobStatus, JobTrace, Placement, Submission, Trial, unused
from ongpu.schedulers.direct import Usage
from ongpu.schedulers.htcondor import condor_status, event_log, submit_file
from ongpu.sites import remembered
from ongpu.sites.config import Site
from ongpu.sites.connection import Answer, Connection

_NO_ANSWER = r"Failed to connect|Can't find address|timed? ?out|Failed to commit"


class HTCondor:
    name: str | None = "htcondor"
    late_files_s = 90
    enforces_time = False
    runs_helper_jobs = False
    starts_images = True
    needs_run_folders = True
    has_multi_node_sweeps = False
    waits_for_records = True
    submit_program = "condor_submit"
    default_variables: Mapping[str, str] = {}

    def detect(self, agent: Connection) -> Inventory | None:
        has_schedd = "condor_schedd" in Usage.of(agent).condor
        if not has_schedd and agent.ask("condor_q", "-totals").status != 0:
            return None
        return self.inventory(agent)

    def inventory(self, agent: Connection) -> Inventory:
        answers = [agent.ask(*query) for query in condor_status.QUERIES]
        if any(answer.status != 0 for answer in answers):
            message = f"HTCondor on {agent.site.name} does not answer"
            evidence = answers[0].err.splitlines()[:2]
            raise refuse("scheduler-unreachable", message, "try again later", evidence)
        slots = [slot for answer in answers for slot in condor_status.ads(answer.out)]
        inventory = condor_status.parse(slots, agent.ask(*condor_status.DOMAINS).out)
        flocks = agent.ask("condor_config_val", "FLOCK_TO").out.strip()
        inventory = msgspec.structs.replace(
            inventory, rewrites=bool(flocks) and "Not defined" not in flocks
        )
        remembered.keep_inventory(agent.site, inventory)
        return inventory

    def waiting(self, agent: Connection) -> int | None:
        wants_gpus = "JobStatus == 1 && RequestGPUs > 0"
        answer = agent.ask("condor_q", "-allusers", "-constraint", wants_gpus, "-af", "ClusterId")
        return len(re.findall(r"(?m)^\d+$", answer.out)) if answer.status == 0 else None

    def translate(self, request: Request, site: Site) -> tuple[Request, list[Finding]]:
        findings = unused(request, "HTCondor has no such thing", "partition", "qos")
        for raw in request.options:
            if not re.fullmatch(r"\+?[\w.]+ *=.*", raw):
                message = f"--option {raw} is not a line of a submit file"
                findings.append(error("bad-option", message, "write it like 'key = value'"))
            elif raw.partition("=")[0].strip().lower() in submit_file.OURS:
                message = f"--option {raw}: ongpu sets that itself"
                findings.append(error("bad-option", message, "for requirements, use --constraint"))
        if _leaves_the_architecture_open(request.constraint or ""):
            message = "--constraint allows several architectures, and a run's software is for one"
            fix = 'name one, as in Arch == "X86_64", and join the rest to it with &&'
            findings.append(error("bad-option", message, fix))
        if (limit := _longest_time_class(site)) and (request.time_s or 0) > limit:
            message = f"the longest {site.time_attribute} on {site.name} is {show_time(limit)}"
            findings.append(error("impossible-request", message, f"--time {show_time(limit)}"))
        return msgspec.structs.replace(request, partition=None, qos=None), findings

    def dry_run(self, agent: Connection, request: Request, nodes: Sequence[Node]) -> Trial:
        if nodes and (wanted := _slot_conditions(request)):
            whole = ("-constraint", condor_status.WHOLE)
            answer = agent.ask(
                "condor_status", *whole, "-af", "Machine", f"({' && '.join(wanted.values())})"
            )
            rows = [line.split() for line in answer.out.splitlines()]
            meets = {row[-1] for row in rows if row and row[0] in {node.name for node in nodes}}
            message = f"no slot that has the rest of what you ask for meets {' and '.join(wanted)}"
            if meets == {"false"}:
                return Trial(
                    refusal=error(
                        "impossible-request", message, "change or leave out that condition"
                    )
                )
            if meets and "true" not in meets:  # undefined: a typo, or an attribute of the job
                fix = "check the attributes' spelling with condor_status -long"
                return Trial(
                    doubt=warning("impossible-request", f"it may wait for ever: {message}", fix)
                )
        free_gpus = (
            sum(kind.free or 0 for kind in node.gpus if kind.suits(request)) for node in nodes
        )
        free = any(count >= request.gpus for count in free_gpus)
        return Trial(starts_in_s=0 if free else None, is_full=bool(nodes) and not free)

    def maintenance(
        self, agent: Connection, request: Request, nodes: Sequence[Node]
    ) -> Finding | None:
        return None

    def in_use(self, agent: Connection) -> tuple[int, int] | None:
        return None

    def queued(self, agent: Connection) -> int:
        return len(agent.ask("condor_q", "-af", "ClusterId").out.split())

    def completed(self, placed: Placement, inventory: Inventory, site: Site) -> Placement:
        nodes = inventory.partitions[0].nodes
        kinds = [kind for node in nodes for kind in node.gpus if kind.suits(placed.request)]
        cards = (Gpu(kind.type or "GPU", kind.capability, kind.driver, kind.cuda) for kind in kinds)
        runtimes = {name for node in placed.nodes or nodes for name in node.features}
        runtimes.discard(condor_status.DEDICATED)
        if placed.request.nodes > 1 and "docker" in runtimes:  # the parallel universe cannot use it
            runtimes.remove("docker")
            runtimes.add("Docker, which HTCondor uses only with --nodes 1")
        shares_files = inventory.shares_files if site.shared_files is None else site.shared_files
        return replace(
            placed,
            findings=(*_undedicated(placed, site), *placed.findings),
            nodes=(),
            machines=0 if inventory.rewrites else _machines(placed),  # it may flock to others
            cards=tuple(dict.fromkeys(cards)),
            is_spooled=not shares_files,
            runtimes=frozenset(runtimes),
        )

    def architecture_in(self, request: Request) -> str | None:
        named = re.findall(r'(?i)\bArch *=[=?]=? *"(\w+)"', request.constraint or "")
        return str(named[0]).lower() if len(named) == 1 else None

    def with_architecture(self, request: Request, architecture: str) -> Request:
        if re.search(r"(?i)\bArch\b", request.constraint or ""):
            return request
        constraint = f'TARGET.Arch == "{architecture}"'
        if request.constraint:
            constraint = f"({request.constraint}) && {constraint}"
        return msgspec.structs.replace(request, constraint=constraint)

    def render(self, submission: Submission, site: Site) -> dict[str, str]:
        return submit_file.scripts(submission, site)

    def attach(self, started: Started, words: Sequence[str]) -> list[str]:
        job = started["job"]
        if started.get("is_parallel"):
            job += ".0.0"
        elif process := started.get("process"):
            job += f".{process}"
        return ["condor_ssh_to_job", job, f"exec {shlex.join(words)}"]

    def submit_command(self, submission: Submission, folder: str) -> list[str] | None:
        if submission.after:
            return ["sh", "-c", "condor_submit gate.sub >&2 && exec condor_submit -terse job.sub"]
        return ["condor_submit", "-terse", "job.sub"]

    def job_id(self, answer: Answer) -> str | None:
        ids = re.findall(r"^(\d+)\.0 - \d+\.\d+\s*$", answer.out, re.M)
        return ids[-1] if ids and answer.status == 0 else None

    def refusal(self, answer: Answer, site: Site) -> Finding | None:
        output = f"{answer.out}\n{answer.err}"
        if answer.status in (0, None) or re.search(_NO_ANSWER, output, re.I):
            return None
        lines = [line.strip() for line in output.splitlines() if line.strip()][-5:]
        return error("submit-failed", "HTCondor refused the job", "--dry-run shows the file", lines)

    def cluster(self, options: Sequence[str], answer: Answer | None) -> str | None:
        return None

    def poll(
        self, agent: Connection, jobs: Sequence[JobTrace], max_age: float
    ) -> dict[str, JobStatus] | None:
        statuses: dict[str, JobStatus] = {}
        unmade = []  # under --max-parallel, a sweep's jobs are made only as others end
        for job in jobs:
            if status := self.recorded(job):
                statuses[job.allocation.name] = status
            elif job.allocation.task is not None:
                unmade.append(job)
        if not unmade:
            return statuses
        after = max(job.submitted_at for job in unmade)
        query = ["condor_q", "-factory", "-af", "JobBatchName"]
        answer = agent.call(
            operations.programs.ask_shared, argv=query, max_age=max_age, after=after
        )
        if answer["status"] != 0:
            return None
        live_sweeps = answer["out"].split()
        for job in unmade:
            if job.allocation.tag in live_sweeps:
                statuses[job.allocation.name] = JobStatus(None, "queued", "waiting for its turn")
        return statuses

    def history(self, agent: Connection, allocation: Allocation) -> Cause | None:
        return None

    def recorded(self, job: JobTrace) -> JobStatus | None:
        return event_log.parse(job.events, job.restarts)

    def cancel(self, agent: Connection, allocation: Allocation) -> Finding | None:
        name = allocation.name
        which = f'regexp("^{name}(_[0-9]+)?$", JobBatchName)'
        if allocation.task is not None:
            which += f' || (JobBatchName == "{allocation.tag}" && ProcId == {allocation.task})'
        if allocation.is_array and allocation.id:  # only this stops it from making more jobs
            answer = agent.ask("condor_rm", allocation.id)
        else:
            answer = agent.ask("condor_rm", "-constraint", which)
        if answer.status == 0 or "Couldn't find" in answer.err + answer.out:
            return None
        message = f"HTCondor did not take the cancellation; `ongpu status {name}` tries again"
        return warning("scheduler-unreachable", message, None, answer.err.splitlines()[-2:])


def _machines(placed: Placement) -> int:
    is_alone = placed.request.nodes == 1
    able = (node for node in placed.nodes if is_alone or condor_status.DEDICATED in node.features)
    return len({node.name for node in able})


def _undedicated(placed: Placement, site: Site) -> list[Finding]:
    """Refuse a job of several nodes if too few slots have the dedicated scheduler."""
    nodes = placed.request.nodes
    able = sum(condor_status.DEDICATED in node.features for node in placed.nodes)
    if nodes == 1 or able >= nodes:
        return []
    has = f"only {able} of the slots that fit have it" if able else f"{site.name} has none"
    message = f"several nodes need HTCondor's dedicated scheduler, and {has}"
    fix = f"--nodes {max(1, able)}; or ask the pool's administrator to set DedicatedScheduler"
    return [error("impossible-request", message, fix)]


def _leaves_the_architecture_open(constraint: str) -> bool:
    """Return whether a constraint mentions `Arch`, and does not pin it to one value.

    HTCondor asks for the submit host's architecture only as long as a job never mentions `Arch`.
    """
    # Each test for one architecture becomes an @, and all other quoted text goes.
    rest = re.sub(r'(?i)\b(target\.)?arch *=[=?]?= *"\w+"', "@", constraint)
    rest = re.sub(r'"[^"]*"', "", rest)
    if re.search(r"(?i)\barch\b", rest):
        return True
    without_a_test = re.compile(r"\([^()@]*\)")
    while without_a_test.search(rest):
        rest = without_a_test.sub("", rest)
    return rest.count("@") > 1 or ("@" in rest and bool(re.search(r"\|\||! *\(|\? ", rest)))


def _slot_conditions(request: Request) -> dict[str, str]:
    """Map each condition that the user wrote to the same condition on a slot's own ad."""
    raw = {key.lower(): value for key, value in submit_file.raw_options(request).items()}
    conditions = {}
    if request.constraint:
        conditions[request.constraint] = re.sub(r"(?i)\btarget\.", "", f"({request.constraint})")
    if gpus := raw.get("require_gpus"):  # a slot has what its GPUs share under a prefix
        known = r"(?i)\b(?=(Capability|DeviceName|DriverVersion|GlobalMemoryMb)\b)"
        conditions[gpus] = re.sub(known, "GPUs_", f"({gpus})")
    with ignoring(Invalid):
        disk = raw.get("request_disk", "")
        conditions[f"request_disk = {disk}"] = f"TotalSlotDisk >= {parse_size(disk) * 1024}"
    return conditions


def _longest_time_class(site: Site) -> int | None:
    return max(map(parse_time, site.time_classes.values()), default=None)
