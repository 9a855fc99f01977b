"""A job script, as a run stores it."""

import os
import re

import msgspec

from ongpu.model.findings import Finding, info, refuse
from ongpu.model.settings import Layer
from ongpu.model.text import decode

_MARKS = (b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")  # of UTF-8 and UTF-16


class JobScript(msgspec.Struct, frozen=True):
    path: str  # as it was typed
    text: str
    defaults: Layer = {}  # resources, for what the directives leave open
    calls: tuple[str, ...] = ()  # Slurm's programs that it, or code that it leads to, names
    counts_its_tasks: bool = False  # that code reads the size or the ends of its array


def has_directives(data: bytes) -> bool:
    return bool(re.search(r"(?m)^#SBATCH\b", decode(data)))


def mended(data: bytes, path: str) -> tuple[str, list[Finding]]:
    """Return a script's text in the form that sbatch takes. All other bytes stay as they are."""
    text, findings = os.fsdecode(data), []
    if b"\n" not in data:  # as old Macs end their lines
        text = text.replace("\r", "\n")
    if data.startswith(_MARKS) or b"\r\n" in data:
        text = decode(data) if data.startswith(_MARKS[1:]) else text.removeprefix("\ufeff")
        text = re.sub(r"\r+(\n|\Z)", r"\1", text)
        what = "Windows line endings" if b"\r" in data else "a byte order mark"
        message = f"{path} has {what}, so sbatch would refuse it; a mended copy runs"
        findings.append(info("windows-line-endings", message))
    if "\0" in text:
        raise refuse("bad-option", f"{path} is not a text file, and so no job script")
    if not re.match(r"#![ \t]*\S", text):
        message = f"sbatch would refuse {path}, since its first line names no interpreter"
        raise refuse("bad-option", message, "make #!/bin/bash its first line")
    return text, findings
