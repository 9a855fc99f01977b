"""The paths that a command and its code mention, among those that do not travel as code."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ongpu.model import reach
from ongpu.model.reach import Sources
from ongpu.model.tree import Tree

# What stands just before and just after a name that is only written to.
_WRITES_BEFORE = re.compile(
    r"(?:\b(?:save|savez\w*|savetxt|savefig|imwrite|imsave|to_\w+|save_\w+|dump|makedirs|mkdir|"
    r"SummaryWriter)\((?:[^()\n]|\([^()\n]*\))*|(?<![>\d])\d?> *|\bmkdir (?:-p )?)[\"']?$"
)
_WRITES_AFTER = re.compile(r"""\)?\s*,\s*(mode\s*=\s*)?["'][wx][bt+]*["']|\)\.(write_|mkdir)""")
_LEADS_TO_A_FOLDER = re.compile(
    r"""(?i)(?:(?:listdir|scandir|walk|Path|join|glob|Folder|isdir|exists)\([^()\n]*|/ *f?"""
    r"""|(?:dir|path|root|folder)\w*["']? *[=:,][^\n]{0,40})["']?$"""
)


class Mention(NamedTuple):
    path: str  # from the project's root, or a full one outside it
    by: str  # a source's path
    is_an_argument: bool = False


def inside(full: str, root: Path) -> str | None:
    """A full path, from the project's root; None if it lies outside."""
    full = os.path.normpath(full)
    parent, name = os.path.split(full)
    for path in (full, os.path.join(os.path.realpath(parent), name), os.path.realpath(full)):
        if f"{path}/".startswith(os.path.join(root, "")):
            return os.path.relpath(path, root)
    return None


def in_arguments(words: Iterable[str], subfolder: str, root: Path) -> Iterator[Mention]:
    for word in words:
        value = word.partition("=")[2]
        parts = [] if " " in word else re.split(r"[=,:]", word)
        for part in dict.fromkeys(filter(None, (word, value, word.removeprefix("@"), *parts))):
            if len(part) > 1000 or "://" in word:
                continue
            path = _from_the_root(os.path.expanduser(part), subfolder, root)
            matches = glob.iglob(path, root_dir=root) if "*" in path else [path]
            yield from (
                Mention(x, reach.THE_COMMAND, True) for x in matches if os.path.exists(root / x)
            )


def _from_the_root(path: str, base: str, root: Path) -> str:
    if path.startswith("/"):
        return inside(path, root) or os.path.normpath(path)
    return posixpath.normpath(posixpath.join(base, path))


def in_code(sources: Sources, subfolder: str, root: Path, tree: Tree) -> Iterator[Mention]:
    """A name may count from several folders, or be joined to one, so each is tried."""
    links = {name for name, (kind, to) in tree.code.items() if kind == "link" and to[0] == "/"}
    absent = {name.rstrip("/") for name in tree.left_out} | links
    above = {name[:at] for name in absent for at in range(len(name)) if name[at] == "/"}
    by_name: dict[str, list[str]] = {}
    for name in (name for name in tree.left_out if not name.endswith("/")):
        by_name.setdefault(posixpath.basename(name), []).append(name)
    yield from (Mention(path, path) for path in sources if tree.why_left_out(path))
    for source, text in sources.items():
        if re.search(r"\bload_dotenv\(\)", text) and ".env" in absent:
            yield Mention(".env", source)
        for match in reach.words_in(source, text):
            word, before = match[1], text[max(0, match.start(1) - 120) : match.start(1)]
            for path in _readings(word, (subfolder, posixpath.dirname(source), "."), by_name):
                parents = (path[:at] for at, letter in enumerate(path + "/") if letter == "/")
                if not (path.startswith("../") or path in above or absent.intersection(parents)):
                    continue
                writes = _WRITES_BEFORE.search(before) or _WRITES_AFTER.match(text, match.end())
                if writes and path not in links:
                    continue
                is_a_path = "/" in word or path in links or _LEADS_TO_A_FOLDER.search(before)
                for found in glob.iglob(path, root_dir=root) if "*" in path else [path]:
                    if os.path.isfile(root / found) or (is_a_path and os.path.isdir(root / found)):
                        yield Mention(found, source)


def _readings(word: str, bases: Iterable[str], by_name: dict[str, list[str]]) -> Iterator[str]:
    if word.startswith("/") or "\0" in word:
        return
    # `f"{folder}/stats.json"` is known by its end, and `f"data/{name}.csv"` by its start.
    yield from by_name.get(posixpath.basename(word), ()) if re.search(r"^[^/]+$|[{$]", word) else ()
    pattern = re.sub(r"\$?\{[^}]*\}|\$\w+|%[sd]", "*", word)
    if not pattern.startswith("*"):
        yield from dict.fromkeys(posixpath.normpath(posixpath.join(x, pattern)) for x in bases)
    elif re.fullmatch(r"\*\.\w+", word):
        yield from (x for name, paths in by_name.items() if name.endswith(word[1:]) for x in paths)
