"""What `rerun` can change beside the settings: further arguments, and today's code."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from msgspec.structs import replace as changed

from ongpu.model import command
from ongpu.model.data import is_under
from ongpu.model.findings import Finding, error, refuse, warning
from ongpu.model.job import Job
from ongpu.project import mentions
from ongpu.project.root import Project
from ongpu.runs.context import script
from ongpu.runs.plan.resolve import ResolvedJob, Stated, Stored, with_the_project
from ongpu.runs.track.handle import Handle


@dataclass(frozen=True)
class Edits:
    arguments: tuple[str, ...] = ()
    latest_code: bool = False


NO_EDITS = Edits()


def with_arguments(stored: Stored, arguments: Sequence[str]) -> Stored:
    """Append to the command, and to `resume_command`, or a later attempt would lose them."""
    if stored.serves == "cells":
        raise refuse("bad-option", "a notebook takes no arguments", "give it variables, with -e")
    commands = script.with_options(stored.settings, list(arguments), whose="that run's")
    return changed(stored, settings=stored.settings | commands)


def unsent(resolved: ResolvedJob, arguments: Sequence[str]) -> Iterator[Finding]:
    """Refuse an argument that names a file of today's project, which the first run lacked."""
    job = resolved.job
    if job.in_place:
        return
    words = command.fill(arguments, job.settings.get("parameters", {}))
    named = {x.path for x in mentions.in_arguments(words, job.subfolder, resolved.home)}
    for path in sorted(named):
        is_an_input = any(is_under(path, x) for x in job.settings.get("data", ()))
        if is_an_input or script.is_sent(path, resolved.code):
            continue
        message = f"{path} is not among the files of the first run"
        fix = "add --latest-code, to send the project as it is now"
        # It may be a folder to write into, or come with --from.
        is_sure = (resolved.home / path).is_file() and not job.from_run
        yield (error if is_sure else warning)("file-not-shipped", message, fix)


def with_latest_code(before: ResolvedJob, run: Handle, force: bool) -> ResolvedJob:
    """Read the run's project as it is now, and keep the run's settings, inputs and parents."""
    stored, group = before.job, run.group()
    if stored.in_place:
        message = f"--latest-code: {run.id} ran --in-place, so a rerun has the latest code anyway"
        raise refuse("bad-option", message, "leave out --latest-code")
    project = _project_of(before, run.id)
    points = group.points if group and group.kind == "sweep" and not stored.job_script else ()
    # What the first run was given overrides today's #SBATCH lines, as it did its own.
    given = stored.settings | {"launcher": "none"} if stored.job_script else stored.settings
    job = Job(from_run=stored.from_run)
    stated = Stated(stored.settings, {}, given)
    now = with_the_project(job, stated, project, run.agent, force, stored.serves, points)
    batch = now.job.job_script
    if batch and stored.job_script:
        batch = changed(batch, defaults=stored.job_script.defaults)
    return replace(
        now,
        job=changed(now.job, set_parameters=stored.set_parameters, job_script=batch),
        # What `prepare` made is looked up anew, since it depends on the code.
        inputs_before={path: entry for path, entry in before.inputs_before.items() if path},
        start_before=before.start_before,
        rerun_of=before.rerun_of,
        refresh=before.refresh,
        after=before.after,
        note=before.note,
    )


def _project_of(before: ResolvedJob, run_id: str) -> Project:
    stored, root = before.job, before.home
    if not (root / stored.subfolder).is_dir():
        root = Project.find().root  # the project may have been moved
    if root.name != stored.project or not (root / stored.subfolder).is_dir():
        message = f"--latest-code: {run_id} is of the project {stored.project}, which is not here"
        raise refuse("bad-option", message, "go to that project's folder")
    return Project(root, stored.subfolder, None)
