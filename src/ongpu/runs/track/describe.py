"""Put a run's state into words. Pure: facts go in, and a `Status` comes out."""

import signal
from functools import partial
from typing import Any

import msgspec

from ongpu.agent.base.encoding import Json
from ongpu.agent.record import state
from ongpu.agent.record.run_ids import parent_of
from ongpu.agent.record.state import TERMINATED, is_over
from ongpu.agent.schema.documents import NO_ENDING, Facts
from ongpu.environments import failure
from ongpu.model.findings import Error, Finding, error, refuse, warning
from ongpu.model.status import Record, Status, each_of, signal_name
from ongpu.model.units import show_memory, show_time
from ongpu.runs.track import losses, shells
from ongpu.runs.track.allocations import scheduler_of, trace_of
from ongpu.schedulers.base import JobStatus, Scheduler

DYING_S = 180  # from a hang's end to the run's, in which the hang counts as the cause
WAITS_FOR_INPUT = "waiting for input"
_INTERRUPTIONS = {
    "time-limit": "its time limit",
    "preempted": "a preemption",
    "node-failure": "the loss of a node",
    "gpu-hardware-fault": "a GPU's hardware fault",
    "requeue": "a requeue",
    "hung": "a hang",
}
_TAKEN_OFF = {  # its node, by the cause: the finding's code and message
    "preempted": ("preempted", "the scheduler took its node for another job"),
    "hung": ("hung", "--stop-if-hung ended it"),  # if the disk had no room for `hung.json`
    "requeue": ("killed", "it was requeued, and then left the queue"),
    "gpu-hardware-fault": ("gpu-hardware-fault", "its GPU has a fault, and it was not requeued"),
}
_AFTER_A_SIGNAL = {
    "SIGKILL": "if nobody killed it, the node's memory ran out: keep less data in it at once",
    "SIGSEGV": "-e PYTHONFAULTHANDLER=1 shows the Python line",
    "SIGBUS": "this mostly means that /dev/shm or a disk is full: fewer loader workers",
    "SIGILL": "a package was built for a newer CPU than the node's: take another version of it",
}
_DETAILS = {
    "being-stopped": "being stopped; the scheduler has yet to say why",
    "starting": "starting on its node",
    "submitting": "being submitted",
    "late-record": "not in the queue; waiting for its last record to show",
}


def as_job(job_status: JobStatus | None) -> state.Job:
    if job_status is None:
        return state.NO_JOB
    return state.Job(
        job_status.state, job_status.cause, bool(job_status.finding), job_status.provisional
    )


def newer_format(run_id: str) -> Error:
    return refuse("newer-format", f"{run_id} was made by a newer ongpu", "upgrade ongpu")


def describe(
    site: str, facts: Facts, scheduler: Scheduler, seen: dict[str, JobStatus] | None
) -> Status:
    """Return a run's status. `seen` is the scheduler's queue, or None if it gave no answer."""
    record = msgspec.convert(facts["record"], Record)
    scheduler = scheduler_of(facts, scheduler)
    job = trace_of(facts, scheduler)
    job_status = (seen or {}).get(job.allocation.name)
    noted = scheduler.recorded(job) if is_over(facts) or facts["events_at"] else None
    decided = state.decide(facts, None if seen is None else as_job(job_status), as_job(noted))
    verdict: dict[str, Any] = {"state": decided.name, "exit_code": decided.exit_code}
    if decided.name in state.FINAL:
        verdict |= _final_fields(record, facts, decided, noted)
    else:
        verdict |= _live_fields(record, facts, decided, job_status or JobStatus(None, "ended"))
    if facts.get("hang"):
        verdict |= _with_its_hang(facts, decided, verdict.get("findings", ()))
    if is_over(facts) or facts["earlier"]:
        verdict["findings"] = (*verdict.get("findings", ()), *losses.of(facts, verdict))
    if untold := (facts["exit"] or NO_ENDING).get("untold"):
        lost = warning("notify-failed", f"its end was not posted to the webhook: {untold}")
        verdict["findings"] += (lost,)
    count, elapsed = facts["count"], _elapsed_s(facts)
    if record.serves == "hold" and decided.name not in state.FINAL and not facts["cancelled_at"]:
        verdict["findings"] = (*verdict.get("findings", ()), shells.reminder(record, site, elapsed))
    return Status(
        attempt=_attempt(facts, decided),
        values=record.values,
        parents=each_of(record.from_run),
        sample_seed=record.group.sample_seed if record.group else None,
        pack=record.pack_size,
        id=record.id,
        site=site,
        scheduler_id=job.allocation.id or (job_status.id if job_status else None),
        name=record.name,
        note=facts.get("note") or None,
        project=record.project,
        command=record.command,
        request=record.request,
        git=record.git,
        node=facts["started"]["node"] if facts["started"] else None,
        inside=record.inside,
        submitted_at=facts["created_at"],
        elapsed_s=None if elapsed is None else round(elapsed, 3),
        output_files=count["files"] if count else None,
        unpulled_files=count["unpulled_files"] if count else None,
        unpulled_bytes=count["unpulled_bytes"] if count else None,
        **verdict,
    )


