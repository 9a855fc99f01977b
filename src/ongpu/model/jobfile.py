"""Read `ongpu.toml`, and other settings files that carry a `format`."""

from pathlib import Path
from typing import Any

from ongpu.model import data, settings
from ongpu.model.findings import refuse
from ongpu.model.settings import Layer, Rule
from ongpu.model.text import decode, parse_toml

NAME = "ongpu.toml"
FORMAT = 1
LARGEST = 1 << 20


def read(path: Path) -> Layer:
    rules = {**settings.JOB, "on": settings.Each(settings.label, settings.JOB)}
    rules["uploads"] = settings.list_of(data.target)
    return read_settings(path, rules, "bad-job-file")


def read_settings(path: Path, rules: dict[str, Rule], code: str) -> Layer:
    shown = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST + 1)
    except OSError as problem:
        raise refuse(code, f"cannot read {shown}: {problem.strerror}", "check the path") from None
    if len(content) > LARGEST:
        raise refuse(code, f"{shown} is over 1 MB, so it is no settings file", "check the path")
    document = parse_toml(decode(content), shown, code)
    _check_format(document.pop("format", FORMAT), shown, code)
    layer: Layer = settings.validate(document, rules, code, lambda at: f"{shown}: {'.'.join(at)}")
    return layer


def _check_format(found: Any, shown: str, code: str) -> None:
    if type(found) is not int or found < 1:
        raise refuse(
            code, f"{shown}: format: {found!r} is not a format", f"write format = {FORMAT}"
        )
    if found > FORMAT:
        message = f"{shown} has format {found}, and this ongpu reads format {FORMAT}"
        raise refuse("newer-format", message, "upgrade ongpu")
