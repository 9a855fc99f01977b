"""`--from`: an earlier run's outputs, brought through this machine if it ran on another site."""

import os
import tempfile
from pathlib import Path

from ongpu.agent.store import Json
from ongpu.model.findings import Error, refuse, warning
from ongpu.model.progress import Progress
from ongpu.model.status import Status
from ongpu.model.tree import Code
from ongpu.model.units import counted
from ongpu.runs import lookup
from ongpu.runs.receiving import Receiver, insist_on_room
from ongpu.sites import home
from ongpu.sites.connection import Connection
from ongpu.sites.upload import upload


def insist_on_one(source: Status) -> None:
    if source.runs:
        message = f"--from: {source.id} has many runs"
        raise refuse("bad-option", message, f"name one, like --from {source.id}_0")


def outputs_of(run_id: str, to: Connection, progress: Progress) -> tuple[Json, str | None]:
    """Either lists of files that are now in the site's store, or the id of a run on that site."""
    try:
        source = lookup.find(run_id, near=to)
        status = source.status()
    except Error as problem:  # only `rerun` comes this far with a run that is gone
        if problem.code != "no-such-run":
            raise
        message = f"it started from the outputs of {run_id}, which has been cleaned"
        raise refuse(problem.code, message, "name another run with --from") from None
    insist_on_one(status)
    if not status.is_final:
        message = f"--from: {source.id} is {status.state}, so its outputs are not complete"
        raise refuse("run-is-live", message, f"ongpu wait {source.id}")
    found = source.agent.call("outputs.to_hand_on", run_id=source.id)
    names = found["outputs"]
    if found["torn"]:
        message = f"--from: {source.id} was cut off as it wrote these, so they are left out"
        fix = f"to take one as it is: --force --data NAME=run:{source.id}/NAME"
        progress.notice(warning("unfinished-output", message, fix, found["torn"][:5]))
    if found["unreadable"]:
        message = f"--from: some outputs of {source.id} cannot be read"
        raise refuse("not-pulled", message, "mend that on the site", found["unreadable"][:5])
    if not names:
        progress.notice(warning("no-outputs", f"--from: {source.id} has no outputs"))
    progress.say(f"starting with {counted(len(names), 'file')} from {source.id}")
    if source.agent is to:
        return {}, source.id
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
    return {"inherited.json": code, "inherited-stats.json": stats} if code else {}, None
