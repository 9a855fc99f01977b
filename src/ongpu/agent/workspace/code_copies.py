"""A run's private copy of its code, made before the run holds a GPU.

A copy is a folder with a `tree` of files, and notes that say what each file held when it was made.
When a run ends, the folders that it has left alone become its project's spare copy. The next run's
copy starts from the spare. A file is used again only if its inode and change time are still as
noted.
"""

import hashlib
import os
import stat
import time
from typing import Dict, Iterable, List, Set

from ..base import encoding, fs, parallel, removal, trees
from ..base.debug import ignoring
from ..base.encoding import Json
from ..record.run_folder import COPIES, RunFolder
from ..store import files
from .base import Workspace

LONGEST_KEPT_S = 3 * 86400  # since a scratch purge takes old files, even those of a live run
LARGEST_KEPT = 1 << 20
_NOTES, _TREE = "/notes.json", "/tree"
Notes = Dict[str, List[List[object]]]  # by name: what the file was to hold, and its mark


def _new_spare_path(run: RunFolder) -> str:
    """Return an unused path, since a node may remember which folder a name once stood for."""
    project = hashlib.sha256(encoding.dumps((run.read("run.json") or {}).get("project")))
    return os.path.join(run.root, COPIES, project.hexdigest()[:16] + os.urandom(8).hex())


def _spares_like(spare: str) -> List[str]:
    """Return the spare copies of the same project as `spare`."""
    folder, name = os.path.split(spare)
    alike = (folder + "/" + other for other in fs.names_in(folder) if other[:16] == name[:16])
    return [path for path in alike if removal.is_ours(path) and os.path.isdir(path + _TREE)]


def make(run: RunFolder, code: Json, stats: Json) -> None:
    """Make the run's copy. This runs on the login node, as the run is submitted."""
    wanted = _wanted(code, stats)
    if wanted:
        notes, tree = _take_a_copy(run, wanted), run.own_copy + _TREE
        missing = {name: code[name] for name in wanted if name not in notes}
        notes.update(_notes_of(tree, files.lay_out(run.root, missing, tree, stats), wanted))
        fs.write_json(run.own_copy + _NOTES, notes)


def move_in(run: RunFolder, code: Json, stats: Json, work: str, may_replace: bool) -> None:
    """Put the code into the work folder, or in place of an empty one. A file there stays."""
    wanted = _wanted(code, stats)
    notes = _take_a_copy(run, wanted) if wanted else {}
    if not notes:
        moved: Set[str] = set()
    elif may_replace and not os.listdir(work) and _try_to_move(run.own_copy + _TREE, work):
        moved = set(notes)
    else:
        moved = set(_merge(run.own_copy + _TREE, work, ""))
    notes = {x: notes[x] for x in notes if x in moved or moved & trees.folders_above([x])}
    rest = {name: entry for name, entry in code.items() if name not in notes}
    made = files.lay_out(run.root, rest, work, stats)
    if made:
        fs.write_json(run.own_copy + _NOTES, dict(notes, **_notes_of(work, made, wanted)))


def leave_as_spare(space: Workspace) -> None:
    """Make a spare copy of an ended run's folders that hold nothing but unchanged code."""
    run = space.run
    notes = fs.read_json(run.own_copy + _NOTES) or {}
    spare = _new_spare_path(run)
    unreadable: List[str] = []
    if not any("/" in name for name in notes) or _spares_like(spare):
        return
    present = space.scan(unreadable)
    needless = space.needless(run.read("before.json") or {}, present).intersection(notes)
    untouched = trees.folders_above(needless) - trees.folders_above(set(present) - needless)
    if unreadable or not untouched:
        return
    large = (name for name in needless if present[name][0] > LARGEST_KEPT)
    removal.remove(*map(space.path, large), run.own_copy + _TREE)
    for folder in sorted(untouched):
        if os.path.dirname(folder) not in untouched:
            trees.move(space.path(folder), os.path.join(run.own_copy + _TREE, folder))
    os.mkdir(spare)
    fs.write_json(spare + _NOTES, notes)
    if not _try_to_move(run.own_copy + _TREE, spare + _TREE):
        removal.remove(spare)


