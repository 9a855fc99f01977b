"""Resolve a job: merge its settings, list its code, and find the software that it needs."""

import os
import posixpath
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ongpu.agent.base.debug import ignoring
from ongpu.agent.base.encoding import Json
from ongpu.agent.rpc import operations
from ongpu.agent.schema.documents import Taken
from ongpu.environments import safe_settings
from ongpu.environments.needs import Needs
from ongpu.environments.recipe import Lock
from ongpu.launchers import evidence
from ongpu.launchers.evidence import Evidence
from ongpu.model import command, settings
from ongpu.model import notes as run_notes
from ongpu.model.findings import Error, Finding, choose_from, error, nearest, refuse, warning
from ongpu.model.job import Job, Variant, layer_of
from ongpu.model.sbatch.script import JobScript
from ongpu.model.settings import Layer
from ongpu.model.status import Git, Runs, Serves, each_of
from ongpu.model.tree import Code, Stats, Tree
from ongpu.project import git, packages, snapshot
from ongpu.project.follow.imports import Imports
from ongpu.project.root import Project
from ongpu.runs.context import (
    job_scripts,
    multirun,
    script,
    script_body,
    stated_inputs,
    surroundings,
)
from ongpu.runs.context.full_paths import FullPaths
from ongpu.runs.context.surroundings import Surroundings
from ongpu.runs.place import placing
from ongpu.runs.plan import webhook
from ongpu.runs.plan.software_needs import Reading
from ongpu.runs.track import lookup
from ongpu.sites import config, home
from ongpu.sites.connection import Connection

if TYPE_CHECKING:
    from ongpu.runs.place.inside import Host

_ONLY_FOR_A_COMMAND = (
    "resume_command",
    "retries",
    "signal",
    "outputs",
    "success_exit_codes",
    "batch",
)


class Stored(msgspec.Struct, frozen=True, kw_only=True):
    """`job.json`, which together with the code is all that `rerun` needs."""

    format: int = 1
    settings: Layer
    subfolder: str
    needs: dict[Variant, Needs]
    project: str
    git: Git | None = None
    uncommitted: tuple[str, ...] = ()  # the files and folders that are not as that commit has them
    from_run: Runs = None
    in_place: str | None = None
    evidence: Evidence = Evidence()
    serves: Serves | None = None
    folder: str | None = None  # the project's, on the machine that it came from
    set_parameters: tuple[str, ...] = ()  # the names that --set or --vary gave
    variables_read: tuple[str, ...] = ()  # by the command's own code
    # Of a run that inherits a shell: variables as they were, None if unset; and secrets' names.
    inherited: dict[str, str | None] = {}
    inherited_secrets: tuple[str, ...] = ()
    full_paths: FullPaths = FullPaths()
    outside_prepare: tuple[str, ...] = ()  # full paths that `prepare` may read, and `git` if used
    packages: tuple[str, ...] = ()  # the project's own, as `agent/scripts/own_code.py` takes them
    job_script: JobScript | None = None  # if that is the command's first word
    workers: tuple[str, int] | None = None  # where the command counts its own, and how many
    own_threads: safe_settings.OwnThreads = None


class Before(msgspec.Struct, frozen=True):
    """The environment of the run that is run again."""

    variant: Variant
    key: str
    lock: Lock | None


@dataclass(frozen=True)
class ResolvedJob:
    """A job with all that follows from its settings and its project, before it is placed."""

    job: Stored
    code: Code
    home: Path  # the project's root on this machine
    findings: tuple[Finding, ...] = ()
    stated_environment: Layer = field(default_factory=dict)  # without the shell's variables
    sent: bool = False  # the code is an earlier run's, and on the site
    before: Before | None = None
    rerun_of: str | None = None
    had_an_environment: bool = False  # the run that is run again
    after: str | None = None
    inputs_before: dict[str, Json] = field(default_factory=dict)  # as a rerun's first run had them
    # For a rerun, the first run and the files that it took from runs that were still going.
    start_before: "tuple[str, list[Taken]] | None" = None
    stats: Stats = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # why each file or folder is not sent
    sources: dict[str, str] = field(default_factory=dict)  # the text that the command leads to
    imports: Imports = field(default_factory=Imports)  # to try in its environment
    faults: tuple[Finding, ...] = ()  # refusals that cannot be forced
    added: frozenset[str] = frozenset()  # ignored files that are sent because they are named
    repository: Json | None = None  # for code that asks git
    refresh: str | None = None  # under --refresh, a salt for the keys of all that is made anew
    versions: dict[tuple[str, ...], str | None] = field(default_factory=dict)  # as looked up
    note: str = ""
    host: "Host | None" = None  # the shell that `--in` names
    given_resources: Layer = field(default_factory=dict)  # by this command, and not by a file


