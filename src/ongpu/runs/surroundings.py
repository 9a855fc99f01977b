"""What a command would find around it by hand, and so gets in a run: files, variables and git."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from ongpu.model import command, reach, settings
from ongpu.model.findings import Finding
from ongpu.model.reach import Sources
from ongpu.model.settings import Layer
from ongpu.model.tree import Tree
from ongpu.project import mentions
from ongpu.project.root import Project
from ongpu.runs import full_paths, script, shell_variables
from ongpu.runs.full_paths import FullPaths
from ongpu.runs.named_files import Named
from ongpu.sites.config import Site

_ASKS_GIT = re.compile(
    r"""(?<![\w/-])\.?git\b|\bimport (pygit2|dulwich|wandb|mlflow)|\bfrom sacred"""
)
Points = Sequence[dict[str, str]]


@dataclass(frozen=True)
class Surroundings:
    settings: Layer  # with the inputs and variables that were found
    tree: Tree
    sources: Sources  # of the command itself
    variables_read: tuple[str, ...]
    shell: shell_variables.Taken
    full_paths: FullPaths
    asks_git: bool
    findings: tuple[Finding, ...]


def gather(
    merged: Layer,
    project: Project,
    tree: Tree,
    site: Site,
    is_on_the_site: Callable[[str], bool],
    points: Points = (),
    in_place: bool = False,
) -> Surroundings:
    """`points` are a sweep's. With `in_place` the code is the site's, and nothing is sent."""
    root, subfolder = project.root, "." if in_place else project.subfolder
    stated = merged.get("environment", {})
    values = [merged.get("parameters", {}) | point for point in points or [{}]]

    def filled(key: str) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(tuple(command.fill(merged.get(key, ()), x)) for x in values))

    roots = stated.get("paths", {}).get("PYTHONPATH", ())
    from_the_shell = shell_variables.python_path(root, subfolder, tree)
    roots = [*roots, *from_the_shell]
    own = reach.sources(filled("command"), subfolder, tree, roots)
    others = [
        *filled("resume_command"),
        *filled("prepare"),
        *([x] for x in stated.get("post_install", ())),
    ]
    every = dict(own)
    if any(others):
        every |= reach.sources(others, subfolder, tree, roots)
        every[reach.THE_COMMAND] += "\n" + own[reach.THE_COMMAND]
    given = {*stated.get("variables", ()), *merged.get("secrets", ())}
    shell = shell_variables.take(shell_variables.read_by(every), given, site, root, tree)
    variables = shell.sent | stated.get("variables", {})
    named = Named(tree, root, list(merged.get("data", {})), is_on_the_site if site.ssh else None)
    if not in_place:
        commands = (*filled("command"), *filled("resume_command"), *filled("prepare"))
        words = dict.fromkeys(x for one in commands if one for x in _arguments(one))
        short = (x for x in variables.values() if 0 < len(x) < 1000)
        words |= dict.fromkeys(x for x in short if mentions.inside(str(root / subfolder / x), root))
        named.take(
            chain(
                mentions.in_arguments(words, subfolder, root),
                mentions.in_code(every, subfolder, root, tree),
            )
        )
    found: Layer = {"data": named.data} if named.data else {}
    if shell.sent:
        found["environment"] = {"variables": shell.sent}
    if from_the_shell:
        found = settings.merge(found, {"environment": {"paths": {"PYTHONPATH": roots}}})
    paths = FullPaths(
        full_paths.roots_of(root, subfolder), tuple(named.staying), named.moved, not site.ssh
    )
    return Surroundings(
        settings.merge(merged, found),
        named.tree,
        own,
        tuple(shell_variables.read_by(own)),
        shell,
        FullPaths() if in_place else paths,
        any(map(_ASKS_GIT.search, every.values())),
        (*named.findings, *shell.findings),
    )


def _arguments(words: Sequence[str]) -> list[str]:
    """Less a script from outside the project, which would come without what it imports."""
    at = script.position(words)
    return [x for n, x in enumerate(words) if not (n in (0, at) and x.startswith(("/", "../")))]
