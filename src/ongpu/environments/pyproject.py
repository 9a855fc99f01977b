"""Dependencies in TOML: `pyproject.toml`, `uv.lock`, and a script's inline metadata."""

import hashlib
import posixpath
import re
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from ongpu.model.findings import refuse
from ongpu.model.stack import LINUX
from ongpu.model.text import decode, parse_toml
from ongpu.model.tree import Tree
from ongpu.sites import home


class _Project(msgspec.Struct, rename="kebab"):
    name: str | None = None
    dependencies: list[str] | None = None
    requires_python: str | None = None
    dynamic: list[str] = []
    scripts: dict[str, str] = {}


class _Index(msgspec.Struct):
    url: str
    name: str | None = None
    default: bool = False
    explicit: bool = False


class _Uv(msgspec.Struct):
    package: bool | None = None
    index: list[_Index] = []
    sources: dict[str, Any] = {}


class _Tool(msgspec.Struct):
    uv: _Uv = msgspec.field(default_factory=_Uv)
    poetry: dict[str, Any] = {}


class Metadata(msgspec.Struct, rename="kebab"):
    project: _Project = msgspec.field(default_factory=_Project)
    tool: _Tool = msgspec.field(default_factory=_Tool)
    build_system: dict[str, Any] | None = None

    @property
    def lists_dependencies(self) -> bool:
        indirect = "dependencies" in self.project.dynamic or "dependencies" in self.tool.poetry
        return bool(self.project.dependencies) or indirect

    def _sources(self) -> dict[str, dict[str, Any]]:
        """Of a package's sources, the one for Linux."""
        found: dict[str, dict[str, Any]] = {}
        for name, stated in self.tool.uv.sources.items():
            for one in stated if isinstance(stated, list) else [stated]:
                if isinstance(one, dict) and "extra" not in one and _holds(one.get("marker")):
                    found.setdefault(canonical(name), one)
        return found

    def indexes(self) -> list[str]:
        chosen = [source.get("index") for source in self._sources().values()]
        return [
            f"--{'' if i.default else 'extra-'}index-url {i.url}"
            for i in self.tool.uv.index
            if not i.explicit or i.name in chosen
        ]

    def lines(self) -> list[str]:
        return [*self.indexes(), *map(self._from_its_source, self.project.dependencies or ())]

    def _from_its_source(self, line: str) -> str:
        parts = re.fullmatch(r"\s*([\w.-]+)\s*(\[.*?\])?[^;]*(;.*)?", line)
        source = parts and self._sources().get(canonical(parts[1]))
        if not parts or not isinstance(source, dict):
            return line
        name, extras, marker = parts[1], parts[2] or "", f" {parts[3]}" if parts[3] else ""
        if "path" in source:
            return f"{posixpath.join('.', str(source['path']))}{extras}{marker}"
        at = next((f"@{source[key]}" for key in ("rev", "tag", "branch") if key in source), "")
        url = f"git+{source['git']}{at}" if "git" in source else source.get("url")
        inner = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        return f"{name}{extras} @ {url}{inner}{marker}" if url else line

    def is_a_package(self, tree: Tree, folder: str) -> bool:
        """Whether the code must be installed before it can be imported or run."""
        if self.tool.uv.package is not None or not (self.project.name or self.build_system):
            return bool(self.tool.uv.package)
        source = re.escape(posixpath.join(folder, "src")) + r"/\w+/__init__\.py"
        in_src = any(re.fullmatch(source, name) for name in tree.code)
        indirect = self.lists_dependencies and not self.project.dependencies
        return bool(self.build_system or self.project.scripts) or in_src or indirect


def _holds(marker: object) -> bool:
    from packaging.markers import InvalidMarker, Marker

    try:
        return marker is None or Marker(str(marker)).evaluate(LINUX)
    except InvalidMarker:
        return False


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def read(tree: Tree, path: str) -> Metadata | None:
    data = tree.read(path)
    return None if data is None else _convert(_parse(decode(data), path), path)


def inline(tree: Tree, script: str) -> Metadata | None:
    text = decode(tree.read(script) or b"")
    block = re.search(r"^# /// script *\n((?:#.*\n)*?)# /// *$", text, re.M)
    if not block:
        return None
    table = _parse(re.sub(r"(?m)^# ?", "", block[1]), f"the `# /// script` block of {script}")
    return _convert({"project": table, "tool": table.get("tool", {})}, script)


def _parse(text: str, name: str) -> dict[str, Any]:
    return parse_toml(text, name, "bad-requirements")


def _convert(table: dict[str, Any], name: str) -> Metadata:
    try:
        return msgspec.convert(table, Metadata)
    except msgspec.ValidationError as problem:
        message = f"{name}: {str(problem).replace('`$.', '`')}"
        raise refuse("bad-requirements", message, 'write dependencies = ["numpy"]') from None


def locked(tree: Tree, folder: str, metadata: Metadata) -> list[str] | None:
    """The lines that `uv.lock` stands for, or None if `pyproject.toml` has moved on."""
    path = posixpath.join(folder, "uv.lock")
    texts = {
        name: decode(tree.read(posixpath.join(folder, name)) or b"")
        for name in ("pyproject.toml", "uv.lock")
    }
    kept = f"exports/{hashlib.sha256(repr(texts).encode()).hexdigest()[:16]}"
    if lines := home.recall(kept):
        return list(lines)
    if not _covers(_parse(texts["uv.lock"], path), metadata):
        return None
    from ongpu.environments import tools  # slow to import

    with tempfile.TemporaryDirectory() as copy:
        for name, text in texts.items():
            Path(copy, name).write_text(text, "utf-8")
        done = tools.uv_here(
            "export", "--frozen", "--no-hashes", "--no-header", "-q", "--directory", copy
        )
    if done.returncode:
        raise refuse(
            "bad-requirements", f"cannot read {path}", "uv lock", done.stderr.splitlines()[:5]
        )
    lines = [*metadata.indexes(), *done.stdout.splitlines()]
    home.remember(kept, lines)
    return lines


def _covers(lock: dict[str, Any], metadata: Metadata) -> bool:
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.specifiers import SpecifierSet

    own = canonical(metadata.project.name or "")
    try:
        entry: Any = next((one for one in lock.get("package", ()) if one["name"] == own), {})
        listed = entry.get("metadata", {}).get("requires-dist", ())
        return all(
            any(
                was["name"] == canonical(wanted.name)
                and set(map(canonical, wanted.extras)) <= set(was.get("extras", ()))
                and (
                    was.keys() & {"git", "url", "path", "editable", "directory"}
                    or SpecifierSet(was.get("specifier", "")) == wanted.specifier
                )
                for was in listed
            )
            for wanted in map(Requirement, metadata.project.dependencies or ())
        )
    except (InvalidRequirement, KeyError, TypeError, AttributeError):
        return False
