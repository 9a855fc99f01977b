"""Find the paths that a command and its code mention, among those that are not sent as code."""

import glob
import hashlib
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ongpu.model import reach
from ongpu.model.data import on_the_way_to
from ongpu.model.reach import Sources, Use
from ongpu.model.tree import Tree
from ongpu.project import walk
from ongpu.sites import home

_WRITES = r"(?:>>? *|\bmkdir (?:-p )?|\btee (?:-a )?|(?i:out|save|log)\w*[:= ]+)[\"']?$"
_LEADS_TO_A_FOLDER = (
    r"""(?i)(?:\b(?:ls|cd|find|-d)|(?:dir|path|root|folder|data)\w*["']? *[=:]?) *["']?$"""
)


class Mention(NamedTuple):
    path: str  # from the project's root, or a full path if it lies outside
    by: str  # the source file that mentions it
    is_an_argument: bool = False


def inside(full: str, root: Path) -> str | None:
    """Turn a full path into a path from the project's root. Return None if it lies outside."""
    full = os.path.normpath(full)
    parent, name = os.path.split(full)
    for path in (full, os.path.join(os.path.realpath(parent), name), os.path.realpath(full)):
        if f"{path}/".startswith(os.path.join(root, "")):
            return os.path.relpath(path, root)
    return None


def in_arguments(words: Iterable[str], subfolder: str, root: Path) -> Iterator[Mention]:
    """Yield the existing paths that the command's words name."""
    for word in words:
        value = word.partition("=")[2]
        parts = [] if " " in word else re.split(r"[=,:]", word)
        for part in dict.fromkeys(filter(None, (word, value, word.removeprefix("@"), *parts))):
            if len(part) > 1000 or "://" in word:
                continue
            path = _from_the_root(part, subfolder, root)
            is_a_pattern = "*" in path and path.strip("*/.") and not path.startswith(("/", "../"))
            matches = glob.iglob(path, root_dir=root) if is_a_pattern else [path]
            yield from (
                Mention(x, reach.THE_COMMAND, True) for x in matches if os.path.exists(root / x)
            )


def _from_the_root(path: str, base: str, root: Path) -> str:
    if path.startswith("/"):
        return inside(path, root) or os.path.normpath(path)
    return posixpath.normpath(posixpath.join(base, path))


def options_of(words: Sequence[str]) -> dict[str, str]:
    """Return the value of each option in the words, by the name that argparse would give it."""
    options = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, has_a_value, value = word.partition("=")
        if name.startswith("-"):
            options[name.lstrip("-").replace("-", "_")] = value if has_a_value else following
    return options


def uses_in(source: str, text: str, given: Mapping[str, str]) -> list[Use]:
    if reach.is_python(source, text):
        from ongpu.project import path_uses  # slow to import

        return path_uses.uses(text, given)
    uses = []
    for match in reach.words_in(source, text):
        before = text[max(0, match.start() - 60) : match.start()]
        pattern = re.sub(r"\$\{[^}]*\}|\$\w+", "*", match[1])
        is_a_folder = "/" in pattern or bool(re.search(_LEADS_TO_A_FOLDER, before))
        uses.append(Use(pattern, bool(re.search(_WRITES, before)), is_a_folder))
    return uses


def _parts(text: str) -> list[str]:
    """Return the folders, names and endings in the paths of a text."""
    return [*re.findall(r"[^/\s]*[^/\s\d][^/\s]*", text), *re.findall(r"\.\w+", text)]


