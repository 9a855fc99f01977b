"""The runs that this machine has seen, and their sites.

The sites hold the truth. The index only saves asking them.
"""

import time
from pathlib import Path

import msgspec

from ongpu.agent.base import fs
from ongpu.agent.record.run_ids import parent_of
from ongpu.model.status import Runs, Status
from ongpu.sites import home


class Entry(msgspec.Struct):
    site: str  # with its host, if it has several
    project: str | None = None  # its root on this machine
    last: Status | None = None
    format: int = 1
    from_run: Runs = None
    rerun_of: str | None = None
    caller: str | None = None  # the hash of the API's token, if that submitted it


def note(run_id: str, known: Entry, project: Path) -> None:
    home.remember(f"runs/{run_id}", msgspec.to_builtins(known) | {"project": str(project)})
    home.save(_runs_of(project) / f"{time.time_ns()}-{run_id}", b"")


def note_caller(run_id: str, site: str, caller: str | None) -> None:
    known = msgspec.structs.replace(entry(run_id) or Entry(site), caller=caller)
    home.remember(f"runs/{run_id}", msgspec.to_builtins(known))


def entry(run_id: str) -> Entry | None:
    stored = home.recall(f"runs/{run_id}")
    return msgspec.convert(stored, Entry) if stored else None


def keep(status: Status, address: str) -> None:
    """Save a run's last state, to show when its site cannot be reached."""
    if parent_of(status.id):
        if status.is_final:
            forget_ssh(status.id)
        return
    known = entry(status.id) or Entry(address)
    last = known.last
    if last is None or (last.state, last.note, known.site) != (status.state, status.note, address):
        known.site = address
        known.last = msgspec.structs.replace(status, runs=None)
        home.remember(f"runs/{status.id}", msgspec.to_builtins(known))
        if status.is_final:
            forget_ssh(status.id)


def ssh_folder() -> Path:
    """Return the folder of the live runs' `Host` blocks and keys."""
    return home.state() / "ssh"


def forget_ssh(run_id: str) -> None:
    """Remove the block and the keys of a run, and of a sweep's runs."""
    for name in fs.names_in(str(ssh_folder())):
        owner = name.partition(".")[0]
        if run_id in (owner, parent_of(owner)):
            (ssh_folder() / name).unlink(missing_ok=True)


def forget(run_id: str) -> None:
    known = entry(run_id)
    home.forget(f"runs/{run_id}")
    forget_ssh(run_id)
    for kind in ("pulled", "ports"):
        home.forget(f"{kind}/{run_id}")
    patterns = (f"edits/{run_id}-*", f"pulled/{run_id}_[0-9]*", f"pulled/.{run_id}.*")
    for path in (path for pattern in patterns for path in home.state().glob(pattern)):
        path.unlink(missing_ok=True)
    if known and known.project:
        for path in _runs_of(Path(known.project)).glob(f"*-{run_id}"):
            path.unlink(missing_ok=True)


def ids() -> list[str]:
    return [name.removesuffix(".json") for name in fs.names_in(str(home.state() / "runs"))]


def entries() -> dict[str, Entry]:
    return {run_id: known for run_id in ids() if (known := entry(run_id))}


def latest_first(project: Path) -> list[str]:
    return [name.partition("-")[2] for name in reversed(fs.names_in(str(_runs_of(project))))]


def _runs_of(project: Path) -> Path:
    return home.state() / "projects" / home.key_of(project)
