"""Work out what a job's `[data]` means for its code, and check it before anything is sent."""

import os
import posixpath
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path

from ongpu.model import extras
from ongpu.model.data import is_under, source_of
from ongpu.model.findings import Finding, error, nearest
from ongpu.model.settings import Layer


def from_the_root(given: Layer, subfolder: str) -> Layer:
    """Make the options' paths count from the project's root, as a job file's do."""

    def moved(table: Layer) -> Layer:
        source = source_of(table)
        if source.kind != "local" or source.where.startswith(("/", "~")):
            return table
        return table | {"source": posixpath.normpath(posixpath.join(subfolder, source.where))}

    stated = given.get("data", {}).items()
    return given | {
        "data": {posixpath.normpath(f"{subfolder}/{path}"): moved(table) for path, table in stated}
    }


def not_code(settings: Layer, root: Path) -> list[str]:
    """Return the project's paths that are sent as data, or that data takes the place of."""
    paths = list(settings.get("data", {}))
    for source in map(source_of, settings.get("data", {}).values()):
        path = Path(os.path.normpath(root / os.path.expanduser(source.where)))
        if source.kind == "local" and root in path.parents:
            paths.append(path.relative_to(root).as_posix())
    return paths


def faults(settings: Layer, root: Path, in_place: bool) -> Iterator[Finding]:
    stated = settings.get("data", {})
    if in_place and (stated or settings.get("prepare")):
        message = "--in-place adds nothing to its folder, so it takes neither [data] nor `prepare`"
        yield error("bad-option", message, "run it from the project, and ongpu sends the code")
    for inner, outer in permutations(stated, 2):
        if is_under(inner, outer):
            yield error(
                "bad-data",
                f"the input {inner} lies inside the input {outer}",
                "put them side by side",
            )
    for path, source in zip(stated, map(source_of, stated.values()), strict=True):
        place = root / os.path.expanduser(source.where)
        hidden = [file.name for file in (root / path).glob("*.py")] if source.kind != "git" else []
        if hidden and os.path.realpath(place) != os.path.realpath(root / path):
            message = f"the input {path} takes the place of your folder {path}, which has code"
            yield error("file-not-shipped", message, f"put it at {path}/NAME", hidden[:5])
        if source.kind == "local" and not os.path.exists(place):
            fix = f"if it is on the site, write site:{source.where}"
            if os.path.isdir(place.parent) and (
                close := nearest(place.name, os.listdir(place.parent))
            ):
                fix = f"did you mean {Path(source.where).with_name(close)}?"
            if source.where.endswith("#extract") and os.path.exists(str(place).rpartition("#")[0]):
                fix = 'in a job file, write { path = "FILE", extract = true }'
            yield error("bad-data", f"{path}: there is no {source.where} on this machine", fix)
        elif source.kind in ("bucket", "hub") and not extras.has(
            extra := source.where.partition(":")[0]
        ):
            yield error(
                "extra-missing", f"{source} needs ongpu's `{extra}` extra", extras.how_to_get(extra)
            )