class InCode:
    """The paths that the code mentions.

    `read` has the paths that the code may read, and `written` the folders that it writes into.
    """

    def __init__(
        self, sources: Sources, given: Mapping[str, str], subfolder: str, root: Path, tree: Tree
    ) -> None:
        self.subfolder, self.root, self.tree = subfolder, root, tree
        self._globbed: dict[str, list[str]] = {}
        self.read = [Mention(path, path) for path in sources if tree.why_left_out(path)]
        self.written: set[str] = set()
        self.parents: set[str] = set()  # of what it writes
        absent = [x.rstrip("/") for x, why in tree.left_out.items() if why not in walk.NEVER_SENT]
        self.by_name: dict[str, list[str]] = {}
        for path in absent:
            self.by_name.setdefault(posixpath.basename(path), []).append(path)
        if ".env" in self.by_name:
            loading = (path for path, text in sources.items() if "load_dotenv()" in text)
            self.read += [Mention(".env", source) for source in loading]
        # A path to an absent file or to a link has one of these parts, so most files need no parse.
        self.telling = {"..", *(x for path in (*absent, *tree.links) for x in _parts(path))}
        self._scan(sources, given)

    def _is_telling(self, text: str) -> bool:
        return not self.telling.isdisjoint(_parts(text))

    def _scan(self, sources: Sources, given: Mapping[str, str]) -> None:
        """Take the uses of paths from each source that may matter, with a cache of the parses."""
        is_given = self._is_telling(" ".join(given.values()))
        name = f"path-uses/{home.key_of(self.root)}"
        known = None  # read from the cache when it is first needed
        kept = {}
        for source, text in sources.items():
            quoted = " ".join(match[1] for match in reach.words_in(source, text))
            if not (self._is_telling(quoted) or (is_given and "add_argument" in text)):
                continue
            if known is None:
                known = home.cached(name) or {}
            key = hashlib.sha256(repr((source, text, given)).encode()).digest()
            if key in known:
                kept[key] = known[key]
            else:
                kept[key] = list(map(tuple, uses_in(source, text, given)))
            self._take(source, [Use(*fields) for fields in dict.fromkeys(kept[key])])
        if kept and kept.keys() != (known or {}).keys():
            home.cache(name, kept)

    def _take(self, source: str, uses: Collection[Use]) -> None:
        uses = [use for use in uses if self._is_telling(use.pattern)]
        bases = dict.fromkeys((self.subfolder, posixpath.dirname(source) or ".", "."))
        for use in (use for use in uses if use.writes):
            for path in self._paths(use.pattern, bases):
                if link := next((x for x in on_the_way_to(path) if x in self.tree.links), None):
                    self.read.append(Mention(link, source))  # the link needs its target in the run
                else:
                    self.written.update((path, posixpath.dirname(path)))
                    self.parents.add(posixpath.dirname(path))
        for use in (use for use in uses if not use.writes):
            for path in self._paths(use.pattern, bases):
                for match in self._matches(path):
                    is_a_folder = os.path.isdir(self.root / match)
                    if not is_a_folder or (use.may_be_a_folder and match not in self.written):
                        self.read.append(Mention(match, source))

    def _paths(self, pattern: str, bases: Iterable[str]) -> Iterator[str]:
        """Yield the pattern as seen from each base. A pattern that is nearly all `*` gives none."""
        first, slash, rest = re.sub(r"^(\.\.?/)+", "", pattern).partition("/")
        if pattern.startswith("/") or "\0" in pattern or not first:
            return
        if first.strip("*") and not (pattern.startswith("..") and first.startswith("*")):
            yield from dict.fromkeys(posixpath.normpath(posixpath.join(x, pattern)) for x in bases)
        elif slash and "*" not in rest and not pattern.startswith(".."):
            named = self.by_name.get(posixpath.basename(rest), ())
            yield from (path for path in named if f"/{path}".endswith(f"/{rest}"))
            yield posixpath.normpath(rest)

    def _matches(self, path: str) -> Iterator[str]:
        if "*" in path:
            pattern = glob.escape(path).replace("[*]", "*")
            if path not in self._globbed:
                self._globbed[path] = sorted(
                    glob.iglob(pattern, root_dir=self.root, recursive=True)
                )
            yield from self._globbed[path]
        elif self.tree.code.get(path, ("link",))[0] == "link" and os.path.exists(self.root / path):
            yield path
