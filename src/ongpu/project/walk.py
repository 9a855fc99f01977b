"""Which of a project's files travel."""

import os
from collections.abc import Container, Iterator, Sequence
from itertools import chain
from pathlib import Path

from ongpu.model.data import is_under
from ongpu.model.findings import refuse
from ongpu.project import git, ignoring
from ongpu.project.root import PULLED
from ongpu.sites import home

NEVER = {".git", "__pycache__", ".ipynb_checkpoints", PULLED}
ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}


def travelling(root: Path, data: Sequence[str] = ()) -> Iterator[str]:
    """Paths of files, links and empty folders, each once."""
    tracked = dict.fromkeys(git.tracked(root))
    names = chain(tracked, _not_ignored(root, data, tracked))
    if not data:
        return names
    # A link above an input would lead it out of the run.
    return (x for x in names if not any(is_under(x, path) or is_under(path, x) for path in data))


def _not_ignored(root: Path, data: Sequence[str], known: Container[str]) -> Iterator[str]:
    base = os.path.join(root, "")
    ours = {os.path.realpath(path) for path in (home.config(), home.state(), home.local_root())}
    ours |= {base + path for path in data}
    pending: list[tuple[str, list[ignoring.Rules], list[ignoring.Rules]]] = [
        (base, _inherited(root), [])
    ]
    while pending:
        folder, gits, owns = pending.pop()
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError as problem:
            message = f"cannot read the folder {folder}: {problem.strerror}"
            raise refuse("file-not-shipped", message, "name it in .ongpuignore") from None
        if folder != base and ENVIRONMENT_MARKS & entries.keys():
            continue
        if folder != base and not entries and folder[len(base) : -1] not in known:
            yield folder[len(base) : -1]
        if ".gitignore" in entries:
            gits = gits + ignoring.read(folder, Path(folder, ".gitignore"))
        if ".ongpuignore" in entries:
            owns = owns + ignoring.read(folder, Path(folder, ".ongpuignore"))
        rules, inside = gits + owns, folder[len(base) :]
        for name, entry in entries.items():
            is_folder = entry.is_dir(follow_symlinks=False)
            if not is_folder and inside + name in known:
                continue
            path = entry.path + "/" * is_folder
            if name in NEVER or entry.path in ours or ignoring.is_ignored(path, rules):
                continue
            if is_folder:
                pending.append((path, gits, owns))
            else:
                yield path[len(base) :]


def _inherited(root: Path) -> list[ignoring.Rules]:
    top = git.top(root)
    if top is None:
        return []
    rules = [rule for path in git.exclude_files(root) for rule in ignoring.read(str(top), path)]
    for parent in reversed(root.parents):
        if parent.is_relative_to(top):
            rules += ignoring.read(str(parent), parent / ".gitignore")
    # A project in an ignored folder, as under a home that is kept in git, is its own world.
    return [] if root != top and ignoring.is_ignored(f"{root}/", rules) else rules
