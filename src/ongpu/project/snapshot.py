"""The working tree as it is now, named by its files' hashes."""

import hashlib
import os
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ongpu.model import credentials
from ongpu.model.data import is_under
from ongpu.model.findings import Error, Finding, info, refuse
from ongpu.model.tree import Code, Stats, Tree
from ongpu.model.units import counted, show_bytes
from ongpu.project.walk import A_CREDENTIAL, Walk
from ongpu.sites import home

MOST_BYTES = 500_000_000
MOST_FILES = 100_000
SOONER_READ = 1_000_000  # bytes that are read again sooner than all hashes are written
Mark = tuple[int, int, int, int]  # a file's mode, size, and two times


def take(root: Path, force: bool, data: Sequence[str] = ()) -> Tree:
    """`data` are paths that are left out, even if git tracks them."""
    if credentials.is_a_folder_of_keys(str(root)):
        message = f"{root} is a folder of keys and logins, so ongpu does not send it as a project"
        raise refuse("bad-option", message, "go to your project's folder")
    if credentials.is_a_home(root):
        message = f"{root} is a home or holds one, so ongpu does not send it as a project"
        fix = "go to your project's folder; or move the code into a folder of its own"
        if os.path.exists(root / "ongpu.toml"):
            fix = f"move {root / 'ongpu.toml'} and the code into a folder of their own"
        raise refuse("bad-option", message, fix)
    walk = Walk(root, data)
    found = _measure(root, force, walk)
    code = _named(root, found)
    stats = {
        n: (mark[0] & 0o777 | 0o400, mark[2]) for n, mark in found.items() if stat.S_ISREG(mark[0])
    }
    findings = [*walk.findings, *_guard_secrets(walk, code, stats)]
    read, exists = partial(_read, root), partial(_exists, root)
    return Tree(code, read, exists, stats, walk.left_out, tuple(findings), walk.holds_back)


def with_files(tree: Tree, root: Path, names: Iterable[str]) -> Tree:
    """With these too, which git ignores. A private key among them stays."""
    found = _measure(root, True, names)
    added = {n: x for n, x in _named(root, found, "named").items() if x[0] != "key"}
    stats = {
        n: (x[0] & 0o777 | 0o400, x[2])
        for n, x in found.items()
        if n in added and stat.S_ISREG(x[0])
    }
    left_out = {n: why for n, why in tree.left_out.items() if n not in added}
    return replace(tree, code=tree.code | added, stats=tree.stats | stats, left_out=left_out)


def _exists(root: Path, name: str) -> bool:
    return os.path.exists(os.path.join(root, name))


def _named(root: Path, found: dict[str, Mark], kind: str = "contents") -> Code:
    """A private key gets the kind `key`, for `_guard_secrets` to deal with."""
    cache = f"{kind}/{home.key_of(root)}"
    known, kept, unsaved = home.cached(cache) or {}, {}, 0
    settled = time.time_ns() - 2_000_000_000  # a later edit could share a newer file's time
    code: Code = {}
    for name, mark in found.items():
        if (was := known.get(name)) and was[0] == mark:
            code[name], kept[name] = was[1], was
        elif stat.S_ISREG(mode := mark[0]):
            digest, is_a_key = _hash(root, name)
            code[name] = (
                "key" if is_a_key else "program" if mode & stat.S_IXUSR else "file",
                digest,
            )
            if mark[-1] < settled:
                kept[name], unsaved = (mark, code[name]), unsaved + mark[1] + 50_000
        elif stat.S_ISLNK(mode):
            code[name] = ("link", _target(root, name))
        elif stat.S_ISDIR(mode):
            code[name] = ("folder", "")
    if unsaved > SOONER_READ:
        home.cache(cache, kept)
    return code


def _guard_secrets(walk: Walk, code: Code, stats: Stats) -> Iterator[Finding]:
    """Take private keys out of `code`, and make the secrets that do travel private."""
    for name in [name for name, (kind, _) in code.items() if kind == "key"]:
        if name in walk.asked_for or any(is_under(name, one) for one in walk.asked_for):
            code[name], stats[name] = ("file", code[name][1]), (0o600, stats[name][1])
        else:
            walk.left_out[name] = A_CREDENTIAL
            del code[name], stats[name]
    if kept := sorted(name for name, why in walk.left_out.items() if why == A_CREDENTIAL):
        fix = f"if the job needs one, put !{kept[0]} in .ongpuignore; or use --secret"
        yield credentials.kept_home(kept, fix)
    dotenvs = sorted(filter(credentials.is_a_dotenv, stats))
    for name in (*dotenvs, *filter(credentials.is_named_so, walk.asked_for & stats.keys())):
        stats[name] = (0o600, stats[name][1])
    if unasked := [name for name in dotenvs if name not in walk.asked_for]:
        message = f"{', '.join(unasked[:5])} travels, and only you can read it there"
        yield info("dotenv-sent", message, f"to keep it here, put {unasked[0]} in .ongpuignore")


def _measure(root: Path, force: bool, names: Iterable[str]) -> dict[str, Mark]:
    found, base = {}, os.path.join(root, "")
    for name in names:
        try:
            seen = os.lstat(base + name)
        except (FileNotFoundError, NotADirectoryError):  # it went as we looked
            continue
        found[name] = seen.st_mode, seen.st_size, seen.st_mtime_ns, seen.st_ctime_ns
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
        f"name {largest[0]} under [data], or in .ongpuignore; or use --force",
        [f"{show_bytes(sizes[top]):>8}  {top} ({counted(counts[top], 'file')})" for top in largest],
    )


def _read(root: Path, name: str, most: int) -> bytes | None:
    if not os.path.isfile(root / name):
        return None
    with open(root / name, "rb") as file:
        return file.read(min(most, os.fstat(file.fileno()).st_size))


def _hash(root: Path, name: str) -> tuple[str, bool]:
    """And whether it is a private key."""
    try:
        with open(os.path.join(root, name), "rb") as file:
            start = file.read(credentials.LARGEST_KEY + 1)
            digest = hashlib.sha256(start)
            if len(start) > credentials.LARGEST_KEY:
                hashlib.file_digest(file, lambda: digest)
            return digest.hexdigest(), credentials.is_a_key(name, start)
    except OSError as problem:
        message = f"cannot read {name}: {problem.strerror}"
        raise refuse("file-not-shipped", message, "name it in .ongpuignore") from None


def _target(root: Path, name: str) -> str:
    """Relative if it stays in the project, so that it leads into the run's own copy."""
    folder = os.path.dirname(os.path.join(root, name))
    full = os.path.normpath(os.path.join(folder, os.readlink(root / name)))
    return os.path.relpath(full, folder) if Path(full).is_relative_to(root) else full
