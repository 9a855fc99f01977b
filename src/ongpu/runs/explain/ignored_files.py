"""Tell whether a file that a script has missed is spelt otherwise, ignored, or an output."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from ongpu.agent.base.encoding import loads
from ongpu.agent.record.run_ids import listed_id
from ongpu.agent.rpc import operations
from ongpu.model.findings import Error, Finding, error
from ongpu.model.status import IN_A_RUN
from ongpu.project.walk import Walk
from ongpu.runs import index
from ongpu.runs.context import script
from ongpu.sites.connection import Connection

_MISSING = re.compile(
    r"(?i)no such file|not ?found|(?:not|n't) (?:exist|find|open|read|load)|no file|failed to open"
    r"|unable to (?:\w+ )?(?:open|find)|not a (?:valid )?(?:local )?(?:file|folder|dir)"
    r"|no module named|cannot (?:open|find|access|import name)"
)
# transformers takes the path of a folder that is not there for a private repository.
_MAY_BE_A_FILE = ("script-error", "python-package-missing", "token-needed", "unknown")
RECENT = 10  # runs of the project, among whose outputs a missing file is looked for


def _named(text: str) -> Iterator[str]:
    """Yield the paths that an error message may be about."""
    if module := re.search(r"No module named '?([\w.]+)", text):
        yield from (module[1].replace(".", "/") + ending for ending in (".py", ""))
    elif member := re.search(r"cannot import name '(\w+)' from '([\w.]+)'", text):
        yield f"{member[2].replace('.', '/')}/{member[1]}.py"
    else:
        for quoted in re.findall(r"['\"`]([^'\"`]+)['\"`]", text):
            yield quoted.replace("\\\\", "\\")  # as Python shows a backslash
        yield from (
            word.rstrip(".") for word in re.findall(r"[^\s'\"`:;,()\[\]]*[./][^\s'\"`:;,()]+", text)
        )


def instead_of(found: Finding, agent: Connection, run_id: str) -> Finding | None:
    """Return a better finding than `found`, if a missing file explains the failure."""
    complaint = next((line for line in reversed(found.evidence) if _MISSING.search(line)), None)
    if not (complaint and found.code in _MAY_BE_A_FILE):
        return None
    job = loads(agent.read(f"runs/{run_id}/job.json") or b"null")
    if not job or job["in_place"]:
        return None
    main = script.main_file(job["settings"]["command"], job["subfolder"]) or ""
    paths = [
        posixpath.normpath(posixpath.join("" if in_work else base, name))
        for name, in_work in (re.subn(f"^/.*{IN_A_RUN}", "", x) for x in _named(complaint))
        for base in (job["subfolder"], posixpath.dirname(main), "")
    ]
    if alike := agent.call(operations.spelling.in_a_run, run_id=run_id, paths=paths):
        asked, real = alike
        message = f"there is no {asked} on Linux: {script.how_unlike(asked, real)}"
        fix = f"write {real} in the code, or rename the file"
        if script.differ_only_in_encoding(asked, real):  # the two look the same
            fix = "rename the file and its folders to names with no accents, also in the code"
        return error("file-not-shipped", message, fix, found.evidence)
    entry = index.entry(listed_id(run_id))
    if not (entry and entry.project):
        return None
    root = Path(entry.project)
    try:
        here = [x for x in paths if not x.startswith(("/", "../")) and (root / x).exists()]
        code = dict.fromkeys(Walk(root), ("file", "")) if here else {}
    except (OSError, ValueError, Error):
        return None
    path = next((candidate for candidate in here if not script.is_sent(candidate, code)), None)
    if path is None:
        return None if here else _of_an_earlier_run(found, agent, run_id, root, paths)
    message = f"{path} is on this machine but was not sent, since it is ignored"
    return error("file-not-shipped", message, script.how_to_ship(path, code), found.evidence)


def _of_an_earlier_run(
    found: Finding, agent: Connection, run_id: str, project: Path, paths: list[str]
) -> Finding | None:
    """By hand, the next command finds what the last one wrote. Here each run has its own folder."""
    runs = index.latest_first(project)
    earlier = runs[runs.index(run_id) + 1 :][:RECENT] if run_id in runs else []
    repeated = list(_repeated_by(run_id))
    made = agent.call(operations.outputs.made_by, run_ids=[*repeated, *earlier], paths=paths)
    # Another experiment's checkpoint has the same name, and would load without complaint.
    makers = [x for x in repeated if x in made][:1] or [x for x in earlier if x in made]
    if not makers:
        return None
    who, fix = makers[0], f"run it again with --from {makers[0]}"
    if makers[1:]:
        who = f"each of {', '.join(makers)}"
        fix = "run it again with --from and the one that you mean; `ongpu ls` shows their commands"
    path = made[makers[0]]
    message = f"{path} is an output of {who}, and each run starts without the others' outputs"
    return error("file-not-shipped", message, fix, found.evidence)


def _repeated_by(run_id: str) -> Iterator[str]:
    """Yield the run of which this one is a rerun, the run of which that is one, and so on."""
    while (entry := index.entry(run_id)) and entry.rerun_of:
        run_id = entry.rerun_of
        yield run_id