@dataclass(frozen=True)
class Stated:
    """A job's settings, and the layers that they were merged from."""

    merged: Layer
    in_the_file: Layer
    given: Layer
    findings: tuple[Finding, ...] = ()


def resolve_job(
    job: Job,
    agent: Connection,
    force: bool,
    needs_command: bool = True,
    serves: Serves | None = None,
    points: Sequence[dict[str, str]] = (),
    host: "Host | None" = None,
) -> ResolvedJob:
    """Merge the options, the job file and the site's defaults, and read the project."""
    site = agent.site
    project = Project.find(job.folder, job.file)
    written = project.settings()
    given = stated_inputs.from_the_root(layer_of(job), project.subfolder)
    sections, uploads = written.pop("on", {}), written.pop("uploads", ())
    defaults = host.defaults if host else site.defaults
    merged = settings.merge(defaults, written, sections.get(site.name, {}), given)
    merged = webhook.with_it_named(merged)
    if serves:
        merged = for_a_person(merged, serves, given.get("name"))
    in_the_file = settings.merge(written, sections.get(site.name, {}))
    merged, notes = _with_split_commands(merged, in_the_file, given, project, needs_command)
    findings = _misspelt_sites(sections) + notes + webhook.of_a_job_file(in_the_file)
    program = next((word for word in merged["command"] if "=" not in word), merged["command"][0])
    if program.endswith(".ipynb") and not merged.get("batch"):
        serves = "cells"
        merged["launcher"] = "none"
    check_parameters(given, merged, varied=points[0] if points else ())
    if needs_command or job.command or "command" in in_the_file:
        findings += stated_inputs.faults(merged, project.root, bool(job.in_place))
    if needs_command and not (job.command or serves):
        findings += _absent_uploads(uploads, merged)
    stated = Stated(merged, in_the_file, given, tuple(findings))
    resolved = with_the_project(job, stated, project, agent, force, serves, points)
    return replace(resolved, host=host, given_resources=given.get("resources", {}))


def for_a_person(merged: Layer, serves: Serves, name: str | None) -> Layer:
    """Return a job's settings for a shell or a notebook, in place of its command."""
    word = "shell" if serves == "hold" else serves
    kept = {key: value for key, value in merged.items() if key not in _ONLY_FOR_A_COMMAND}
    return kept | {"command": [word], "launcher": "none", "name": name or word}


