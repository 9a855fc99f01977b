"""Which frameworks a list of requirements names, and which of their versions it allows."""

import re
from collections.abc import Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ongpu.model.stack import LINUX

NAMES = {
    "torch": ("torch",),
    "tensorflow": ("tensorflow-gpu", "tensorflow", "tensorflow-cpu"),
    "jax": ("jax",),
}


def stated(lines: Sequence[str], architecture: str = "x86_64") -> dict[str, Requirement]:
    """Return the frameworks that these lines name for Linux. A package named twice is merged."""
    by_name: dict[str, Requirement] = {}
    for line in lines:
        if not re.match(r"(?i)torch|tensorflow|jax", line):
            continue
        try:
            requirement = Requirement(line.partition(" --")[0])
        except InvalidRequirement:
            continue
        if not requirement.marker or requirement.marker.evaluate(
            LINUX | {"platform_machine": architecture}
        ):
            first = by_name.setdefault(canonicalize_name(requirement.name), requirement)
            first.specifier &= requirement.specifier
            first.extras |= requirement.extras
    return {
        framework: by_name[name]
        for framework, names in NAMES.items()
        if (name := next((name for name in names if name in by_name), None))
    }


def pinned(wanted: Requirement) -> str | None:
    exact = (clause.version for clause in wanted.specifier if clause.operator in ("==", "==="))
    return next((version for version in exact if "*" not in version), None)


def admits(specifier: SpecifierSet, minor: str) -> bool:
    named = [clause.version for clause in specifier if clause.version.startswith(f"{minor}.")]
    versions = [*(f"{minor}.{patch}" for patch in range(6)), *(v for v in named if "*" not in v)]
    return any(specifier.contains(version, prereleases=True) for version in versions)
