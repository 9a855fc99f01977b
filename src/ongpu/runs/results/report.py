"""Collect all that is known of how a run went: why it ended as it did, and what it used."""

import time
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace as changed

from ongpu import schedulers
from ongpu.advice import hangs, use
from ongpu.agent.rpc import operations
from ongpu.model.findings import Finding, info, warning
from ongpu.model.status import Status
from ongpu.model.units import counted, show_roughly
from ongpu.model.usage import Usage
from ongpu.runs.explain import cause
from ongpu.runs.explain.samples import Measured
from ongpu.runs.track.describe import describe
from ongpu.runs.track.handle import Handle
from ongpu.runs.track.observe import listed

MOST_MEMBERS = 20  # of a sweep, whose logs and samples are read
_SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True)
class Report:
    status: Status
    usage: Usage
    findings: list[Finding]  # the root cause first
    members: tuple["Report", ...] = ()

    @property
    def gpus(self) -> list[dict[str, object]]:
        """The use of each GPU, as `report --json` has it."""

        def rounded(value: float | None) -> float | None:
            return None if value is None else round(value, 1)

        return [
            {
                "run": report.status.id,
                "node": gpu.node,
                "uuid": gpu.card.uuid,
                "name": gpu.card.name,
                "mean_utilization": rounded(gpu.mean()),
                "peak_memory_mb": None if (most := gpu.peak("memory_mb")) is None else int(most),
                "memory_mb": gpu.card.memory_mb,
                "mean_watts": rounded(gpu.mean("watts")),
                "used": gpu.was_on_it,
                "throttled_s": gpu.health and gpu.health.throttled_s,
                "ecc_corrected": gpu.health and gpu.health.ecc and gpu.health.ecc[0],
                "ecc_uncorrected": gpu.health and gpu.health.ecc and gpu.health.ecc[1],
            }
            for report in self.members or (self,)
            for gpu in report.usage.gpus()
        ]


def report_of(run: Handle, status: Status | None = None, reads_logs: bool = True) -> Report:
    status = status or run.status()
    if status.runs:
        return _of_a_group(run, status, reads_logs)
    usage = Measured(run.agent, run.id).usage()
    if not status.is_final and status.state != "running":
        return Report(status, usage, [waiting(status)])
    findings = _with_its_logs(run, status) if reads_logs and status.node else list(status.findings)
    of_use = use.judge(usage, status)
    idle = next((finding for finding in of_use if finding.code == "gpu-unused"), None)
    if any(gpu.was_on_it for gpu in usage.gpus()) and not idle:
        # One framework's complaint means nothing when another did the work.
        findings = [f for f in findings if f.severity == "error" or f.code not in use.NO_GPU]
    if status.reason == "gpu-unused" and findings and idle:
        findings[0] = changed(findings[0], fix=idle.fix, evidence=idle.evidence)
    known = {finding.code for finding in findings}
    if hangs.CODE in known:  # which is why its GPUs had no work
        known |= {"gpu-starved", "gpu-unused", "gpu-partly-used"}
    return Report(status, usage, findings + [f for f in of_use if f.code not in known])


def _with_its_logs(run: Handle, status: Status) -> list[Finding]:
    facts = run.agent.call(operations.runs.facts, run_id=run.id)
    if run.agent.reads_a_copy and facts["why"]:  # which was found in the whole logs, on the site
        return msgspec.convert(facts["why"], list[Finding])
    if facts["exit"] and status.state == "failed":  # the status as it was before the logs were read
        status = describe(status.site, facts, schedulers.named(run.agent.site.scheduler), {})
    return cause.findings(run.agent, status, facts)


def waiting(status: Status) -> Finding:
    if status.findings:
        return status.findings[0]
    detail, start = status.detail or "it has only just been submitted", status.expected_start
    if status.obstacle == "permanent":
        return warning("impossible-request", detail, f"ongpu cancel {status.id}, then ongpu check")
    if start and start > time.time():
        detail += f"; it is expected to start in {show_roughly(start - time.time())}"
    fix = None
    if status.obstacle == "busy":
        is_large = status.request and status.request.gpus > 1
        less = "fewer GPUs or a shorter --time" if is_large else "a shorter --time"
        fix = f"`ongpu gpus --on {status.site}` shows what is free; {less} may start sooner"
    return info(status.state, detail, fix)


def own_runs_in_the_way(run: Handle, status: Status) -> list[Finding]:
    """For a run that waits for GPUs, name the user's own runs that have some on its site."""
    waits = status.state == "queued" and status.obstacle == "busy"
    if run.agent.reads_a_copy or not (waits and status.request and status.request.gpus):
        return []
    holders = [
        other
        for _, other in listed(run.agent, 1)
        if other.state == "running" and not other.inside and other.request and other.request.gpus
    ]
    if not holders:
        return []
    fix = "to give their GPUs back: ongpu cancel RUN"
    if shell := next((x for x in holders if "gpus-held" in [f.code for f in x.findings]), None):
        fix = f"to run in your shell now: ongpu cancel {status.id}, and "
        fix += f"ongpu rerun {status.id} --in {shell.id}; to end the shell: ongpu cancel {shell.id}"
    names = ", ".join(other.id for other in holders[:10]) + ", ..." * (len(holders) > 10)
    return [info("gpus-held", f"your own runs have GPUs on {status.site}: {names}", fix)]


def _of_a_group(run: Handle, status: Status, reads_logs: bool) -> Report:
    """Report on a sweep or study, with one finding of each kind and the runs that have it."""
    runs = sorted(status.runs or (), key=lambda member: (member.state != "failed", not member.node))
    members = tuple(
        report_of(Handle(run.agent, member.id), member, reads_logs)
        for member in runs[:MOST_MEMBERS]
    )
    by_code: dict[str, list[tuple[str, Finding]]] = {}
    for member in members:
        for finding in member.findings:
            by_code.setdefault(finding.code, []).append((member.status.id, finding))
    findings = []
    for (run_id, finding), *others in by_code.values():
        who = f"{run_id} and {counted(len(others), 'other')}" if others else run_id
        findings.append(changed(finding, message=f"{who}: {finding.message}"))
    findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    return Report(status, Usage(), findings, members)
