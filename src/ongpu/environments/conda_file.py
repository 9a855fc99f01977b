"""`environment.yml`, and the lists that `conda list --export` writes."""

import re
from dataclasses import dataclass, field
from typing import Any

from ongpu.model import extras, settings
from ongpu.model.findings import Error, choose_from, refuse
from ongpu.model.tree import Tree

LARGEST = 128 << 10  # bytes


@dataclass
class CondaFile:
    specs: list[str] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)
    pip: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def python(self) -> str | None:
        found = (re.match(r"python ?(?:==?| ) ?(3\.\d+)", spec) for spec in self.specs)
        return next((match[1] for match in found if match), None)


def read(tree: Tree, path: str) -> CondaFile:
    text = tree.text(path, LARGEST)
    if text is None:
        message = f"environment.conda names {path}, which is not there"
        raise refuse("bad-requirements", message, "give a file's path, or a list of packages")
    if path.endswith(".txt"):
        lines = (line.partition("#")[0].strip() for line in text.split("\n"))
        return CondaFile([line for line in lines if line])
    document = _parse(text, path)
    found = CondaFile(channels=_texts(document.get("channels"), path, "channels"))
    listed = document.get("dependencies")
    if not listed or not isinstance(listed, list):
        near = choose_from("dependencies", document)
        hint = f" (is {near[13:-1]} a slip?)" if near.startswith("did") and not listed else ""
        raise _wrong(path, f"it has no list of dependencies{hint}")
    for item in listed:
        if isinstance(item, dict) and list(item) == ["pip"]:
            found.pip += _texts(item["pip"], path, "pip")
        else:
            found.specs += _texts([item], path, "dependencies")
    rule = settings.ENVIRONMENT["variables"]
    stated = document.get("variables") or {}
    found.variables = settings.validate(
        stated, rule, "bad-requirements", lambda _: f"{path}: variables"
    )
    found.specs = found.specs or ["python"]
    return found


def _parse(text: str, path: str) -> dict[str, Any]:
    extras.require("conda", path)
    import yaml

    try:
        if any(isinstance(one, yaml.AliasToken) for one in yaml.scan(text)):  # a few make billions
            raise _wrong(path, "it has a YAML alias")
        document = yaml.load(text, yaml.BaseLoader)  # all text: 3.10 is not 3.1
    except (yaml.YAMLError, RecursionError) as problem:
        fix = "indent with spaces, and start each package's line with `- `"
        said = str(problem).splitlines()[:4]
        raise refuse("bad-requirements", f"{path} is not valid YAML", fix, said) from None
    if not isinstance(document, dict):
        raise _wrong(path, "it has no list of dependencies")
    return document


def _texts(items: Any, path: str, key: str) -> list[str]:
    if not isinstance(items or [], list) or not all(isinstance(one, str) for one in items or []):
        raise _wrong(path, f"{key}: {str(items)[:60]} is not a list of names")
    return [item.strip() for item in items or [] if item.strip()]


def _wrong(path: str, cause: str) -> Error:
    fix = "write `dependencies:`, and under it lines like `- numpy=1.26`"
    return refuse("bad-requirements", f"{path}: {cause}", fix)
