"""What a requirement of JAX allows.

JAX comes out too often for a table of its releases, so these rules go by version and date.
"""

import re
from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ongpu.advice import frameworks, tables
from ongpu.model.stack import FIRST_RECENT, Build, numbers


def as_named(wanted: Requirement | None, lines: Sequence[str]) -> Build | None:
    """Return JAX's build if the user has chosen its GPU plugin."""
    if not wanted:
        return None
    version = frameworks.pinned(wanted) or ""
    text = " ".join(lines)
    if named := re.search(r"jax[-_]cuda(\d\d)|jax\[[^]]*cuda(\d\d)", text):
        return Build("jax", version, named[1] or named[2])
    is_for_amd = re.search(r"jax[-_]rocm|jax\[[^]]*rocm", text)
    return Build("jax", version, None, rocm="") if is_for_amd else None


def may_have_cuda_13(wanted: Requirement, python: str | None, as_of: str | None) -> bool:
    known = tables.tables().jax
    python = ".".join(map(str, numbers(python or "", 2)))
    if as_of or (python and python not in SpecifierSet(known.pythons_with_13)):
        return False
    first = numbers(known.first_with_13)[1]
    return any(frameworks.admits(wanted.specifier, f"0.{minor}") for minor in range(first, 30))


def has_a_cuda_extra(wanted: Requirement, as_of: str | None) -> bool:
    """Return whether `jax[cuda12]` can be had at that version and on that day."""
    known = tables.tables().jax
    version = frameworks.pinned(wanted)
    if version and numbers(version) < numbers(known.first_with_extra):
        return False
    return not as_of or as_of >= known.released.isoformat()


def old_version(wanted: Requirement | None) -> str | None:
    """Return the newest version that is allowed, if even that one is old."""
    if not (wanted and wanted.specifier):
        return None
    possible = [(0, minor, patch) for minor in range(1, 30) for patch in range(80)]
    admitted = [parts for parts in possible if ".".join(map(str, parts)) in wanted.specifier]
    if not admitted or max(admitted) >= FIRST_RECENT["jax"]:
        return None
    return ".".join(map(str, max(admitted)))
