"""Find the run that `--after` names, and the jobs that must succeed first."""

from ongpu import schedulers
from ongpu.agent.record.run_ids import parent_of
from ongpu.model.findings import refuse
from ongpu.runs.track import lookup
from ongpu.runs.track.allocations import array_of
from ongpu.runs.track.handle import Handle
from ongpu.sites.connection import Connection


def site_of(run: str, on: str | None) -> str:
    """Return the address of a run's site, since only that site's scheduler can wait for it."""
    with lookup.find(run) as earlier:
        site = earlier.agent.site
    if on and not {"any", site.name, site.address} & set(map(str.strip, on.split(","))):
        message = (
            f"--after: {earlier.id} is on {site.address}, and only a run there can wait for it"
        )
        raise refuse("bad-option", message, f"--on {site.name}; or ongpu wait {earlier.id} && ...")
    return site.address


def live_jobs(run_id: str, agent: Connection, is_a_guest: bool = False) -> list[str]:
    """Return the jobs of a run that have not ended. Refuse if the run cannot succeed any more."""
    status = Handle(agent, run_id).status()
    runs = status.runs or (status,)
    if lost := next((run for run in runs if run.is_final and run.state != "succeeded"), None):
        outcome = "was cancelled" if lost.state == "cancelled" else "has failed"
        raise refuse("bad-option", f"--after: {lost.id} {outcome}", f"ongpu rerun {lost.id}")
    live = [run for run in runs if not run.is_final]
    if is_a_guest:  # which waits by itself, and so needs no job's id
        return [run.id for run in live]
    if agent.site.scheduler and live and status.inside:
        message = f"--after: {run_id} has no job of its own, for which the scheduler could wait"
        fix = f"--in {status.inside}; or ongpu wait {run_id} && ongpu run ..."
        raise refuse("bad-option", message, fix)
    scheduler = schedulers.named(agent.site.scheduler)
    if status.runs and scheduler.waits_for_records:
        return [run.id for run in live]
    if agent.site.scheduler and not all(run.scheduler_id for run in live):
        message = f"--after: the scheduler has not yet named a job for {run_id}"
        fix = f"try again once it has one; or ongpu wait {run_id} && ongpu run ..."
        raise refuse("scheduler-unreachable", message, fix)
    if live and status.pack and not status.runs and not scheduler.waits_for_records:
        message = f"--after: {run_id} shares its job with other runs, and Slurm waits only for jobs"
        fix = f"--after {parent_of(run_id)}; or ongpu wait {run_id} && ongpu run ..."
        raise refuse("bad-option", message, fix)
    jobs = [run.scheduler_id or run.id for run in live]
    if not status.runs:
        return jobs
    return list(dict.fromkeys(array_of(job, scheduler) for job in jobs))