def with_the_project(
    job: Job,
    stated: Stated,
    project: Project,
    agent: Connection,
    force: bool,
    serves: Serves | None,
    points: Sequence[dict[str, str]],
) -> ResolvedJob:
    """Read the project as it is now, for a job whose settings are merged."""
    site, findings = agent.site, list(stated.findings)
    note = "" if job.note is None else run_notes.checked(job.note)
    merged, in_the_file, given = stated.merged, stated.in_the_file, stated.given
    in_place = None
    if job.in_place:
        agent = placing.any_host(agent)
        in_place = agent.call(operations.machine.existing, path=job.in_place, key="--in-place")
        subfolder, tree = ".", _tree_on_the_site(agent, in_place)
    else:
        subfolder = project.subfolder
        tree = snapshot.take(project.root, force, stated_inputs.not_code(merged, project.root))
        findings += tree.findings
    merged, notes = _without_prefixes(merged, tree, subfolder, agent)
    findings += notes
    if not in_place:
        merged |= _portable_commands(merged, project)

    folder = None if in_place else project.root / subfolder
    batch, notes = job_scripts.find(merged["command"], merged.get("batch"), folder, tree)
    findings += notes
    if batch:
        batch, merged, notes = job_scripts.with_settings(
            batch, merged, site.defaults, in_the_file, given
        )
        tree, absent = script_body.with_its_environments(
            batch, tree, project.root, subfolder, list(merged.get("data", ())), not site.ssh
        )
        findings += (*notes, *absent, *script_body.elsewhere(batch, tree))

    def is_on_the_site(path: str) -> bool:
        return bool(placing.any_host(agent).call(operations.files.exists, paths=[path])[0])

    around = surroundings.gather(
        merged, project, tree, site, is_on_the_site, points, bool(in_place), batch
    )
    stated_environment = merged.get("environment", {})
    merged, tree = around.settings, around.tree
    findings += around.findings
    words = command.fill(merged["command"], merged.get("parameters", {}))
    main = script.main_file(words, subfolder)
    if batch:
        batch = script_body.with_what_it_uses(batch, around.sources)
    else:
        findings += _absent_scripts(job, words, subfolder, around, serves)
        findings += multirun.hint(words, around.sources)
    # A shell is where a broken environment is looked into, and a job script may switch to another.
    follows = serves in (None, "cells") and not batch
    reading = Reading(merged, subfolder, tree, around.sources, home.key_of(project.root), follows)
    needs, notes, faults = _needs(reading, is_a_job_script=bool(batch))

    commit, changes = (None, []) if in_place else git.state_and_changes(project.root)
    stored = Stored(
        settings=merged,
        subfolder=subfolder,
        needs=needs,
        project=project.root.name,
        git=commit,
        uncommitted=(*changes, *sorted(around.added)) if commit else (),
        from_run=runs_named(job.from_run, agent),
        in_place=in_place,
        serves=serves,
        job_script=batch,
        workers=reading.imports.workers,
        own_threads=safe_settings.own_threads(around.sources.values()),
        evidence=evidence.gather(words, main, subfolder, tree, around.sources),
        folder=str(project.root),
        set_parameters=tuple(given.get("parameters", ())),
        variables_read=around.variables_read,
        inherited=around.shell.inherited,
        inherited_secrets=tuple(around.shell.secrets),
        full_paths=around.full_paths,
        outside_prepare=around.prepare_reads,
        packages=packages.of(
            tree, posixpath.dirname(main) if main and main.endswith(".py") else None
        ),
    )
    return ResolvedJob(
        stored,
        tree.code,
        project.root,
        (*findings, *notes),
        repository=_repository(project, tree) if around.asks_git and commit else None,
        imports=reading.imports,
        stated_environment=stated_environment,
        after=lookup.find(job.after, near=agent).id if job.after else None,
        stats=tree.stats,
        left_out=tree.left_out,
        sources=around.sources,
        faults=tuple(faults),
        added=around.added,
        note=note,
        refresh=os.urandom(8).hex() if job.refresh else None,
    )


def _with_split_commands(
    merged: Layer, in_the_file: Layer, given: Layer, project: Project, needs_command: bool
) -> tuple[Layer, list[Finding]]:
    """Turn `command`, `resume_command` and `prepare` into lists of words."""
    merged, findings = dict(merged), []
    words = command.split(merged.get("command", [] if needs_command else ["true"]))
    is_another = "command" in in_the_file and command.split(in_the_file["command"]) != words
    if "command" in given and script.are_options(words, project):
        merged |= script.with_options(in_the_file, words)
        words, is_another = merged["command"], False
    merged["command"] = words
    if not words or not words[0]:
        fix = 'ongpu run train.py, or put command = "python train.py" in ongpu.toml'
        raise refuse("bad-option", "there is no command to run", fix)
    if (
        is_another
        and "batch" not in given
        and words[:1] != command.split(in_the_file["command"])[:1]
    ):
        merged.pop("batch", None)
    if is_another and "resume_command" not in given:
        dropped = merged.pop("resume_command", None)
        if dropped and merged.get("retries"):
            message = "resume_command is for the job file's own command, so it is left out"
            findings.append(warning("no-effect", message))
    for key in ("resume_command", "prepare"):
        if key in merged:
            merged[key] = command.split(merged[key])
    return merged, findings


def _portable_commands(merged: Layer, project: Project) -> Layer:
    keys = (key for key in ("command", "resume_command") if merged.get(key))
    return {key: script.made_portable(merged[key], project) for key in keys}


def _tree_on_the_site(agent: Connection, folder: str) -> Tree:
    return Tree({}, lambda name, most: agent.read(posixpath.join(folder, name), most))