def _with_its_hang(facts: Facts, decided: state.State, findings: tuple[Finding, ...]) -> Json:
    """Return the fields that change for a run that hangs, or that hung up to its end."""
    from ongpu.advice import hangs

    hang, is_live = facts["hang"], decided.name not in state.FINAL
    assert hang
    ran_s = (_elapsed_s(facts) or 0) - sum(attempt["seconds"] for attempt in facts["earlier"])
    # A time-out or a signal makes a hung job stir once more.
    has_recovered = hang["ended_s"] and (is_live or ran_s > hang["ended_s"] + DYING_S)
    if has_recovered or decided.name not in ("running", "failed", "cancelled"):
        return {}
    found = hangs.finding(hang, ran_s, facts["id"], is_live)
    if is_live:
        return {} if facts["cancelled_at"] else _reason_fields([found])
    if decided.reason == "hung":
        message = f"--stop-if-hung ended it: {found.message}"
        return _reason_fields(
            [error(found.code, message, found.fix, found.evidence), *findings[1:]]
        )
    if decided.reason == "time-limit":  # more time would not help
        fix = "it hung, as below; --stop-if-hung 15m ends such a run sooner"
        findings = (msgspec.structs.replace(findings[0], fix=fix), *findings[1:])
    return {"findings": (*findings, found)}


def _elapsed_s(facts: Facts) -> float | None:
    """Return how long all attempts together have run, or None if none has started."""
    ending, elapsed = facts["exit"] or NO_ENDING, None
    if "seconds" in ending:
        elapsed = ending["seconds"]
    elif facts["started_at"]:
        last_sign = facts["heartbeat_at"] if is_over(facts) else facts["now"]
        elapsed = max(0, (last_sign or 0) - facts["started_at"])
    if facts["earlier"]:
        return (elapsed or 0) + sum(attempt["seconds"] for attempt in facts["earlier"])
    return elapsed


def _attempt(facts: Facts, decided: state.State) -> int:
    earlier = len(facts["earlier"])
    if earlier and is_over(facts) and not facts["started"]:  # it was called off, or not requeued
        return earlier
    if decided.name == "queued" and facts["started"]:  # the attempt that started was lost
        return earlier + 2
    return earlier + 1


def _live_fields(record: Record, facts: Facts, decided: state.State, job: JobStatus) -> Json:
    if decided.reason in _DETAILS:
        return {"detail": _DETAILS[decided.reason]}
    if decided.reason == "after":
        return {"detail": f"waiting for {record.after}"}
    if decided.reason == "building":
        return {"detail": f"{record.waits_for} builds its environment"}
    if decided.reason == "scheduler-unreachable":
        detail = "the scheduler does not answer; nothing is resubmitted"
        return _reason_fields([warning(decided.reason, detail)])
    if decided.reason == "another-attempt":
        cause = (job.cause or "node-failure") if facts["started"] else facts["earlier"][-1]["cause"]
        after = f"for another attempt, after {_INTERRUPTIONS.get(str(cause), 'an interruption')}"
        if not facts["started"] and (avoided := facts["earlier"][-1].get("avoided")):
            after += f"; it avoids {', '.join(avoided)}"
        both = "; ".join(filter(None, (after, job.detail)))
        return {"detail": both, "expected_start": job.expected_start, "obstacle": job.obstacle}
    if decided.name == "queued":
        return {
            "detail": job.detail,
            "expected_start": job.expected_start,
            "obstacle": job.obstacle,
        }
    if facts["cancelled_at"]:
        return {"detail": "being cancelled"}
    if (prompt := facts.get("prompt")) and prompt["waits"]:
        return {"detail": WAITS_FOR_INPUT}
    return {"detail": job.detail if job.state == "running" else None}


def _final_fields(
    record: Record, facts: Facts, decided: state.State, noted: JobStatus | None
) -> Json:
    ending = facts["exit"] or NO_ENDING
    problems = [msgspec.convert(ending["problem"], Finding)] if ending.get("problem") else []
    if decided.name == "succeeded":
        return {"findings": tuple(warning(f.code, f.message, f.fix) for f in problems)}
    if decided.name == "cancelled":
        return {"detail": _why_it_was_cancelled(record, facts, decided)}
    return _reason_fields(_why_it_failed(record, facts, decided, noted, problems))


