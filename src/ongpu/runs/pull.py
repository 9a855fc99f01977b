"""Bring outputs home, without ever overwriting the user's files or leaving the folder."""

import contextlib
import fcntl
import filecmp
import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ongpu.agent.folder import selected
from ongpu.agent.store import Json
from ongpu.model.findings import Finding, refuse, warning
from ongpu.model.patterns import output_rules
from ongpu.model.progress import Progress, Tally
from ongpu.model.status import group_of
from ongpu.model.units import counted, show_bytes
from ongpu.project.root import PULLED, Project
from ongpu.runs import index
from ongpu.runs.handle import Handle
from ongpu.sites import home
from ongpu.sites.connection import Connection

CUT = "{} was stopped as it wrote these, so they may be half-written"


@dataclass(frozen=True)
class Pulled:
    folder: Path
    files: int  # that came this time
    outputs: int
    left_out: int  # by the job's `outputs`


def pull(
    run: Handle, to: Path | None, everything: bool, progress: Progress, patterns: Sequence[str] = ()
) -> Pulled:
    """The runs of a sweep or a study come as folders in one."""
    group = group_of(run.id)
    top = _project_of(group or run.id) / PULLED
    folder = (to or top / (group or "") / run.id).absolute()
    rules = output_rules(list(patterns))

    def chosen(found: Json) -> list[str]:
        return selected(found["outputs" if everything or rules else "wanted"], rules)

    members = run.agent.call("runs.with_outputs", run_id=run.id)
    if members is None:
        return _pull(run, folder, None if to else top, chosen, progress)
    progress.step(f"pulling the outputs of {counted(len(members), 'run')}")
    parts = []
    for member in members:
        progress.detail(member)
        one = Handle(run.agent, member)
        parts.append(_pull(one, folder / member, None if to else top, chosen, _Quiet(progress)))
    sums = (sum(getattr(part, key) for part in parts) for key in ("files", "outputs", "left_out"))
    return Pulled(folder, *sums)


class _Quiet(Progress):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def notice(self, finding: Finding) -> None:
        self.progress.notice(finding)


