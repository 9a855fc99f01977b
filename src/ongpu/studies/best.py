"""Turn `SWEEP:best` into the id of that sweep's best run, which is then all that is recorded."""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from shlex import quote
from typing import Any

from ongpu.model.findings import refuse
from ongpu.model.job import Job
from ongpu.model.progress import Progress
from ongpu.model.status import Status, each_of
from ongpu.runs.track import lookup
from ongpu.runs.track.handle import Handle
from ongpu.studies import table


def named_in(job: Job, progress: Progress) -> Job:
    """Return the job with a run's id for each `SWEEP:best` in --from, and in a `run:` input."""

    @functools.cache
    def best_of(prefix: str) -> str:
        return of(prefix, progress, job.after)

    def in_an_input(source: Any) -> Any:
        if isinstance(source, Mapping):
            return {key: in_an_input(value) for key, value in source.items()}
        if isinstance(source, str):
            return re.sub(r"^run:([\w-]+):best(?=/|$)", lambda x: f"run:{best_of(x[1])}", source)
        return source

    runs = [re.sub(r"^(.+):best$", lambda x: best_of(x[1]), run) for run in each_of(job.from_run)]
    return replace(job, from_run=runs or None, data=in_an_input(job.data))


def of(prefix: str, progress: Progress, after: str | None = None) -> str:
    with lookup.find(prefix) as sweep:
        return _best_of(sweep, after, progress)


def _best_of(sweep: Handle, after: str | None, progress: Progress) -> str:
    status, group, asked = sweep.status(), sweep.group(), f"{sweep.id}:best"
    if not group or group.kind != "sweep" or sweep.is_a_job_script():
        raise refuse("bad-option", f"{asked}: {sweep.id} is not a sweep", "leave out :best")
    if after and not status.is_final and lookup.find(after, near=sweep.agent).id == sweep.id:
        message = f"{asked} is chosen now, and --after would wait for runs that may be better"
        raise refuse("run-is-live", message, f"ongpu wait {sweep.id} && ongpu run ...")
    by_hand = f"and name the first run that it lists, like {sweep.id}_0"
    if not group.metric:
        message = f"{asked}: the sweep was started with no --metric"
        raise refuse("no-metric", message, f"ongpu status {sweep.id} --metric NAME, {by_hand}")
    found = table.read(sweep, status)
    name = found.columns.names[0]
    if not found.columns.direction:
        message = f"{asked}: it is not known whether less {name} is better"
        fix = f"ongpu status {sweep.id} --metric {quote(f'min:{name}')} (or max:), {by_hand}"
        raise refuse("no-metric", message, fix)
    runs = found.status.runs or ()
    _insist_on_a_success(status, asked)
    ranked = [run for run in runs if run.state == "succeeded" and run.metric is not None]
    if not ranked:
        message = f"{asked}: no run that succeeded has one number for {name}"
        raise refuse("no-metric", message, f"ongpu status {sweep.id} --metric NAME, {by_hand}")
    best = ranked[0]
    values = ", ".join(f"{key}={value}" for key, value in (best.values or {}).items())
    said = f"{asked} is {best.id} ({values}), with {name} {best.metric:.6g}"
    for setting in found.settings:
        if best.id in setting.runs:
            over = " and ".join(found.columns.mean_over)
            said += f", and a mean over {over} of {setting.metrics[name].mean:.6g}"
    if live := sum(not run.is_final for run in runs):
        said += f"; {live:,} of its {len(runs):,} runs have yet to end, and may do better"
    progress.say(said)
    return best.id


def _insist_on_a_success(sweep: Status, asked: str) -> None:
    if any(run.state == "succeeded" for run in sweep.runs or ()):
        return
    if sweep.is_final:
        raise refuse("bad-option", f"{asked}: none of its runs succeeded", f"ongpu why {sweep.id}")
    message = f"{asked}: none of its runs has succeeded yet"
    raise refuse("run-is-live", message, f"ongpu wait {sweep.id}")
