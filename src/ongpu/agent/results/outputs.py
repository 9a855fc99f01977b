"""List a run's outputs and send them to the client."""

import os
import re
from typing import TYPE_CHECKING, Dict, List

from ..base import fs, trees, wire
from ..base.call import Call
from ..base.debug import ignoring
from ..base.encoding import Json
from ..base.file_starts import hash_of_start
from ..control.facts import has_succeeded
from ..record import payloads
from ..record.run_folder import RunFolder
from ..workspace import checkpoints, open_files, torn_files, workspaces
from ..workspace.checkpoints import GROWS
from ..workspace.spool import mirror
from ..workspace.work_folder import OUTSIDE, as_an_output

if TYPE_CHECKING:
    from ..schema.channel_messages import FileEnds
    from ..schema.documents import Outputs

QUIET_S = 60  # a file unchanged for this long counts as written, if no node can be asked
_CHECKPOINT_FOLDER = re.compile(r"(?i)(.*/)?[^/]*(ckpt|checkpoint|step|epoch)\D?\d[^/]*/")


def listing(call: Call, run_id: str) -> "Outputs":
    """Return the run's outputs, and all that the client needs to pull them."""
    run = RunFolder(call.root, run_id)
    workspaces.catch_up(run)
    space = workspaces.of(run)
    is_over = run.is_over()
    unreadable: List[str] = []
    made = space.made(unreadable)
    final = run.read("outputs.json")
    if is_over and any(name.startswith("../") for name in made):  # `finish` was cut short
        with ignoring(OSError):
            space.gather()
        made = space.made()
        unreadable += [name for name in made if name.startswith("../")]
    outputs = space.among_outputs(made)
    pulled = run.read("pulled.json") or {}
    if not is_over:
        above = {as_an_output(name): made[name] for name in made if name.startswith("../")}
        outputs = {**above, **outputs}
    return {
        "outputs": outputs,
        "unreadable": unreadable,
        "overwritten": sorted(set(final or ()) - set(outputs)),
        "wanted": space.wanted(outputs),
        "at_home": payloads.of(space.plan).is_edited_live,
        "cut": torn_files.doubtful(space, outputs),
        "attempt": run.attempt,
        "succeeded": bool(has_succeeded(run)) if is_over else None,
        "in_place": not space.is_private,
        "unpulled": [name for name, mark in outputs.items() if pulled.get(name) != mark],
    }


def made_by(call: Call, run_ids: List[str], paths: List[str]) -> Dict[str, str]:
    """Return those of the runs that have one of the paths as an output, each with that path."""
    made = {}
    for run_id in run_ids:
        names = RunFolder(call.root, run_id).read("ended.json") or ()
        for path in paths:
            if path in names or any(name.startswith(path + "/") for name in names):
                made[run_id] = path
                break
    return made


def unfinished(call: Call, run_id: str, marks: Json) -> List[str]:
    """Return the files that a live run is still writing, but no log: part of a log is useful."""
    run = RunFolder(call.root, run_id)
    if run.is_over() or run.has(run.its("exit.json")):
        return []
    space = workspaces.of(run)
    if not space.sees_the_root:
        return []
    names = open_files.ask(call, space)
    if names is None:
        now = fs.now(call.root)
        names = [name for name, mark in marks.items() if now - mark[1] / 1e9 < QUIET_S]
    still_open = {as_an_output(name) for name in names if not GROWS.search(name)}
    saves = (name for name in still_open if not checkpoints.stays_open(name))
    folders = tuple(match.group() for match in map(_CHECKPOINT_FOLDER.match, saves) if match)
    return [name for name in marks if name in still_open or name.startswith(folders)]


def grown(call: Call, run_id: str, starts: Json) -> List[str]:
    """Return the outputs that begin as the client's copies do. `starts` has a size and a hash."""
    work = workspaces.of(RunFolder(call.root, run_id)).work
    return [x for x, (size, sha) in starts.items() if hash_of_start(work + "/" + x, size) == sha]


