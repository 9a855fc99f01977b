"""`--from`: give a run the outputs of earlier runs, through this machine if need be."""

import os
import re
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from ongpu.agent.base.encoding import Json, loads
from ongpu.agent.record.run_ids import listed_id
from ongpu.agent.rpc import operations
from ongpu.agent.schema.documents import Inheritance, Taken
from ongpu.agent.workspace import checkpoints, lineage
from ongpu.model.data import is_under
from ongpu.model.findings import Error, Finding, error, refuse, warning
from ongpu.model.progress import Progress
from ongpu.model.status import Status, each_of
from ongpu.model.tree import Code, Stats
from ongpu.model.units import counted
from ongpu.runs import index
from ongpu.runs.plan.resolve import ResolvedJob
from ongpu.runs.plan.run_plan import RunPlan
from ongpu.runs.results.receiving import Receiver, insist_on_room
from ongpu.runs.stage import ancestors
from ongpu.runs.stage.ancestors import Held, Lost
from ongpu.runs.track import lookup
from ongpu.runs.track.handle import Handle
from ongpu.sites import home
from ongpu.sites.connection import Connection
from ongpu.sites.upload import upload


@dataclass
class _Gathered:
    """The files that a run is to start with, each with the run that holds it."""

    outputs: dict[str, Held] = field(default_factory=dict)
    inherited: list[Held] = field(default_factory=list)  # by the runs that --from names
    lost: list[Lost] = field(default_factory=list)


def start_of(plan: RunPlan, progress: Progress) -> tuple[RunPlan, Json]:
    """Gather the outputs that the run starts with.

    Return the plan, and the documents that list those files. The site copies its own runs' files
    at the submission, and the others are in its store by now.
    """
    gathered = _Gathered()
    if plan.resolved.start_before and not plan.takes_outputs_later:
        _take_as_before(plan, gathered)
    else:
        for run_id in each_of(plan.resolved.job.from_run):
            plan = _take_from(run_id, plan, gathered, progress)
    taken: dict[str, Held] = {}
    for held in gathered.inherited:
        _add(taken, held.without(gathered.outputs), plan, progress)
    taken |= gathered.outputs
    _insist_on_nothing_lost(gathered.lost, taken, plan, progress)
    return plan, _documents(taken, plan.agent, progress)


def may_be_stale(documents: Json) -> bool:
    """Return whether a run that is still going may have replaced the files that are listed."""
    return any(x["was_live"] and not x["is_elsewhere"] for x in documents[lineage.TAKEN])


def _take_from(run_id: str, plan: RunPlan, gathered: _Gathered, progress: Progress) -> RunPlan:
    resolved = plan.resolved
    source, status = _source(run_id, plan.agent)
    edited = _edited_since(source, status, resolved)
    if run_id == resolved.after and status.is_final:
        plan = replace(plan, has_the_awaited_outputs=True)
    if plan.takes_outputs_later and run_id == resolved.after:
        ancestors.insist_on_all_here(source)
        return replace(plan, edited_since=tuple(edited))
    inheritance = _outputs_of(source, status, plan, progress)
    own = Held(source, inheritance["work"], inheritance["outputs"], inheritance["is_live"])
    inherited, lost = ancestors.of(source, inheritance, plan.agent)
    offered = {name for held in (own, *inherited) for name in held.marks}
    # A shell for a run that has crashed is of use also if that run wrote nothing.
    if not (offered or lost or (resolved.rerun_of == source.id and resolved.job.serves)):
        _insist_on_some(source.id, inheritance, plan.force, progress)
    _say_what_is_edited(sorted(edited & offered), source.id, plan, progress)
    own, *inherited = (held.without(edited) for held in (own, *inherited))
    _add(gathered.outputs, own, plan, progress)
    gathered.inherited += inherited
    gathered.lost += [each.without(edited) for each in lost]
    said = f"starting with {counted(len(own.marks), 'file')} from {source.id}"
    if own.is_live:
        said += ", which is still running"
    if more := sum(len(held.marks) for held in inherited):
        said += f", and {more:,} that it started with"
    progress.say(said)
    return plan


def _take_as_before(plan: RunPlan, gathered: _Gathered) -> None:
    """For a rerun, take the very files that the first run got from a run that was still going."""
    assert plan.resolved.start_before
    first_id, listed = plan.resolved.start_before
    first = lookup.find(first_id, near=plan.agent)
    edited = _edited_since(first, first.status(), plan.resolved)
    for taken in listed:
        marks = {name: mark for name, mark in taken["marks"].items() if name not in edited}
        held, lost = ancestors.located(marks, (taken["run"], first_id), first_id, plan.agent)
        gathered.inherited += [replace(each, is_live=taken["was_live"]) for each in held]
        gathered.lost += lost


