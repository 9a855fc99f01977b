"""The way of a run: resolve the job, plan the run, stage what it needs, and submit it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import replace

from ongpu.agent.rpc import operations
from ongpu.model.findings import Error, refuse
from ongpu.model.job import Job
from ongpu.model.progress import Progress
from ongpu.runs import index
from ongpu.runs.place import after
from ongpu.runs.plan import earlier_times
from ongpu.runs.plan.resolve import resolve_job
from ongpu.runs.plan.run_files import RunFiles
from ongpu.runs.plan.run_plan import RunPlan, plan_run
from ongpu.runs.stage import code
from ongpu.runs.stage.staging import Staged, stage
from ongpu.runs.submit import submission
from ongpu.runs.track.handle import Handle
from ongpu.sites import ahead
from ongpu.sites.config import Site


class Interrupted(KeyboardInterrupt):
    """Ctrl-C came while the run was being submitted, and the submission went ahead."""

    def __init__(self, run: Handle) -> None:
        self.run = run


def start_run(job: Job, site: Site, force: bool, progress: Progress, detach: bool) -> Handle:
    """Start a job on one site, and return once the site owns the run."""
    agent = ahead.connection(site)
    resolved = resolve_job(job, agent, force)  # options, job file and site defaults, merged
    plan = plan_run(resolved, agent, force)  # everything decided, nothing sent
    plan = earlier_times.with_advice(plan)
    approve(plan, progress)
    staged = stage(plan, progress, detach)  # code, environment and data
    return submit(_with_a_keyboard(staged, progress))  # at most once


def launch(plan: RunPlan, progress: Progress, detach: bool = False) -> Handle:
    """Take the last two steps, for a caller that has made or changed the plan itself."""
    return submit(_with_a_keyboard(stage(plan, progress, detach), progress))


def approve(plan: RunPlan, progress: Progress) -> None:
    """Raise the plan's refusals unless it is forced, and show its other findings."""
    if progress.keyboard and progress.keyboard["pdb"] and not _takes_input(plan):
        message = "--pdb: a job script, a notebook or a sweep takes no input"
        raise refuse("bad-option", message, "ongpu run --pdb SCRIPT.py")
    for finding in plan.insist():
        progress.notice(finding)


def _takes_input(plan: RunPlan) -> bool:
    return not (plan.terms or plan.group or plan.values or plan.resolved.job.serves)


def _with_a_keyboard(staged: list[Staged], progress: Progress) -> list[Staged]:
    """Only the leader's plan needs it, since its supervisor tells the other nodes."""
    leader, *workers = staged
    if not _takes_input(leader.plan):
        return staged
    return [replace(leader, plan=replace(leader.plan, keyboard=progress.keyboard)), *workers]


def submit(staged: list[Staged]) -> Handle:
    """Submit a staged run. On bare hosts the leader goes first, and the others then join it."""
    leader, *workers = staged
    run = Handle(leader.plan.agent, leader.plan.run_id)
    with _ctrl_c_deferred(run):
        if not leader.plan.values:  # a study is listed as a whole
            _add_to_index(leader.plan)
        _submit_on_host(leader)
        code.remember(leader.plan)
        if workers and (place := run.agent.call(operations.runs.meeting_place, run_id=run.id)):
            try:
                for worker in workers:
                    _submit_on_host(replace(worker, plan=replace(worker.plan, leader=place)))
            except Error:
                run.cancel()
                raise
    return run


def _add_to_index(plan: RunPlan) -> None:
    caller = plan.ticket.caller if plan.ticket else None
    entry = index.Entry(plan.agent.site.address, from_run=plan.resolved.job.from_run, caller=caller)
    entry.rerun_of = plan.resolved.rerun_of
    index.note(plan.run_id, entry, plan.resolved.home)


def _submit_on_host(staged: Staged) -> None:
    plan = staged.plan
    if plan.resolved.after and not plan.values:  # asked so late, since a build may take minutes
        jobs = after.live_jobs(plan.resolved.after, plan.agent, bool(plan.placed.inside))
        plan = replace(plan, after_jobs=tuple(jobs))
    submission.submit(RunFiles(plan), staged.inherited)


@contextlib.contextmanager
def _ctrl_c_deferred(run: Handle) -> Iterator[None]:
    """Hold back the first Ctrl-C until the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed: list[int] = []

    def note(number: int, _: object) -> None:
        pressed.append(number)
        if len(pressed) > 1:  # the site finishes the submission without us
            raise Interrupted(run)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if pressed:
        raise Interrupted(run)