def send(call: Call, run_id: str, marks: Json, offsets: Json) -> None:
    """Send the files in `marks`, each from its offset on."""
    space = workspaces.of(RunFolder(call.root, run_id))
    sources = {}
    if any(name.startswith(OUTSIDE) for name in marks):  # a live run's may still lie in `../`
        # Those come first, so that a real `outside/x` wins over `../x`.
        made = sorted(space.made(), key=lambda name: not name.startswith("../"))
        sources = {as_an_output(name): name for name in made}
    call.emit({"type": "private-folders", "modes": trees.private_folders(space.work, marks)})
    for name, mark in marks.items():
        path = os.path.join(space.work, sources.get(name, name))
        offset = offsets.get(name, 0)
        end: FileEnds = {"type": "file-ends", "name": name}
        call.emit({"type": "file-begins", "name": name})
        try:
            if os.path.islink(path):
                end["link"] = mirror.link_target(path, space.work)
            else:
                offset = _send_bytes(call, path, offset, mark[0])
            after = os.lstat(path)
            has_grown = GROWS.search(name) and offset == mark[0] < after.st_size
            if has_grown or [after.st_size, after.st_mtime_ns] == mark:
                end["mark"], end["mode"] = mark, after.st_mode
        except BrokenPipeError:
            raise
        except OSError as error:
            end["problem"] = str(error.strerror)
        call.emit(end)


def _send_bytes(call: Call, path: str, offset: int, size: int) -> int:
    """Send a file from `offset` up to `size`. Return the offset that was reached."""
    with open(path, "rb") as file:
        file.seek(offset)
        while True:
            data = file.read(min(wire.CHUNK, size - offset))
            if not data:
                return offset
            call.emit({"type": "bytes"}, data)
            offset += len(data)


def as_input(call: Call, run_id: str, path: str) -> Json:
    """Return a manifest of the outputs at or under `path`.

    A link that leads out of `path` is listed as the file that it leads to.
    """
    space = workspaces.of(RunFolder(call.root, run_id))
    outputs = space.outputs()
    top = os.path.normpath(os.path.join(space.work, path))
    is_folder = os.path.isdir(top)
    folder = os.path.realpath(top) if is_folder else os.path.dirname(top)
    manifest: Json = {}
    stats: Json = {}

    def add_file(name: str, source: str) -> None:
        info = os.stat(source)
        kind = "program" if info.st_mode & 0o100 else "file"
        manifest[name] = [kind, info.st_size, str(info.st_mtime_ns)]
        stats[name] = [info.st_mode & 0o777, info.st_mtime_ns]

    for output in outputs:
        full = os.path.join(os.path.realpath(space.work), output)
        if is_folder and full.startswith(folder + "/"):
            name = os.path.relpath(full, folder)
            target = mirror.link_target(full, folder) if os.path.islink(full) else "/"
            if target.startswith("/") and os.path.isfile(full):
                add_file(name, full)
            else:
                manifest[name] = ["link", 0, target]
        elif not is_folder and full.endswith("/" + path) and os.path.isfile(top):
            add_file(os.path.basename(top), top)
    harmed = space.harmed(outputs)
    if is_folder:
        manifest.update({name: ["folder", 0, ""] for name in _empty_folders(folder)})
    return {
        "folder": folder,
        "inner": "" if is_folder else os.path.basename(top),
        "cut": checkpoints.with_their_folders(torn_files.doubtful(space, outputs), outputs),
        "manifest": manifest,
        "stats": stats,
        "harmed": harmed,
        "outputs": sorted(outputs)[:2000],
    }


def _empty_folders(top: str) -> List[str]:
    empty = []
    for parent, folders, names in os.walk(top):
        if parent[len(top) :].count("/") > trees.DEEPEST:
            folders.clear()
        if parent != top and not folders and not names:
            empty.append(os.path.relpath(parent, top))
    return empty


def mark_pulled(call: Call, run_id: str, marks: Json) -> None:
    run = RunFolder(call.root, run_id)
    with ignoring(OSError):  # pulling must work on a full disk, since it comes before cleaning
        run.write("pulled.json", dict(run.read("pulled.json") or {}, **marks))
        if run.is_over():
            space = workspaces.of(run)
            space.count_outputs(space.outputs())
            run.note_change()
