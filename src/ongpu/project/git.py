"""What git knows of a project. Without git, or outside a repository, that is nothing."""

import os
import subprocess
from pathlib import Path

from ongpu.model.status import Git

_TRACKED = ("ls-files", "-z")
_OWN_EXCLUDES = ("config", "--path", "core.excludesFile")
_EXCLUDES = ("rev-parse", "--git-path", "info/exclude")
_STATE = ("status", "--porcelain=v2", "--branch", "--", ".")
_begun: "dict[tuple[Path, tuple[str, ...]], subprocess.Popen[bytes] | None]" = {}


def _start(folder: Path, words: tuple[str, ...]) -> "subprocess.Popen[bytes] | None":
    try:
        return subprocess.Popen(
            ["git", "--no-optional-locks", *words],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return None


def begin(root: Path) -> None:
    """Have git work on all that a run will ask it."""
    for words in (_TRACKED, _OWN_EXCLUDES, _EXCLUDES, _STATE) if top(root) else ():
        _begun[root, words] = _start(root, words)


def _ask(folder: Path, words: tuple[str, ...]) -> str:
    if not (process := _begun.pop((folder, words), None) or _start(folder, words)):
        return ""
    said = process.communicate()[0]
    return "" if process.returncode else os.fsdecode(said)


def top(root: Path) -> Path | None:
    return next((path for path in (root, *root.parents) if os.path.exists(path / ".git")), None)


def tracked(root: Path) -> list[str]:
    """Inside submodules too. A submodule that is not checked out is listed by its own path."""
    names = _ask(root, _TRACKED).split("\0")[:-1] if top(root) else []
    if os.path.exists((top(root) or root) / ".gitmodules"):
        for name in [name for name in names if os.path.exists(f"{root}/{name}/.git")]:
            if not (root / name).is_symlink():
                names += [f"{name}/{inner}" for inner in tracked(root / name)]
    return names


def exclude_files(root: Path) -> list[Path]:
    """The ignore files that lie outside the tree, weakest first."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    own = _ask(root, _OWN_EXCLUDES).strip() or config / "git/ignore"
    local = _ask(root, _EXCLUDES).strip()
    return [root / own, root / local] if local else []


def state(root: Path) -> Git | None:
    if not top(root):
        return None
    lines = _ask(root, _STATE).splitlines()
    commit = lines[0].removeprefix("# branch.oid ") if lines else "(initial)"
    dirty = any(not line.startswith("#") for line in lines)
    return None if commit == "(initial)" else Git(commit, dirty)
