"""The working tree as it is now, named by its files' hashes."""

import hashlib
import os
import stat
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ongpu.model.findings import Error, Finding, refuse, warning
from ongpu.model.tree import Code, Tree
from ongpu.model.units import counted, show_bytes
from ongpu.project.walk import travelling
from ongpu.sites import home

MOST_BYTES = 500_000_000
MOST_FILES = 100_000
SOONER_READ = 1_000_000  # bytes that are read again sooner than all hashes are written
Mark = tuple[int, int, int, int]  # a file's mode, size, and two times


def take(root: Path, force: bool, data: Sequence[str] = ()) -> Tree:
    """`data` are paths that are left out, even if git tracks them."""
    found = _measure(root, force, data)
    cache = f"hashes/{home.key_of(root)}"
    known, kept, unsaved = home.cached(cache) or {}, {}, 0
    settled = time.time_ns() - 2_000_000_000  # a later edit could share a newer file's time
    code: Code = {}
    for name, mark in found.items():
        if (was := known.get(name)) and was[0] == mark:
            code[name], kept[name] = was[1], was
        elif stat.S_ISREG(mode := mark[0]):
            code[name] = ("program" if mode & stat.S_IXUSR else "file", _hash(root, name))
            if mark[-1] < settled:
                kept[name], unsaved = (mark, code[name]), unsaved + mark[1] + 50_000
        elif stat.S_ISLNK(mode):
            code[name] = ("link", _target(root, name))
        elif stat.S_ISDIR(mode):
            code[name] = ("folder", "")
    if unsaved > SOONER_READ:
        home.cache(cache, kept)
    return Tree(code, partial(_read, root), lambda name: os.path.exists(os.path.join(root, name)))


def links_out(code: Code) -> list[Finding]:
    leaving = [f"{n} -> {to}" for n, (kind, to) in code.items() if kind == "link" and to[0] == "/"]
    message = "links that leave the project travel as links, without what they point to"
    fix = "copy it into the project, unless the site has the same path"
    return [warning("file-not-shipped", message, fix, leaving[:5])] if leaving else []


def _measure(root: Path, force: bool, data: Sequence[str]) -> dict[str, Mark]:
    found, base = {}, os.path.join(root, "")
    for name in travelling(root, data):
        try:
            info = os.lstat(base + name)
        except (FileNotFoundError, NotADirectoryError):  # tracked, but deleted
            continue
        found[name] = info.st_mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns
        if len(found) > MOST_FILES and not force:
            raise _too_large(root, found, f"more than {MOST_FILES:,} files")
    size = sum(mark[1] for mark in found.values())
    if size > MOST_BYTES and not force:
        raise _too_large(root, found, f"{show_bytes(size)}; the limit is {show_bytes(MOST_BYTES)}")
    return found


def _too_large(root: Path, found: dict[str, Mark], amount: str) -> Error:
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for name, mark in found.items():
        top = "".join(name.partition("/")[:2])
        sizes[top] += mark[1]
        counts[top] += 1
    largest = [top for top, _ in (counts if len(found) > MOST_FILES else sizes).most_common(5)]
    return refuse(
        "project-too-large",
        f"the project {root} has {amount}",
        f"name {largest[0]} under [data], or in .ongpuignore (`git rm --cached` if git tracks it); "
        "or use --force",
        [f"{show_bytes(sizes[top]):>8}  {top} ({counted(counts[top], 'file')})" for top in largest],
    )


def _read(root: Path, name: str) -> bytes | None:
    return (root / name).read_bytes() if os.path.isfile(root / name) else None


def _hash(root: Path, name: str) -> str:
    try:
        with open(os.path.join(root, name), "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as problem:
        message = f"cannot read {name}: {problem.strerror}"
        raise refuse("file-not-shipped", message, "name it in .ongpuignore") from None


def _target(root: Path, name: str) -> str:
    """Relative if it stays in the project, so that it leads into the run's own copy."""
    folder = os.path.dirname(os.path.join(root, name))
    full = os.path.normpath(os.path.join(folder, os.readlink(root / name)))
    return os.path.relpath(full, folder) if Path(full).is_relative_to(root) else full
