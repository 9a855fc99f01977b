"""Suggest a --time from earlier runs. A job with no --time asks for long, and so waits long."""

import math

from ongpu.advice import capacity
from ongpu.model.findings import Finding, info
from ongpu.model.job import Request
from ongpu.model.status import Status
from ongpu.model.units import parse_time, show_roughly, show_time
from ongpu.runs import index
from ongpu.runs.plan.run_files import RunFiles
from ongpu.runs.plan.run_plan import RunPlan

LOOKED_AT = 30  # of the project's latest runs
STEP_S = 900


def with_advice(plan: RunPlan) -> RunPlan:
    """Add a note that suggests a shorter --time, if earlier runs show that one is enough."""
    return plan.with_notes(_advice(plan))


def _advice(plan: RunPlan) -> list[Finding]:
    # Only this machine's index is read, so that the site is asked nothing.
    request, job = plan.placed.request, plan.resolved.job
    if "time" in job.settings.get("resources", {}) or capacity.has_option(request, "-t|--time"):
        return []
    has_no_command = job.serves or list(job.settings["command"]) == ["true"]  # as in a bare `check`
    if has_no_command or job.job_script or not plan.scheduler.enforces_time:
        return []
    similar = _similar_runs(plan)
    if not any(status.state == "succeeded" for status in similar):
        return []
    took = max(status.elapsed_s or 0 for status in similar)  # a run that was cut short counts too
    signal = parse_time(job.settings["signal"].partition("@")[2]) if "signal" in job.settings else 0
    enough = STEP_S * max(1, math.ceil((2 * took + signal) / STEP_S))
    if request.time_s and request.time_s < 2 * enough:
        return []
    asks = f"asks for {show_time(request.time_s)}" if request.time_s else "names no time"
    message = (
        f"this command has taken at most {show_roughly(took)} here before, and the job {asks};"
        " a shorter one often starts sooner"
    )
    return [info("over-requested", message, f"--time {show_time(enough)}")]


def _similar_runs(plan: RunPlan) -> list[Status]:
    """Return the ended runs of the same command, on this site and with the same GPUs."""

    def size(request: Request | None) -> object:
        if request is None:
            return None
        return request.gpus, request.gpu_type, request.nodes, request.partition

    def words(command: tuple[str, ...] | None, run_id: str) -> list[str]:
        return [word.replace(run_id, "") for word in command or ()]

    entries = map(index.entry, index.latest_first(plan.resolved.home)[:LOOKED_AT])
    here = (e.last for e in entries if e and e.last and e.site == plan.agent.site.address)
    ended = [
        last for last in here if last.is_final and size(last.request) == size(plan.placed.request)
    ]
    if not ended:
        return []
    own = words(tuple(RunFiles(plan).submission.command), plan.run_id)
    return [status for status in ended if words(status.command, status.id) == own]
