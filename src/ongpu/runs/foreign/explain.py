"""Say why a foreign job has failed or waits, and what it uses."""

import io
import os

from msgspec.structs import replace as changed

from ongpu import schedulers
from ongpu.advice import capacity
from ongpu.advice.logs import cause
from ongpu.advice.logs.fixes import OF_A_JOB_SCRIPT
from ongpu.advice.logs.rules import rules
from ongpu.agent.base import encoding
from ongpu.agent.job_script.observers import samples_in
from ongpu.agent.results.log_excerpt import sift
from ongpu.agent.rpc import operations
from ongpu.agent.schema.channel_messages import Part
from ongpu.model.findings import Finding, error, info, warning
from ongpu.model.status import Status
from ongpu.model.units import show_roughly
from ongpu.model.usage import Usage
from ongpu.runs.foreign.jobs import Foreign
from ongpu.runs.results.report import Report, waiting
from ongpu.schedulers.foreign import SAMPLED_S

_ONLY_A_STATUS = ("script-error", "killed")


def findings(foreign: Foreign) -> list[Finding]:
    """Return the cause first, and then any warnings."""
    status = foreign.status
    if status.state == "queued":
        return [_why_it_waits(foreign, status)]
    if not status.node:
        return list(status.findings)
    text, wants_gpu = _excerpts(foreign), bool(foreign.job.request.gpus)
    if text is None:
        return _without_a_log(foreign, status)
    if status.reason not in _ONLY_A_STATUS:
        # A script without `set -e` ends well whatever happened before its last line.
        signs = cause.explain(
            text, None if status.state == "succeeded" else False, wants_gpu, None, OF_A_JOB_SCRIPT
        )
        known = {finding.code for finding in status.findings} | {cause.UNKNOWN}
        return [*status.findings, *(f.as_warning() for f in signs if f.code not in known)]
    first, *rest = cause.explain(text, True, wants_gpu, None, OF_A_JOB_SCRIPT)
    if first.code == cause.UNKNOWN:
        first = changed(status.findings[0], evidence=first.evidence, fix=first.fix)
    return [first, *rest]


def _without_a_log(foreign: Foreign, status: Status) -> list[Finding]:
    logs = foreign.job.kept_logs
    if status.state == "failed" and (status.elapsed_s or 0) < 10:
        folders = [os.path.dirname(path) for path in (foreign.job.folder + "/", *logs)]
        has_its_folder, *are_there = foreign.agent.call(operations.files.exists, paths=folders)
        if has_its_folder and not all(are_there):
            missing = folders[1 + are_there.index(False)]
            message = f"it never started, since the folder of its log, {missing}, does not exist"
            return [error("never-started", message, "make that folder, and submit it again")]
    if not logs and status.state != "failed":
        return list(status.findings)
    what = f"its log is not at {' or '.join(logs)}" if logs else "it keeps no log"
    message = f"{what}, so only the scheduler's record is known"
    return [*status.findings, warning("log-not-found", message, "ongpu why --log FILE")]


def with_its_cause(foreign: Foreign) -> Status:
    status = foreign.status
    if status.reason not in _ONLY_A_STATUS:
        return status
    found = findings(foreign)
    return changed(status, reason=found[0].code, detail=found[0].message, findings=tuple(found))


def _excerpts(foreign: Foreign) -> bytes | None:
    parts: list[bytes] = []

    def take(_: Part, data: bytes) -> None:
        parts.append(data)

    foreign.agent.call_with_parts(
        operations.foreign_logs.excerpts, take, paths=list(foreign.job.logs), words=rules().words
    )
    if not any(parts):
        answers = [foreign.agent.ask(*x) for x in foreign.scheduler.logs_on_the_node(foreign.job)]
        parts += (
            sift(io.BytesIO(os.fsencode(x.out)), rules().words) for x in answers if x.status == 0
        )
    return b"\n".join(parts) if parts else None


def _why_it_waits(foreign: Foreign, status: Status) -> Finding:
    agent, job = foreign.agent, foreign.job
    if status.findings:
        return status.findings[0]
    fix = f"{foreign.scheduler.cancel_program} {job.id} on {status.site}, and submit it anew"
    inventory = schedulers.queue(agent.site.scheduler).inventory(agent)
    faults = capacity.hold(
        changed(job.request, spread=()), inventory, agent.site.habits, status.site
    ).faults
    if status.obstacle == "permanent":
        return error("impossible-request", status.detail or "", fix, [f.message for f in faults])
    # A scheduler that has merely found the nodes busy knows better than our own check.
    if faults and status.obstacle is None and not inventory.rewrites:
        return error("impossible-request", f"it cannot start: {faults[0].message}", fix)
    return foreign.scheduler.never_starts(agent, job) or waiting(status)


def report_of(foreign: Foreign) -> Report:
    status, found = foreign.status, findings(foreign)
    if status.state == "running":
        usage, notes = _sampled(foreign)
        return Report(status, usage, found + notes)
    return Report(status, Usage(), found + ([_accounted(foreign)] if status.node else []))


def _sampled(foreign: Foreign) -> tuple[Usage, list[Finding]]:
    argv = foreign.scheduler.observing(foreign.agent, foreign.job)
    answer = foreign.agent.call(
        operations.programs.ask,
        argv=argv,
        timeout=SAMPLED_S + 70,
        needs=foreign.scheduler.cancel_program,
    )
    lines = map(encoding.dumps, samples_in(io.BytesIO(os.fsencode(answer["out"]))))
    usage = Usage(b"\n".join(lines).decode())
    if not usage.nodes:
        fix = "ask the site to let `srun --overlap` or `condor_ssh_to_job` into your jobs"
        evidence = answer["err"].splitlines()[-3:]
        return usage, [warning("node-unreachable", "cannot get onto the job's node", fix, evidence)]
    gpus = usage.gpus()
    idle = [gpu for gpu in gpus if gpu.was_on_it is False]
    sampled = f"in the {show_roughly(usage.seconds)} that were sampled"
    if not idle:
        return usage, []
    if len(idle) == len(gpus):
        message = f"{sampled}, the job had no process on any GPU"
        return usage, [
            warning(
                "gpu-unused",
                message,
                "if it is past loading its data, check that it moves the model there",
            )
        ]
    message = f"{sampled}, the job used {len(gpus) - len(idle)} of its {len(gpus)} GPUs"
    return usage, [
        warning("gpu-partly-used", message, "ask for fewer, or start a process for each")
    ]


def _accounted(foreign: Foreign) -> Finding:
    used = foreign.job.used
    facts = {
        "CPU time": used.cpu_s and show_roughly(used.cpu_s),
        "peak memory": used.peak_memory_mb and f"{used.peak_memory_mb:,.0f} MiB",
    }
    if foreign.job.request.gpus:
        busy = used.gpu_utilization
        facts["GPU use"] = None if busy is None else f"{busy:.0f}%"
        facts["GPU memory"] = used.gpu_memory_mb and f"{used.gpu_memory_mb:,.0f} MiB"
    known = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
    unknown = ", ".join(name for name, value in facts.items() if not value)
    parts = (known and f"accounting has {known}", unknown and f"unknown: {unknown}")
    fix = "`ongpu run SCRIPT` measures the whole of a job" if unknown else None
    return info("accounting", "; ".join(filter(None, parts)), fix)