def _absent_uploads(uploads: Sequence[str], merged: Layer) -> Iterator[Finding]:
    for path in set(uploads) - merged.get("data", {}).keys():
        message = f"`uploads` names {path}, and nothing is there"
        yield error("bad-data", message, f"--data {path}=FOLDER")


def _absent_scripts(
    job: Job, words: list[str], subfolder: str, around: Surroundings, serves: Serves | None
) -> Iterator[Finding]:
    """Refuse a script that the run would not find, or a notebook that it could not read."""
    merged, tree = around.settings, around.tree
    main, inputs = script.main_file(words, subfolder), list(merged.get("data", {}))
    is_refused = any(finding.severity == "error" for finding in around.findings)
    if not is_refused and (not job.from_run or (main and tree.has(main))):
        yield from script.absent(words, subfolder, tree, inputs)
    if serves == "cells":
        yield from script.no_notebook(words, main, tree)
    # Else these would fail only after a build, or after the first attempt's twelve hours.
    for key in ("prepare", "resume_command"):
        if merged.get(key):
            other = command.fill(merged[key], merged.get("parameters", {}))
            yield from script.absent(other, subfolder, tree, inputs)


def _repository(project: Project, tree: Tree) -> Json | None:
    from ongpu.project import history  # slow to import

    return history.describe(project.root, tree)


def _needs(
    reading: Reading, is_a_job_script: bool
) -> tuple[dict[Variant, Needs], list[Finding], list[Finding]]:
    """Return the needs, the findings about them, and the refusals that cannot be forced."""
    if is_a_job_script and not job_scripts.asks_for_a_build(reading.merged):
        return {}, [], []
    try:
        needs, notes = reading.needs()
    except Error as problem:
        return {}, [], problem.findings
    return needs, [*notes, *reading.pitfalls()], []


def _without_prefixes(
    merged: Layer, tree: Tree, subfolder: str, agent: Connection
) -> tuple[Layer, list[Finding]]:
    commands = (merged.get(key) for key in ("command", "resume_command", "prepare"))
    if not any(words and ("=" in words[0] or words[1:2] == ["run"]) for words in commands):
        return merged, []
    from ongpu.runs.context.prefixes import Prefixes  # which few commands need

    def site_has(name: str) -> bool:
        with ignoring(Error):
            return bool(placing.any_host(agent).call(operations.survey.existing, path=name))
        return False

    prefixes = Prefixes(tree, subfolder, site_has)
    return prefixes.taken_from(merged), list(dict.fromkeys(prefixes.findings))


def runs_named(stated: str | Sequence[str] | None, agent: Connection) -> Runs:
    """Return the full ids of the runs that --from names, in the form in which they are stored."""
    runs = (lookup.find(prefix, near=agent).with_the_outputs() for prefix in each_of(stated))
    ids = tuple(dict.fromkeys(run.id for run in runs))
    return ids[0] if len(ids) == 1 else ids or None


def merged_settings(job: Job, project: Project, site: config.Site) -> Layer:
    written = {key: value for key, value in project.settings().items() if key != "uploads"}
    own = written.pop("on", {}).get(site.name, {})
    given = stated_inputs.from_the_root(layer_of(job), project.subfolder)
    return settings.merge(site.defaults, written, own, given)


def check_parameters(given: Layer, merged: Layer, varied: Container[str] = ()) -> None:
    """Refuse a value that no command uses, or a misspelt one would train with the old value."""
    words = [*merged["command"], *merged.get("resume_command", ()), *merged.get("prepare", ())]
    used = command.placeholders(words) - set(settings.BUILT_IN)
    for name in given.get("parameters", {}).keys() - used:
        fix = choose_from(name, sorted(used)) if used else f"write {{{name}}} in the command"
        option = "--vary" if name in varied else "--set"
        raise refuse("bad-option", f"{option} {name}: the command has no {{{name}}}", fix)


def _misspelt_sites(sections: Layer) -> list[Finding]:
    """Warn of an [on.NAME] that is close to a site's name. Other names may be a colleague's."""
    known = config.names() if sections else []
    return [
        warning("bad-job-file", f"[on.{name}] names none of your sites", f"did you mean {close}?")
        for name in sections
        if name not in known and (close := nearest(name, set(known) - set(sections), 0.75))
    ]
