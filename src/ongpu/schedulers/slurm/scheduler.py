"""Slurm: build its commands and read its answers."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from ongpu.agent.rpc import operations
from ongpu.agent.runtime.slurm_steps import expand
from ongpu.agent.schema.documents import Started
from ongpu.model.findings import Error, Finding, error, refuse, warning
from ongpu.model.inventory import Inventory, Node
from ongpu.model.job import Request
from ongpu.model.limits import Limit
from ongpu.model.sbatch.terms import Terms
from ongpu.model.status import Allocation
from ongpu.model.units import show_roughly, show_time
from ongpu.schedulers.base import (
    Cause,
    JobStatus,
    JobTrace,
    Placement,
    Submission,
    Trial,
    unused,
)
from ongpu.schedulers.slurm import (
    associations,
    job_script,
    own_script,
    refusals,
    sbatch_options,
    sinfo,
    squeue,
)
from ongpu.sites import remembered
from ongpu.sites.config import Site
from ongpu.sites.connection import Answer, Connection

# The wording changes between versions, and the more telling lines come first here.
_LOGGED: tuple[tuple[str, Cause], ...] = (
    (r"DUE TO TIME LIMIT", "time-limit"),
    (r"DUE TO (PREEMPTION|JOB REQUEUE)", "preempted"),
    (r"DUE TO NODE FAILURE", "node-failure"),
    (r"oom[-_]kill|exceeded (\w+ )?memory limit", "host-out-of-memory"),
    (r"JOB \S+ (ON \S+ )?CANCELLED AT", "cancel"),  # and not a step, which we may have ended
)
_REWRITERS = ("JobSubmitPlugins", "CliFilterPlugins")


class Slurm:
    name: str | None = "slurm"
    late_files_s = 90
    enforces_time = True
    runs_helper_jobs = True
    starts_images = False
    needs_run_folders = False
    has_multi_node_sweeps = True
    waits_for_records = False
    submit_program = "sbatch"
    default_variables: Mapping[str, str] = {
        "SBATCH_ACCOUNT": "account",
        "SBATCH_QOS": "qos",
        "SBATCH_PARTITION": "partition",
    }

    def detect(self, agent: Connection) -> Inventory | None:
        try:
            return self.inventory(agent)
        except Error as problem:
            if "configuration source" in " ".join(problem.findings[0].evidence):  # no slurm.conf
                return None
            raise

    def inventory(self, agent: Connection) -> Inventory:
        nodes = agent.ask(*sinfo.SINFO)
        is_hidden = "Access/permission denied" in nodes.err  # by PrivateData
        if nodes.status != 0 and not is_hidden:
            message = f"Slurm on {agent.site.name} does not answer"
            evidence = nodes.err.splitlines()[-3:]
            raise refuse("scheduler-unreachable", message, "try again later", evidence)
        config = dict(
            re.findall(r"(?m)^(\w+) *= *(.*)", agent.ask("scontrol", "show", "config").out)
        )
        partitions = sinfo.parse(
            nodes.out,
            agent.ask(*sinfo.SCONTROL).out,
            config,
            agent.ask(*sinfo.NODES).out,
        )
        names = {node.name for part in partitions for node in part.nodes if node.gpus}
        inventory = Inventory(
            sinfo.with_memory(
                partitions, agent.call(operations.survey.nodes_seen, names=sorted(names))
            ),
            rights=associations.read(agent, config),
            rewrites=any(config.get(key, "(null)") != "(null)" for key in _REWRITERS),
            array_size=_array_size(config),
            most_jobs=int(config.get("MaxJobCount", 0)) or None,
            hides_nodes=is_hidden,
            hides_jobs="jobs" in config.get("PrivateData", ""),
        )
        remembered.keep_inventory(agent.site, inventory)
        return inventory

    def translate(self, request: Request, site: Site) -> tuple[Request, list[Finding]]:
        findings = list(sbatch_options.faults(request.options))
        if not site.name_memory:
            findings += unused(
                request, f"{site.name} does not let a job ask for memory", "memory_mb"
            )
            request = msgspec.structs.replace(request, memory_mb=None)
        if site.gpu_request == "queue" and request.gpus and not request.partition:
            message = f"on {site.name} the partition decides the GPUs, and no partition is named"
            fix = f"--partition NAME, or once: ongpu site set {site.name} partition=NAME"
            findings.append(error("bad-account-or-partition", message, fix))
        usual = site.constraints.get("gpu" if request.gpus else "cpu")
        return msgspec.structs.replace(request, constraint=request.constraint or usual), findings

    def dry_run(self, agent: Connection, request: Request, nodes: Sequence[Node]) -> Trial:
        submission = Submission("ongpu-check", agent.path(), request, (), ("true",))
        script = self.render(submission, agent.site)["job.sh"]
        return self._trial(agent, script)

    def try_script(self, agent: Connection, terms: Terms) -> Trial:
        overrides = (directive.word for directive in terms.overrides)
        return self._trial(agent, f"#!/bin/bash\n{own_script.head(terms)}true\n", *overrides)

    def _trial(self, agent: Connection, script: str, *options: str) -> Trial:
        argv = ["sbatch", "--test-only", *options]
        reply = agent.call(operations.programs.ask_with_file, argv=argv, text=script)
        answer = msgspec.convert(reply, Answer)
        if re.search(r"Required node not available|nodes are busy", answer.err):
            return Trial(answered=True, is_full=True)
        start = re.search(r"to start at (\d{9,})", answer.err + answer.out)
        cpus = re.search(r"using (\d+) processors", answer.err + answer.out)
        place = re.search(r" on nodes (\S+) in partition (\S+)", answer.err + answer.out)
        return replace(
            refusals.of_a_trial(answer, agent.site),
            answered=answer.status == 0,
            starts_in_s=max(0, int(start[1]) - answer.asked_at) if start else None,
            cpus=int(cpus[1]) if cpus else None,
            nodes=len(set(expand(place[1]))) if place else None,
            partition=place[2] if place else None,
        )

    def possible_nodes(self, request: Request, inventory: Inventory) -> list[Node]:
        if sbatch_options.values_of(request.options, *sbatch_options.OF_A_CLUSTER):
            return []
        known = {partition.name: partition.nodes for partition in inventory.partitions}
        in_options = sbatch_options.values_of(request.options, "--partition", "-p")
        stated = in_options[-1] if in_options else request.partition
        names = stated.split(",") if stated else list(known)
        if not all(name in known for name in names):
            return []
        return [node for name in names for node in known[name] if node.gpus or not request.gpus]

    def named_nodes(self, options: Sequence[str]) -> tuple[set[str], set[str]]:
        chosen = sbatch_options.node_names(options, *sbatch_options.NODELIST)
        return chosen, sbatch_options.node_names(options, *sbatch_options.EXCLUDE)

    def option_to_choose(self, name: str) -> str:
        return f"--nodelist={name}"

    def option_to_exclude(self, names: Sequence[str], options: Sequence[str] = ()) -> str:
        earlier = sbatch_options.host_lists(options, *sbatch_options.EXCLUDE)
        return f"--exclude={','.join([*earlier, *names])}"  # only the last --exclude counts

    def maintenance(
        self, agent: Connection, request: Request, nodes: Sequence[Node]
    ) -> Finding | None:
        answer = agent.ask("scontrol", "--oneliner", "show", "reservation")
        rows = map(sinfo.settings_of, answer.out.splitlines())
        windows = sorted(
            (
                int(row["StartTime"]) - answer.asked_at,
                int(row["EndTime"]) - answer.asked_at,
                row["Nodes"],
                row["Flags"],
            )
            for row in rows
            if "MAINT" in row.get("Flags", "")
        )
        left = {node.name for node in nodes}
        ends: list[float] = []
        for start, end, listed, flags in windows:
            if end <= 0 or start >= (request.time_s or math.inf):
                continue
            taken = left & set(agent.ask("scontrol", "show", "hostnames", listed).out.split())
            if not (taken or "ALL_NODES" in flags):
                continue
            left, ends = left - taken, [*ends, end]
            if len(left) < request.nodes:
                wait = show_roughly(end if "ALL_NODES" in flags else min(ends))
                message = f"it would run into maintenance, and waits {wait} for its end"
                sooner = f"--time {show_time(max(0, start - 60) // 60 * 60)} could start now"
                return warning("site-busy", message, sooner if start > 180 else None)
        return None

    def in_use(self, agent: Connection) -> tuple[int, int] | None:
        answer = agent.ask(
            "squeue", "--me", "--states=RUNNING", "--noheader", "--Format=tres-alloc:|"
        )
        gpus = sum(map(int, re.findall(r"gres/gpu=(\d+)", answer.out)))
        return (answer.out.count("|"), gpus) if answer.status == 0 else None

    def folders_in_use(self, agent: Connection) -> dict[str, str] | None:
        live = "--states=PENDING,CONFIGURING,RUNNING,SUSPENDED"
        answer = agent.ask("squeue", "--me", "--noheader", live, "--format=%F|%Z")
        rows = (line.partition("|") for line in answer.out.splitlines())
        return {job: folder for job, _, folder in rows} if answer.status == 0 else None

    def queued(self, agent: Connection) -> int:
        return len(agent.ask("squeue", "--me", "--array", "--noheader", "--format=%i").out.split())

    def completed(self, placed: Placement, inventory: Inventory, site: Site) -> Placement:
        limits = list(placed.limits)
        if most := inventory.most_jobs:
            limits.append(Limit("the cluster's MaxJobCount", "group", "queued", most))
        return replace(placed, array_size=inventory.array_size, limits=tuple(limits))

    def waiting(self, agent: Connection) -> int | None:
        asked = "--Format=tres-alloc:|,tres-per-node:|,tres-per-job:|"
        answer = agent.ask("squeue", "--all", "--states=PENDING", "--noheader", asked)
        if answer.status != 0:
            return None
        return sum("gpu" in line for line in answer.out.splitlines())

    def render(self, submission: Submission, site: Site) -> dict[str, str]:
        if submission.script:
            return {"job.sh": own_script.render(submission, submission.script)}
        return {"job.sh": job_script.render(submission, site)}

    def attach(self, started: Started, words: Sequence[str]) -> list[str]:
        job, node = started["slurm"]
        return [
            *("srun", f"--jobid={job}", f"--nodelist={node}", "--overlap"),
            *("--nodes=1", "--ntasks=1", "--cpu-bind=none", "--mpi=none", "--chdir=/"),
            "--unbuffered",  # or the program's output would come only in whole lines
            "--quiet",
            *words,
        ]

    def submit_command(self, submission: Submission, folder: str) -> list[str] | None:
        if submission.script:
            return ["sbatch", "--parsable", *own_script.arguments(submission, submission.script)]
        return ["sbatch", "--parsable", f"{folder}/job.sh"]

    def submit_part(self, submission: Submission, part: range, after: str) -> list[str]:
        assert submission.batch
        most, first = submission.batch.parallel, str(part.start)
        tasks = job_script.array_range(part, most)
        words = [f"--array={tasks}", f"--job-name={submission.run_id}_{first}"]
        if most:  # Slurm holds each array to that limit by itself, so the arrays take turns
            needed = [f"afterany:{after}", *(f"afterok:{job}" for job in submission.after)]
            words.append(f"--dependency={','.join(needed)}")
        return ["sbatch", "--parsable", *words, f"{submission.folder}/job.sh", first]

    def log_of(self, submission: Submission, number: int) -> str:
        assert submission.batch
        if submission.script:
            return own_script.log_name(submission.run_id, submission.script.tasks[number])
        task = number % submission.batch.size
        return f"{submission.run_id}_{number - task}.{task}.log"

    def array_of(self, job_id: str) -> str:
        return squeue.array_of(job_id)

    def job_id(self, answer: Answer) -> str | None:
        # Some sites print a banner first, with digits in it.
        ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", answer.out, re.M)
        return ids[-1] if ids and answer.status == 0 else None

    def refusal(self, answer: Answer, site: Site) -> Finding | None:
        return refusals.finding(answer, site)

    def cluster(self, options: Sequence[str], answer: Answer | None) -> str | None:
        answered = re.findall(r"(?m)^\d+;(\S+)\s*$", answer.out) if answer else []
        asked = sbatch_options.values_of(options, *sbatch_options.OF_A_CLUSTER)
        names = answered or asked
        return names[-1] if names else None

    def poll(
        self, agent: Connection, jobs: Sequence[JobTrace], max_age: float
    ) -> dict[str, JobStatus] | None:
        # An answer from before a submission says nothing of that job.
        after = max(job.submitted_at for job in jobs)
        listed = ""
        for cluster in {_at_its_cluster(job.allocation) for job in jobs}:
            argv = [*squeue.SQUEUE, *cluster]
            reply = agent.call(
                operations.programs.ask_shared, argv=argv, max_age=max_age, after=after
            )
            if (answer := msgspec.convert(reply, Answer)).status != 0:
                return None
            listed += answer.out
        return squeue.parse(listed)

    def history(self, agent: Connection, allocation: Allocation) -> Cause | None:
        if allocation.id is None:
            return None
        words = ["-j", allocation.id, *_at_its_cluster(allocation)]
        name = allocation.job_name or allocation.tag
        if allocation.task is None and "," not in name:  # with the name too, since ids wrap
            words.append(f"--name={name}")
        states = agent.ask("sacct", "-nXP", "-o", "State", *words).out.split()
        return squeue.CAUSES.get(states[0]) if states else None

    def recorded(self, job: JobTrace) -> JobStatus | None:
        for pattern, cause in _LOGGED:
            if re.search(pattern, job.log, re.I):
                return JobStatus(None, "ended", cause=cause)
        return None

    def cancel(self, agent: Connection, allocation: Allocation) -> Finding | None:
        name, cluster = allocation.name, _at_its_cluster(allocation)
        if allocation.is_array or allocation.task is not None or allocation.job_name:
            answer = agent.ask(*squeue.SQUEUE, *cluster)
            if jobs := _live_ids(allocation, squeue.parse(answer.out)):
                answer = agent.ask("scancel", "--quiet", *cluster, *jobs)
        else:
            answer = agent.ask("scancel", f"--user={agent.machine.uid}", f"--name={name}", *cluster)
        if answer.status == 0:
            return None
        message = f"Slurm did not take the cancellation; {name} stops by itself, or never starts"
        return warning("scheduler-unreachable", message, None, answer.err.splitlines()[-2:])


def _at_its_cluster(allocation: Allocation) -> tuple[str, ...]:
    """Return the option with which Slurm's programs find a job that went to another cluster."""
    return (f"--clusters={allocation.cluster}",) if allocation.cluster else ()


def _live_ids(allocation: Allocation, listed: dict[str, JobStatus]) -> list[str]:
    """Return the id of a job or task that has not ended, or the ids of a sweep's live arrays."""
    live = {name: str(job.id) for name, job in listed.items() if job.state != "ended"}
    if not allocation.is_array:
        return [job for name, job in live.items() if name == allocation.name]
    tasks = (job for name, job in live.items() if name.rpartition("_")[0] == allocation.tag)
    return sorted({squeue.array_of(job) for job in tasks})


def _array_size(config: dict[str, str]) -> int:
    tasks = re.findall(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    return min(map(int, (config.get("MaxArraySize", "1001"), *tasks)))
