"""`--from`: give a run the outputs of earlier runs, through this machine if need be."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from ongpu.agent.base.encoding import Json, loads
from ongpu.agent.record.run_ids import listed_id
from ongpu.agent.rpc import operations
from ongpu.agent.schema.documents import Inheritance
from ongpu.model.findings import Error, Finding, error, refuse
from ongpu.model.progress import Progress
from ongpu.model.status import Status, each_of
from ongpu.model.tree import Code, Stats
from ongpu.model.units import counted
from ongpu.runs import index
from ongpu.runs.plan.resolve import ResolvedJob
from ongpu.runs.plan.run_plan import RunPlan
from ongpu.runs.results.receiving import Receiver, insist_on_room
from ongpu.runs.track import lookup
from ongpu.runs.track.handle import Handle
from ongpu.sites import home
from ongpu.sites.connection import Connection
from ongpu.sites.upload import upload


def start_of(plan: RunPlan, progress: Progress) -> tuple[RunPlan, Json, dict[str, list[str]]]:
    """Gather the outputs that the run starts with.

    Return the plan, the documents that list what was brought into the site's store, and the names
    to copy from each run on the site itself.
    """
    resolved, to = plan.resolved, plan.agent
    taken: dict[str, tuple[Handle, Inheritance]] = {}  # by name, the run that it comes from
    for run_id in each_of(resolved.job.from_run):
        source, status = _source(run_id, to)
        if plan.takes_outputs_later and run_id == resolved.after:
            plan = replace(plan, edited_since=tuple(_edited_since(source, status, resolved)))
            continue
        inheritance = _outputs_of(source, status, plan, progress)
        names = list(inheritance["outputs"])
        if own := sorted(_edited_since(source, status, resolved).intersection(names)):
            if ignored := sorted(resolved.added.intersection(own)):  # as after a trial here
                message = (
                    f"--from: {source.id} made these, and you have newer ones that git ignores"
                )
                fix = "to take the run's, put them in .ongpuignore; to take yours, --force"
                insist(error("bad-option", message, fix, ignored[:5]), plan.force, progress)
            progress.say(f"your {', '.join(own[:5])} has changed since {source.id}, and so is used")
            names = sorted(set(names) - set(own))
        _insist_on_no_clash(
            [(clash, taken[clash], (source, inheritance)) for clash in names if clash in taken],
            plan,
            progress,
        )
        progress.say(f"starting with {counted(len(names), 'file')} from {source.id}")
        taken |= dict.fromkeys(names, (source, inheritance))
    code: Code = {}
    stats: Stats = {}
    copied = {}
    for source, inheritance in {pair[0].id: pair for pair in taken.values()}.values():
        marks = {
            name: inheritance["outputs"][name] for name, pair in taken.items() if pair[0] is source
        }
        if source.agent is to:
            copied[source.id] = list(marks)
        else:
            new_code, new_stats = _bring(source, marks, to, progress)
            code |= new_code
            stats |= new_stats
    documents = {"inherited.json": code, "inherited-stats.json": stats} if code else {}
    return plan, documents, copied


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
        raise refuse("bad-option", message, f"name one, like --from {source.id}_0")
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
    if not status.is_final:
        message = f"--from: {source.id} is {status.state}, so its outputs are not complete"
        raise refuse("run-is-live", message, f"ongpu wait {source.id}")
    inheritance = source.agent.call(operations.outputs.to_hand_on, run_id=source.id)
    if inheritance["torn"]:
        message = f"--from: {source.id} was cut off as it wrote these, so they are left out"
        fix = f"to take one as it is: --force --data NAME=run:{source.id}/NAME"
        text = " ".join(plan.resolved.sources.values())
        is_needed = any(os.path.basename(name) in text for name in inheritance["torn"])
        if is_needed:
            fix += "; to go on without them, --force"
        torn = error("unfinished-output", message, fix, inheritance["torn"][:5])
        insist(torn, plan.force or not is_needed, progress)
    if inheritance["unreadable"]:
        message = f"--from: some outputs of {source.id} cannot be read"
        raise refuse(
            "not-pulled",
            message,
            "make them readable on the site, with chmod",
            inheritance["unreadable"][:5],
        )
    insist_on_unharmed(source.id, inheritance["harmed"], plan.force, progress)
    if not inheritance["outputs"]:
        empty = error("no-outputs", f"--from: {source.id} has no outputs", "leave out that --from")
        insist(empty, plan.force or bool(inheritance["torn"]), progress)
    return inheritance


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


_Origin = tuple[Handle, Inheritance]


def _insist_on_no_clash(
    twice: list[tuple[str, _Origin, _Origin]], plan: RunPlan, progress: Progress
) -> None:
    def digest(name: str, origin: _Origin) -> object:
        return origin[0].agent.call(operations.files.digests, paths=[f"{origin[1]['work']}/{name}"])

    differing = sorted(
        f"{name}, of {first[0].id} and {second[0].id}"
        for name, first, second in twice
        if first[1]["outputs"][name][0] != second[1]["outputs"][name][0]
        or digest(name, first) != digest(name, second)
    )
    if differing:
        message = "--from: two runs have different outputs of one name"
        fix = "take one run's with --data FOLDER=run:ID; or --force, and the later --from wins"
        insist(error("bad-option", message, fix, differing[:5]), plan.force, progress)


def _bring(source: Handle, names: Json, to: Connection, progress: Progress) -> tuple[Code, Stats]:
    """Download outputs from one site, and upload them to another's store."""
    with tempfile.TemporaryDirectory(dir=home.state()) as folder:
        progress.step(f"bringing them from {source.agent.site.name}")
        insist_on_room(Path(folder), source.id, names)
        Receiver(Path(folder), source.id, {}, progress).fetch(source.agent, names)
        paths = {name: Path(folder, name) for name in names}
        links = {name: os.readlink(path) for name, path in paths.items() if path.is_symlink()}
        files = {name: path for name, path in paths.items() if name not in links and path.exists()}
        digests = upload(to, [(path, None) for path in files.values()], progress)
        kinds = ("program" if os.access(path, os.X_OK) else "file" for path in files.values())
        code: Code = dict(zip(files, zip(kinds, digests, strict=True), strict=True))
        stats = {
            name: (path.stat().st_mode & 0o777, names[name][1]) for name, path in files.items()
        }
    code |= {name: ("link", target) for name, target in links.items()}
    return code, stats