def make_folder(folder: Path, top: Path | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if top and not os.path.lexists(top / ".gitignore"):
        (top / ".gitignore").write_text("*\n")


def top_of(run_id: str) -> Path:
    """Made, where the folders of its project's runs are."""
    top = _project_of(run_id) / PULLED
    make_folder(top, top)
    return top


def folder_of(run_id: str) -> Path:
    """Made, where a group's tables go."""
    make_folder(top_of(run_id) / run_id, None)
    return top_of(run_id) / run_id


def _pull(
    run: Handle,
    folder: Path,
    top: Path | None,
    chosen: Callable[[Json], list[str]],
    progress: Progress,
) -> Pulled:
    found = run.agent.call("outputs.listing", run_id=run.id)
    outputs: dict[str, list[int]] = found["outputs"]
    if gone := found["overwritten"]:
        message = f"changed or removed in its folder since {run.id} ended, and so not pulled"
        progress.notice(warning("not-pulled", message, None, gone[:5]))
    wanted = chosen(found)
    records = home.recall(f"pulled/{run.id}") or {}
    written = records.setdefault(str(folder), {})
    if found["at_home"] and top:  # a notebook's edits, which are in the project itself
        wanted = [name for name in wanted if name in found["unpulled"] or name in written]
    have = {
        name: outputs[name]
        for name in wanted
        if written.get(name, [None])[0] == outputs[name] and os.path.lexists(folder / name)
    }
    names = [name for name in wanted if name not in have]
    marks = {name: outputs[name] for name in names}
    if held := names and run.agent.call("outputs.unfinished", run_id=run.id, marks=marks):
        message = "still being written, and so not pulled"
        progress.notice(warning("not-pulled", message, "pull again later", held[:5]))
        names = sorted(set(names) - set(held))
    receiver = Receiver(folder, run.id, written, progress)
    if cut := [name for name in found["cut"] if name in names]:
        progress.notice(warning("unfinished-output", CUT.format(run.id), None, cut[:5]))
        receiver.doubtful = cut
    if names:
        size = show_bytes(sum(outputs[name][0] for name in names))
        progress.step(f"pulling {counted(len(names), 'file')} ({size})")
        try:
            make_folder(folder, top)
            receiver.fetch(run.agent, {name: outputs[name] for name in names})
        except OSError as problem:
            message = f"cannot write to {folder}: {problem.strerror}"
            raise refuse("pull-failed", message, f"ongpu pull {run.id} --to FOLDER") from None
        finally:
            home.remember(f"pulled/{run.id}", records)
    if marks := have | receiver.marks:
        run.agent.call("outputs.mark_pulled", run_id=run.id, marks=marks)
    return Pulled(
        folder,
        len(receiver.marks),
        len(wanted) - len(held or ()),
        len(outputs) - len(chosen(found)),
    )


def comes_only_at_the_end(run: Handle) -> bool:
    return bool(run.agent.call("runs.facts", run_id=run.id)["record"].get("travels"))


def _project_of(run_id: str) -> Path:
    entry = index.entry(run_id)
    known = entry and entry.project
    return Path(known) if known and os.path.isdir(known) else Project.find().root


class Receiver:
    """`written` has, for each name, the site's mark and that of the file that we made of it."""

    def __init__(self, folder: Path, run_id: str, written: Json, progress: Progress) -> None:
        self.folder, self.run_id, self.written, self.progress = folder, run_id, written, progress
        self.marks: Json = {}
        self.doubtful: list[str] = []  # which never replace an earlier copy
        self._file: IO[bytes] | None = None

    def fetch(self, agent: Connection, marks: Json) -> None:
        """A file that was cut off stays hidden, and the next pull goes on with it."""
        staging = self.folder / ".ongpu-pulling"
        self._partials = {
            name: staging
            / hashlib.sha256(repr((self.run_id, name, mark)).encode()).hexdigest()[:24]
            for name, mark in marks.items()
        }
        with _alone_in(self.folder):
            staging.mkdir(exist_ok=True)
            begun = set(staging.iterdir())
            for path in begun - set(self._partials.values()):
                path.unlink()
            offsets = {
                n: path.lstat().st_size for n, path in self._partials.items() if path in begun
            }
            total = sum(mark[0] for mark in marks.values()) - sum(offsets.values())
            self._tally, self._file = Tally(self.progress, total), None
            try:
                agent.call(
                    "outputs.send",
                    on_part=self.take,
                    run_id=self.run_id,
                    marks=marks,
                    offsets=offsets,
                )
            finally:
                if self._file:
                    self._file.close()
            staging.rmdir()

    def take(self, message: Json, data: bytes) -> None:
        if "begin" in message:
            self._partial = self._partials[message["begin"]]
            if self._partial.is_symlink():
                self._partial.unlink()
            self._file = self._partial.open("ab")
            return
        assert self._file
        if "end" not in message:
            self._file.write(data)
            self._tally.add(len(data))
            return
        self._file.close()
        if trouble := self._place(message):
            self.progress.notice(warning("not-pulled", f"{message['end']}: {trouble}"))
        self._partial.unlink(missing_ok=True)

    def _place(self, end: Json) -> str | None:
        name = end["end"]
        if "mark" not in end:
            return str(end.get("problem", "it changed as it was read; pull again"))
        parts = name.split("/")
        if {"", ".", ".."} & set(parts):
            return "that name leads out of the folder"
        path = self.folder.joinpath(*parts)
        for parent in reversed(path.parents[: len(parts) - 1]):
            if parent.is_symlink() or parent.is_file():
                return f"{parent} is in the way"
            parent.mkdir(exist_ok=True)
        if "link" in end:
            target = Path(os.path.normpath(path.parent / end["link"]))
            if os.path.isabs(end["link"]) or not target.is_relative_to(
                os.path.normpath(self.folder)
            ):
                self.marks[name] = end["mark"]  # a link holds nothing that could be lost
                return f"it is a link to {end['link']} on the site, and stays there"
            self._partial.unlink()
            self._partial.symlink_to(end["link"])
        elif end["mode"] & stat.S_IXUSR:
            self._partial.chmod(self._partial.stat().st_mode | stat.S_IXUSR)
        place, tries = path, 0
        while not self._may_replace(place, name):
            tries += 1
            place = path.with_name(
                f"{path.stem}.{self.run_id}{f'-{tries}' * (tries > 1)}{path.suffix}"
            )
        os.replace(self._partial, place)
        self.marks[name] = end["mark"]
        self.written[name] = [end["mark"], _mark(place)]
        return f"yours differs and is kept; the run's is {place.name}" if tries else None

    def _may_replace(self, path: Path, name: str) -> bool:
        if not os.path.lexists(path):
            return True
        if name not in self.doubtful and self.written.get(name, [None])[-1] == _mark(path):
            return True
        if path.is_symlink() or self._partial.is_symlink():
            both = path.is_symlink() and self._partial.is_symlink()
            return both and path.readlink() == self._partial.readlink()
        return path.is_file() and filecmp.cmp(path, self._partial, shallow=False)


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Two pulls would both append to one partial file."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # as on NFS
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def _mark(path: Path) -> list[int]:
    info = path.lstat()
    return [info.st_size, info.st_mtime_ns, info.st_ino]
