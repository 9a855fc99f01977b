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

_ASKS_GIT = re.compile(r"""(?<![\w/-])\.?git\b|\b(pygit2|dulwich|wandb|mlflow|sacred)\b""")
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
    added: frozenset[str]  # the files that travel only since they are named
    prepare_reads: tuple[str, ...]  # what its code names on the site, and `git` if it asks that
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
        options = mentions.options_of(next(iter(commands), ()))
        in_code = mentions.InCode(every, options, subfolder, root, tree)
        # Of a folder that the code writes into, only what it also reads is needed.
        arguments = mentions.in_arguments(words, subfolder, root)
        inputs = (
            x for x in arguments if not (x.path in in_code.written and (root / x.path).is_dir())
        )
        named.take(chain(inputs, in_code.read))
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
        frozenset(named.tree.code.keys() - tree.code.keys())
        if named.tree is not tree
        else frozenset(),
        tuple(
            _outside(
                reach.sources(filled("prepare"), subfolder, tree, roots), variables, named.tree
            )
        )
        if merged.get("prepare")
        else (),
        (*named.findings, *shell.findings),
    )


def _outside(sources: Sources, variables: dict[str, str], tree: Tree) -> list[str]:
    """Full paths that it may read: in its text, in its variables, and behind links."""
    uses = [use for path, text in sources.items() for use in mentions.uses_in(path, text, {})]
    paths = [use.pattern.partition("*")[0] for use in uses if not use.writes]
    paths += [variables[name] for name in shell_variables.read_by(sources) if name in variables]
    parts = {part for path in paths for part in path.split("/")}
    paths += [
        to
        for name, (kind, to) in tree.code.items()
        if kind == "link" and name.split("/")[-1] in parts
    ]
    full = {x for x in paths if re.match(r"/(?!dev/|proc/|sys/|usr/|bin/|etc/)[^/]+/[^/]", x)}
    return sorted(full) + ["git"] * any(map(_ASKS_GIT.search, sources.values()))


def _arguments(words: Sequence[str]) -> list[str]:
    """Less a script from outside the project, which would come without what it imports."""
    at = script.position(words)
    return [x for n, x in enumerate(words) if not (n in (0, at) and x.startswith(("/", "../")))]