def collect(root: str) -> None:
    """Remove the spare copies, and the copies whose run is gone."""
    top = os.path.join(root, COPIES)
    for name in fs.names_in(top):
        path = os.path.join(top, name)
        if removal.is_ours(path) and not os.path.isdir(RunFolder(root, name).path):
            with ignoring(FileNotFoundError):  # in one step, so that no run takes half of it
                os.rename(path + _TREE, fs.spare_name(path + _TREE))
            removal.remove(path)


def _wanted(code: Json, stats: Json) -> Dict[str, List[object]]:
    """Return the kind, hash, mode and time that each regular file of the code should have."""
    stored = (name for name, (kind, _) in code.items() if kind in ("file", "program"))
    return {name: [*code[name], *stats.get(name, ())] for name in stored}


def _notes_of(folder: str, names: List[str], wanted: Dict[str, List[object]]) -> Notes:
    marks = parallel.each(lambda name: trees.mark_of(os.lstat(folder + "/" + name)), names)
    return {name: [wanted[name], list(mark)] for name, mark in zip(names, marks)}


def _take_a_copy(run: RunFolder, wanted: Dict[str, List[object]]) -> Notes:
    """Give the run a tree that has only wanted files, and return their notes.

    The tree is the run's own copy, or else a spare copy, or else empty.
    """
    notes, tree = fs.read_json(run.own_copy + _NOTES), run.own_copy + _TREE
    if notes is None:
        os.makedirs(run.own_copy, exist_ok=True)
        fs.write_json(run.own_copy + _NOTES, {})  # the proof that the folder is ours
        for spare in _spares_like(_new_spare_path(run)):
            if _try_to_move(spare + _TREE, tree):  # or another run was quicker
                _try_to_move(spare + _NOTES, run.own_copy + _NOTES)
                notes = fs.read_json(run.own_copy + _NOTES)
                removal.remove_if_empty(spare)
                break
    kept = _prune(tree, notes or {}, wanted)
    if not kept:
        removal.remove(tree)
        os.mkdir(tree)
    return kept


def _prune(tree: str, notes: Notes, wanted: Dict[str, List[object]]) -> Notes:
    """Remove the files that cannot be used again. Return the notes of the others."""
    unreadable: List[str] = []
    present, usual = trees.walk(tree, unreadable, ()), os.stat(os.path.dirname(tree))
    folders = {name for name, info in present.items() if stat.S_ISDIR(info.st_mode)}
    if unreadable or any(not _has_same_access(present[name], usual) for name in folders):
        return {}
    oldest = time.time() - LONGEST_KEPT_S
    kept = {
        name: notes[name]
        for name, info in present.items()
        if notes.get(name) == [wanted.get(name), trees.mark_of(info)] and info.st_ctime > oldest
    }
    rest = set(present) - set(kept) - trees.folders_above(kept)
    removal.remove(*(tree + "/" + name for name in _outermost(rest)))
    return kept


def _has_same_access(folder: os.stat_result, usual: os.stat_result) -> bool:
    return (folder.st_mode, folder.st_gid) == (usual.st_mode, usual.st_gid)


def _outermost(names: Set[str]) -> Iterable[str]:
    return sorted(name for name in names if os.path.dirname(name) not in names)


def _merge(tree: str, work: str, prefix: str) -> List[str]:
    """Move in the files and folders that the work folder lacks, and return their names."""
    source, target = os.path.join(tree, prefix), os.path.join(work, prefix)
    present, moved = set(os.listdir(target)), []
    for name in os.listdir(source):
        if name not in present:
            if _try_to_move(source + name, target + name):
                moved.append(prefix + name)
        elif all(stat.S_ISDIR(os.lstat(top + name).st_mode) for top in (source, target)):
            moved += _merge(tree, work, prefix + name + "/")
    return moved


def _try_to_move(source: str, target: str) -> bool:
    try:
        os.rename(source, target)
    except OSError:  # as between two of Lustre's servers; then the files are copied
        return False
    return True