def _say_what_is_edited(names: list[str], run_id: str, plan: RunPlan, progress: Progress) -> None:
    if ignored := sorted(plan.resolved.added.intersection(names)):  # as after a trial here
        message = f"--from: {run_id} made these, and you have newer ones that git ignores"
        fix = "to take the run's, put them in .ongpuignore; to take yours, --force"
        insist(error("bad-option", message, fix, ignored[:5]), plan.force, progress)
    if names:
        progress.say(f"your {', '.join(names[:5])} has changed since {run_id}, and so is used")


def _source(run_id: str, to: Connection) -> tuple[Handle, Status]:
    try:
        source = lookup.find(run_id, near=to)
        status = source.status()
    except Error as problem:  # only `rerun` comes this far with a run that is gone
        if problem.code != "no-such-run":
            raise
        message = f"it started from the outputs of {run_id}, which has been cleaned"
        raise refuse(problem.code, message, "name another run with --from") from None
    if status.runs and not source.is_a_job_script():
        message = f"--from: {source.id} has many runs"
        fix = f"name one, like --from {source.id}_0"
        if (group := source.group()) and group.kind == "sweep" and group.metric:
            fix += f", or --from {source.id}:best"
        raise refuse("bad-option", message, fix)
    return source, status


def _edited_since(source: Handle, status: Status, resolved: ResolvedJob) -> set[str]:
    """Return the project's files that differ from what the run `source` started with."""
    began_with = loads(source.agent.read(f"runs/{source.id}/code.json") or b"{}")
    entry = index.entry(listed_id(source.id))
    is_of_this_project = bool(entry and entry.project == str(resolved.home))
    return {
        name
        for name, (_, written_ns) in resolved.stats.items()
        if name in resolved.code
        and resolved.code[name][1] != began_with.get(name, ("", ""))[1]
        and (is_of_this_project or written_ns / 1e9 > (status.submitted_at or 0))
    }


def _outputs_of(source: Handle, status: Status, plan: RunPlan, progress: Progress) -> Inheritance:
    if not status.is_final and (why := _why_not_yet(source, status, plan)):
        message = f"--from: {source.id} is {status.state}, {why}"
        raise refuse("run-is-live", message, f"ongpu wait {source.id}")
    inheritance = source.agent.call(operations.handing_on.listing, run_id=source.id)
    if inheritance["torn"]:
        _insist_on_whole_files(source.id, inheritance, plan, progress)
    if inheritance["unreadable"]:
        message = f"--from: some outputs of {source.id} cannot be read"
        raise refuse(
            "not-pulled",
            message,
            "make them readable on the site, with chmod",
            inheritance["unreadable"][:5],
        )
    insist_on_unharmed(source.id, inheritance["harmed"], plan.force, progress)
    return inheritance


def _why_not_yet(source: Handle, status: Status, plan: RunPlan) -> str | None:
    """Say why the files that a live run has finished so far will not do."""
    is_awaited = plan.resolved.after in (source.id, listed_id(source.id))
    if status.state != "running" or status.runs or is_awaited:
        return "so its outputs are not complete"
    if source.record().is_spooled:
        return "and on that pool its outputs arrive when it ends"
    if plan.others or plan.rank or (plan.group and plan.group.kind == "scale"):
        return "so each part of the new run could get other files"
    return None


def _insist_on_whole_files(
    run_id: str, inheritance: Inheritance, plan: RunPlan, progress: Progress
) -> None:
    """Say what is left out as half-written. Refuse the run if its code or command names that."""
    names = needed = inheritance["torn"]
    message = f"--from: {run_id} was cut off as it wrote these, so they are left out"
    fix = f"to take one as it is: --force --data NAME=run:{run_id}/NAME"
    if inheritance["is_live"]:
        message = f"--from: {run_id} may still be writing these, so they are left out"
        fix = f"try again when it has saved, or ongpu wait {run_id}"
        needed = [
            x for x in names if not (checkpoints.stays_open(x) or checkpoints.GROWS.search(x))
        ]
        if not needed:
            progress.notice(
                warning("unfinished-output", message, f"ongpu wait {run_id}", names[:5])
            )
            return
    is_needed = _is_any_named(needed, " ".join(plan.resolved.sources.values()))
    if is_needed:
        fix += "; to go on without them, --force"
    torn = error("unfinished-output", message, fix, needed[:5])
    insist(torn, plan.force or not is_needed, progress)


def _is_any_named(names: list[str], text: str) -> bool:
    """Return whether the text names one of the files, or a checkpoint's folder with one."""
    paths = {*names, *filter(None, map(checkpoints.folder_of, names))}
    words = (re.escape(os.path.basename(path.rstrip("/"))) for path in paths)
    return any(re.search(rf"(?<![a-zA-Z0-9]){word}(?![a-zA-Z0-9])", text) for word in words)


