"""Resolve an earlier run again, with the same code, settings and package versions."""

import os
from dataclasses import replace
from pathlib import Path

import msgspec

from ongpu.agent.base.encoding import loads
from ongpu.agent.record.run_ids import listed_id
from ongpu.agent.schema.documents import Taken
from ongpu.agent.workspace.lineage import TAKEN, TAKEN_LATER
from ongpu.environments import adding
from ongpu.environments.recipe import Lock
from ongpu.model import notes, settings
from ongpu.model.findings import refuse
from ongpu.model.job import Job, layer_of
from ongpu.model.sbatch import terms
from ongpu.model.status import FOR_A_PERSON, Group, Record, Serves, each_of
from ongpu.model.tree import Code, Stats, Tree
from ongpu.model.units import show_memory
from ongpu.project.root import Project
from ongpu.runs import index
from ongpu.runs.context import stated_inputs
from ongpu.runs.plan import edits, webhook
from ongpu.runs.plan.resolve import (
    Before,
    ResolvedJob,
    Stored,
    check_parameters,
    for_a_person,
    runs_named,
)
from ongpu.runs.plan.run_plan import TASK
from ongpu.runs.track import lookup
from ongpu.runs.track.describe import newer_format
from ongpu.runs.track.handle import Handle


def resolve_again(
    run: Handle, changes: Job, edited: edits.Edits = edits.NO_EDITS, force: bool = False
) -> ResolvedJob:
    resolved = _as_it_was(run, changes, edited.arguments)
    if resolved.job.serves in FOR_A_PERSON:
        (kind,) = resolved.job.settings["command"][:1]
        raise refuse("bad-option", f"{run.id} was a {kind}", f"ongpu {kind}")
    if edited.latest_code:
        return edits.with_latest_code(resolved, run, force)
    return replace(resolved, findings=tuple(edits.unsent(resolved, edited.arguments)))


def resolve_as_a_shell(run: Handle, changes: Job, serves: Serves) -> ResolvedJob:
    """Resolve a shell with an ended run's code, environment, inputs and outputs."""
    starts_from = (run.id, *each_of(changes.from_run))
    resolved = _as_it_was(run, replace(changes, from_run=starts_from), ())
    job, had = resolved.job, run.record().request
    # A job script, or a run in a shell, has had resources that its settings do not name.
    asked = {"gpus": f"{had.gpu_type}:{had.gpus}" if had.gpu_type else had.gpus, "cpus": had.cpus}
    asked |= {"memory": show_memory(had.memory_mb) if had.memory_mb else None}
    asked |= {key: getattr(had, key) for key in ("partition", "account", "qos", "constraint")}
    if not run.agent.site.scheduler or not job.job_script:
        asked = {"gpus": had.gpus}
    beneath = {"resources": {key: value for key, value in asked.items() if value is not None}}
    one_node = {"resources": {"nodes": 1, "procs": 1}}
    merged = settings.merge(beneath, job.settings, {} if changes.resources.nodes else one_node)
    if not changes.stop_if_idle:  # the run's own limit was for its GPUs
        merged.pop("stop_if_idle", None)
    shell = msgspec.structs.replace(
        job,
        settings=for_a_person(merged, serves, changes.name),
        serves=serves,
        job_script=None,
        workers=None,
        from_run=None if job.in_place else job.from_run,
    )
    return replace(resolved, job=shell)


def _as_it_was(run: Handle, changes: Job, arguments: tuple[str, ...]) -> ResolvedJob:
    runs = run.status().runs or ()  # refuses a run that is gone, or of a newer format
    record, job, code, lock, stats = (
        run.agent.read(f"runs/{run.id}/{name}")
        for name in ("run.json", "job.json", "code.json", "lock.json", "stats.json")
    )
    if started := next((member for member in runs if member.node), None):
        lock = run.agent.read(f"runs/{started.id}/lock.json")
    if not (record and job and code):
        message = f"the site no longer has the code of {run.id}"
        raise refuse("file-not-shipped", message, "ongpu run, with the code as it is now")
    if loads(job)["format"] > 1:
        raise newer_format(run.id)
    stored = msgspec.convert(loads(job), Stored)
    given = stated_inputs.from_the_root(layer_of(changes), Project.find().subfolder)
    first_plan = run.agent.read(f"runs/{runs[0].id if runs else run.id}/plan.json")
    staged = loads(first_plan or b"{}").get("data", ())
    if arguments:
        stored = edits.with_arguments(stored, arguments)
    check_parameters(given, stored.settings)
    first = Record.read(record)
    # The runs of a sweep share its job, and each has its own values.
    own = {"parameters": first.values} if first.values and first.of == "sweep" else {}
    if stored.job_script:
        own = {}
    stored = msgspec.structs.replace(
        stored,
        settings=webhook.with_it_named(settings.merge(stored.settings, own, given)),
        from_run=runs_named(changes.from_run, run.agent) or stored.from_run,
        set_parameters=(*stored.set_parameters, *own.get("parameters", ()), *given["parameters"]),
    )
    if more := given["environment"].get("with"):
        stored = _with_more(stored, more)
    before = None
    if first.environment and not more:
        locked = msgspec.convert(loads(lock), Lock) if lock else None
        before = Before("gpu" if first.request.gpus else "cpu", first.environment, locked)
    pinned = {
        staged_input["path"]: staged_input
        for staged_input in staged
        if staged_input["path"] not in given["data"]
    }
    if given["data"] or given["parameters"] or any(given["environment"].values()):
        pinned.pop("", None)  # what `prepare` made, which may depend on those
    sweeps_git = run.agent.read(f"runs/{first.parent}/git.json") if first.of == "sweep" else None
    entry = index.entry(first.parent or run.id)
    return ResolvedJob(
        stored,
        msgspec.convert(loads(code), Code),
        Path(entry.project) if entry and entry.project else Project.find().root,
        sent=True,
        rerun_of=run.id,
        had_an_environment=bool(first.environment),
        stats=msgspec.convert(loads(stats or b"{}"), Stats),
        before=None if changes.refresh else before,
        inputs_before={} if changes.refresh else pinned,
        start_before=_start_before(run, changes) if stored.from_run else None,
        repository=loads(run.agent.read(f"runs/{run.id}/git.json") or sweeps_git or b"null"),
        refresh=os.urandom(8).hex() if changes.refresh else None,
        note="" if changes.note is None else notes.checked(changes.note),
        after=lookup.find(changes.after, near=run.agent).id if changes.after else None,
    )