def _why_it_was_cancelled(record: Record, facts: Facts, decided: state.State) -> str | None:
    if decided.reason == "after":
        return f"{record.after} did not succeed"
    # A sweep's run or a guest can end by the `ongpu cancel` of its sweep or shell, with no mark.
    may_be_by_ongpu = facts["cancelled_at"] or parent_of(record.id) or record.inside
    return None if may_be_by_ongpu else "its job was removed outside ongpu"


def _why_it_failed(
    record: Record,
    facts: Facts,
    decided: state.State,
    noted: JobStatus | None,
    problems: list[Finding],
) -> list[Finding]:
    """Return a failed run's findings, the cause first. `problems` are its supervisor's."""
    ending, reason = facts["exit"] or NO_ENDING, decided.reason
    schedulers_own = noted.finding if noted else None
    if reason == "not-built":
        return [_build_failure(record, facts["awaited"])]
    if reason == "scheduler" and schedulers_own:
        return [schedulers_own]
    if reason == "unfinished":
        return [losses.cut_off(ending)]
    if reason == "spoiled":
        return [msgspec.convert(ending["spoiled"], Finding)]
    if reason == "judged":
        return msgspec.convert(facts["why"], list[Finding])
    findings = list(problems)
    if ending.get("lost_outputs"):
        findings.append(schedulers_own or losses.missing(facts))
    if decided.exit_code is not None or not findings:
        findings.insert(0, _failure(record, facts, reason, decided.exit_code))
    if record.inside and facts["started"]:
        findings[0] = shells.of_a_guest(record, facts, reason) or findings[0]
    if who := ending.get("failed"):
        findings[0] = msgspec.structs.replace(findings[0], message=f"{who}: {findings[0].message}")
    return findings


def _reason_fields(findings: list[Finding]) -> dict[str, Any]:
    return {"reason": findings[0].code, "detail": findings[0].message, "findings": tuple(findings)}


def _build_failure(record: Record, answer: Json | None) -> Finding:
    if answer:
        return failure.explain(msgspec.convert(answer["error"], Finding), "your requirements")
    message = "the job that builds its environment did not finish"
    return error("environment-failed", message, f"ongpu status {record.waits_for}")


def _how_to_rerun(facts: Facts, *options: str) -> str:
    """A rerun starts afresh, which would waste what an interrupted run has saved."""
    command = " ".join(("ongpu rerun", facts["id"], *options))
    if not (facts["count"] and facts["count"]["files"]):
        return command
    return f"{command}; to go on from a checkpoint among its outputs, add --from {facts['id']}"


def _failure(record: Record, facts: Facts, cause: str | None, code: int | None) -> Finding:
    request, ending = record.request, facts["exit"] or NO_ENDING
    again = partial(_how_to_rerun, facts)
    evidence = [line for line in facts["scheduler_log"].splitlines() if line.strip()][-3:]
    if cause == "time-limit":
        limit = (
            f"its time limit of {show_time(request.time_s)}" if request.time_s else "the time limit"
        )
        longer = show_time(2 * request.time_s) if request.time_s else "TIME"
        how = "ended on the signal before" if ending.get("obeyed") else "reached"
        return error(cause, f"it {how} {limit}", again("--time", longer), evidence)
    if cause == "host-out-of-memory":
        more = show_memory(2 * request.memory_mb) if request.memory_mb else "32G"
        return error(cause, "it used more memory than it had", again("--memory", more), evidence)
    if cause == "idle":
        message = (
            "it was stopped, since its GPUs had been idle for as long as --stop-if-idle allows"
        )
        return error("gpu-unused", message, f"ongpu report {record.id}")
    if cause in _TAKEN_OFF:
        return error(*_TAKEN_OFF[cause], again(), evidence)
    if cause == "node-failure" or (code is None and facts["started"]):
        return error(
            "node-failure", "its machine went down, or its supervisor was killed", again(), evidence
        )
    if code is None:
        fix = "check that compute nodes see the site's root and its Python: ongpu site show"
        return error(
            "never-started", "the job is gone, and never started the command", fix, evidence
        )
    if ending["stopped"]:
        return error("killed", "it was stopped by a signal from outside", again(), evidence)
    if name := signal_name(code - 128, facts["system"]):
        advice = _AFTER_A_SIGNAL.get(name)
        if name == "SIGKILL" and request.memory_mb:
            advice = f"{advice}, or ask for a larger --memory"
        return error("killed", f"it ended with {name} (status {code})", advice)
    return error("script-error", f"the command exited with status {code}")


def exit_status(status: Status) -> int:
    """Return a run's status for a shell. It is never 0 for a run that was cut short."""
    if status.state == "succeeded":
        return 0
    if status.exit_code is not None:
        return status.exit_code
    if status.state == "cancelled":
        return TERMINATED
    killed = ("time-limit", "preempted", "node-failure", "host-out-of-memory")
    return 128 + signal.SIGKILL if status.reason in killed else 125