def _insist_on_some(run_id: str, inheritance: Inheritance, force: bool, progress: Progress) -> None:
    if inheritance["is_live"]:
        message = f"--from: {run_id} is running, and has finished no file yet"
        insist(error("run-is-live", message, f"ongpu wait {run_id}"), force, progress)
    else:
        empty = error("no-outputs", f"--from: {run_id} has no outputs", "leave out that --from")
        insist(empty, force or bool(inheritance["torn"]), progress)


def _insist_on_nothing_lost(
    lost: list[Lost], taken: dict[str, Held], plan: RunPlan, progress: Progress
) -> None:
    inputs = plan.resolved.job.settings.get("data", ())
    for each in lost:
        names = [
            x for x in each.names if x not in taken and not any(is_under(x, p) for p in inputs)
        ]
        if names or each.is_unlisted:
            why = "has been cleaned" if each.is_cleaned else "no longer has them as they were"
            message = f"--from: {each.heir} started with files of {each.holder}, which {why}"
            fix = "give them with --data or another --from; or --force, to go on without them"
            if plan.resolved.start_before:
                fix = f"add --refresh, to take what {each.holder} has now"
            code = "no-such-run" if each.is_cleaned else "data-changed"
            insist(error(code, message, fix, names[:5]), plan.force, progress)


def insist_on_unharmed(run_id: str, harmed: list[str], force: bool, progress: Progress) -> None:
    if harmed:
        message = f"these outputs of {run_id} are gone or changed since it ended, as after a purge"
        fix = "give your pulled copy with --data; or --force, to take them as they are"
        insist(error("data-changed", message, fix, harmed[:5]), force, progress)


def insist(problem: Finding, force: bool, progress: Progress) -> None:
    """Raise the problem, or only warn of it if the run is forced."""
    if not force:
        raise Error(problem)
    progress.notice(problem.as_warning())


def _add(taken: dict[str, Held], more: Held, plan: RunPlan, progress: Progress) -> None:
    """Add a run's files to those that are taken. Refuse two different files of one name."""

    def digest(name: str, held: Held) -> object:
        return held.run.agent.call(operations.files.digests, paths=[f"{held.work}/{name}"])

    differing = sorted(
        f"{name}, of {first.run.id} and {more.run.id}"
        for name, mark in more.marks.items()
        if (first := taken.get(name)) and first.run.id != more.run.id
        if first.marks[name][0] != mark[0] or digest(name, first) != digest(name, more)
    )
    if differing:
        message = "--from: two runs have different outputs of one name"
        fix = "take one run's with --data FOLDER=run:ID; or --force, and the later --from wins"
        insist(error("bad-option", message, fix, differing[:5]), plan.force, progress)
    taken |= dict.fromkeys(more.marks, more)


def _documents(taken: dict[str, Held], to: Connection, progress: Progress) -> Json:
    listed: list[Taken] = []
    code: Code = {}
    stats: Stats = {}
    for held in dict.fromkeys(taken.values()):
        marks = {name: mark for name, mark in held.marks.items() if taken[name] is held}
        is_elsewhere = held.run.agent is not to
        listed.append(
            Taken(run=held.run.id, marks=marks, was_live=held.is_live, is_elsewhere=is_elsewhere)
        )
        if is_elsewhere:
            new_code, new_stats = _bring(held.run, marks, to, progress)
            code |= new_code
            stats |= new_stats
    brought = {"inherited.json": code, "inherited-stats.json": stats} if code else {}
    return {lineage.TAKEN: listed, **brought}


def _bring(source: Handle, names: Json, to: Connection, progress: Progress) -> tuple[Code, Stats]:
    """Download outputs from one site, and upload them to another's store."""
    with tempfile.TemporaryDirectory(dir=home.state()) as folder:
        progress.step(f"bringing them from {source.agent.site.name}")
        insist_on_room(Path(folder), source.id, names)
        Receiver(Path(folder), source.id, {}, progress).fetch(source.agent, names)
        paths = {name: Path(folder, name) for name in names}
        links = {name: os.readlink(path) for name, path in paths.items() if path.is_symlink()}
        files = {name: path for name, path in paths.items() if name not in links and path.exists()}
        if changed := sorted(names.keys() - links.keys() - files.keys()):
            message = f"--from: these outputs of {source.id} changed as they were copied"
            raise refuse("unfinished-output", message, "try again", changed[:5])
        digests = upload(to, [(path, None) for path in files.values()], progress)
        kinds = ("program" if os.access(path, os.X_OK) else "file" for path in files.values())
        code: Code = dict(zip(files, zip(kinds, digests, strict=True), strict=True))
        stats = {
            name: (path.stat().st_mode & 0o777, names[name][1]) for name, path in files.items()
        }
    code |= {name: ("link", target) for name, target in links.items()}
    return code, stats