def _start_before(run: Handle, changes: Job) -> tuple[str, list[Taken]] | None:
    """Return the files that the run started with, if their source may have others by now."""
    if changes.from_run or changes.refresh:
        return None
    listed: list[Taken] = loads(run.agent.read(f"runs/{listed_id(run.id)}/{TAKEN}") or b"[]")
    if not any(taken["was_live"] for taken in listed):
        return None
    later = run.agent.read(f"runs/{run.id}/{TAKEN_LATER}")
    later = later or run.agent.read(f"runs/{run.id}_0/{TAKEN_LATER}")
    if not later and loads(run.agent.read(f"runs/{run.id}/plan.json") or b"{}").get("starts_from"):
        return None  # it never got all its files
    return run.id, listed + loads(later or b"[]")


def _with_more(stored: Stored, lines: list[str]) -> Stored:
    stated = stored.settings["environment"]
    if whole := stated.get("use") or stated.get("image"):
        message = f"--with: that run has {whole}, which is taken as it is"
        raise refuse("bad-option", message, "leave out --with")
    no_files = Tree({}, lambda name, most: None)
    needs = {variant: adding.with_more(x, lines, no_files) for variant, x in stored.needs.items()}
    return msgspec.structs.replace(stored, needs=needs)


def with_its_tasks(resolved: ResolvedJob, run: Handle, failed: Group | None) -> ResolvedJob:
    """Narrow a job script's array to its `failed` tasks, or to the one task that `run` is."""
    job, own = resolved.job, run.status().values
    points = failed.points if failed else [own] if own else []
    assert job.job_script
    if not points:
        return resolved
    if job.job_script.counts_its_tasks:
        message = "the script reads the size of its array, so fewer tasks would do other work"
        raise refuse("bad-option", message, f"ongpu rerun {listed_id(run.id)}, for all tasks")
    parallel = terms.of(job.job_script, job.settings).parallel
    tasks = ",".join(point[TASK] for point in points) + (f"%{parallel}" if parallel else "")
    options = [*job.settings.get("resources", {}).get("options", ()), f"--array={tasks}"]
    narrowed = settings.merge(job.settings, {"resources": {"options": options}})
    return replace(resolved, job=msgspec.structs.replace(job, settings=narrowed))


def regrouped(run: Handle, failed: bool, changes: Job) -> Group | None:
    """Return which runs of a sweep or study to make again, or None for a single run."""
    group, status = run.group(), run.status()
    if failed and not status.is_final:
        message = f"--failed: {run.id} has not ended"
        raise refuse("run-is-live", message, f"ongpu wait {run.id}")
    if failed and status.state == "succeeded":
        raise refuse(
            "bad-option", f"--failed: nothing of {run.id} has failed", "leave out --failed"
        )
    if failed and group and group.kind == "scale":
        message = f"--failed: {run.id} is a scaling study, whose sizes must be timed together"
        raise refuse("bad-option", message, "leave out --failed")
    if group is None:
        return None
    for name in group.points[0].keys() & changes.parameters.keys():
        raise refuse("bad-option", f"--set {name}: {run.id} varies it", "start a new sweep")
    if not failed:
        return group
    done = {member.id for member in status.runs or () if member.state == "succeeded"}
    points = (point for n, point in enumerate(group.points) if f"{run.id}_{n}" not in done)
    return msgspec.structs.replace(group, points=tuple(points), sample_seed=None)
