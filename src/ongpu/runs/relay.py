"""`--from`: an earlier run's outputs, brought through this machine if it ran on another site."""

import os
import tempfile
from pathlib import Path

from ongpu.model.findings import Error, refuse, warning
from ongpu.model.progress import Progress
from ongpu.model.status import Status
from ongpu.model.tree import Code
from ongpu.model.units import counted
from ongpu.runs import lookup
from ongpu.runs.pull import Receiver
from ongpu.sites import home
from ongpu.sites.connection import Connection
from ongpu.sites.upload import upload


def insist_on_one(source: Status) -> None:
    if source.runs:
        message = f"--from: {source.id} has many runs"
        raise refuse("bad-option", message, f"name one, like --from {source.id}_0")


def outputs_of(run_id: str, to: Connection, progress: Progress) -> tuple[Code, str | None]:
    """Either files that are now in the site's store, or the id of a run that is on that site."""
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
    names = source.agent.call("outputs.listing", run_id=source.id)["outputs"]
    if not names:
        progress.notice(warning("no-outputs", f"--from: {source.id} has no outputs"))
    progress.say(f"starting with {counted(len(names), 'file')} from {source.id}")
    if source.agent is to:
        return {}, source.id
    with tempfile.TemporaryDirectory(dir=home.state()) as folder:
        progress.step(f"bringing them from {source.agent.site.name}")
        Receiver(Path(folder), source.id, {}, progress).fetch(source.agent, names)
        paths = {name: Path(folder, name) for name in names}
        links = {name: os.readlink(path) for name, path in paths.items() if path.is_symlink()}
        files = {name: path for name, path in paths.items() if name not in links and path.exists()}
        digests = upload(to, [(path, None) for path in files.values()], progress)
        kinds = ("program" if os.access(path, os.X_OK) else "file" for path in files.values())
        code: Code = dict(zip(files, zip(kinds, digests, strict=True), strict=True))
    return code | {name: ("link", target) for name, target in links.items()}, None
