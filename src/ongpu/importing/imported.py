"""What was read from a submit file."""

import re
from dataclasses import dataclass, field
from typing import Any

from ongpu.model import settings
from ongpu.model.findings import Error, Finding, info, warning
from ongpu.model.settings import Layer
from ongpu.model.units import show_memory, show_time


@dataclass
class Imported:
    """The settings that were read, with None for what the file does not set. Sizes are per node."""

    command: list[str] | None = None
    nodes: int | None = None
    gpus: int | None = None
    gpu_type: str | None = None
    cpus: int | None = None
    memory_mb: int | None = None
    time_s: int | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    modules: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    more: Layer = field(default_factory=dict)  # the rest of the job file
    inherits: str | None = None  # the line that hands the job the submitter's environment
    is_the_script: bool = False  # the command is the job script itself, with its own directives

    def put(self, *at: str, value: Any) -> None:
        self._table(at[:-1])[at[-1]] = value

    def add(self, *at: str, value: Any) -> None:
        self._table(at[:-1]).setdefault(at[-1], []).append(value)

    def _table(self, at: tuple[str, ...]) -> Layer:
        table = self.more
        for key in at:
            table = table.setdefault(key, {})
        return table

    def ignored(self, text: str, why: str) -> None:
        """Warn of text that the scheduler itself would ignore or refuse."""
        self.findings.append(warning("directive-ignored", why, None, [text]))

    def leave(self, text: str, why: str, matters: bool = False) -> None:
        """Note text that is not imported. Texts with the same reason share one finding."""
        for at, old in enumerate(self.findings):
            if old.message == why:
                evidence = (*old.evidence, text)
                self.findings[at] = Finding(old.code, old.severity, why, None, evidence)
                return
        evidence = (text,) if text else ()
        finding = Finding("not-imported", "warning" if matters else "info", why, None, evidence)
        self.findings.append(finding)

    def document(self) -> dict[str, Any]:
        private = ("more", "inherits", "is_the_script")
        return {key: value for key, value in vars(self).items() if key not in private}

    def job_file(self) -> Layer:
        if self.is_the_script:
            return {"command": self.command, "batch": True}
        gpus = f"{self.gpu_type}:{self.gpus}" if self.gpu_type else self.gpus
        resources = {
            "gpus": gpus,
            "nodes": self.nodes if self.nodes != 1 else None,
            "cpus": self.cpus,
            "memory": self.memory_mb and show_memory(self.memory_mb),
            "time": self.time_s and show_time(self.time_s),
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
        }
        stated = {
            "command": self.command,
            "resources": {key: value for key, value in resources.items() if value is not None},
            "environment": {"modules": self.modules} if self.modules else {},
        }
        merged = settings.merge(stated, self.more)
        plain = {
            key: value for key, value in merged.items() if value and not isinstance(value, dict)
        }
        return plain | {key: value for key, value in merged.items() if value and key not in plain}

    def note_a_missing_environment(self) -> None:
        """Say so if the script names no Python environment.

        The scheduler would have passed on the environment that was active at submission.
        """
        environment = self.job_file().get("environment", {})
        command = " ".join(self.command or ())
        is_named = environment.keys() & {"use", "image", "module_collection"} or re.search(
            r"activate|conda|apptainer|singularity|\b(uv|pixi|poetry) run|/bin/python",
            command,
        )
        fix = "list them in requirements.txt or `packages`, or name an environment with `use`"
        message = "the file names no Python environment, and a run gets none from your login "
        message += "shell, so its packages must now be named"
        if self.inherits and is_named:
            self.leave(self.inherits, "a run gets only the variables that are named; see -e")
        elif self.inherits:
            self.findings.append(warning("not-imported", message, fix, [self.inherits]))
        elif not is_named and re.search(r"python|\.py\b|torchrun|accelerate|jupyter", command):
            # A module may bring the packages, unless it is only of the GPU's or a compiler's kind.
            plain = r"(?i)(cuda|cudnn|nccl|gcc|intel|openmpi|python|(ana|mini)conda)[\d.]*(/|$)"
            if all(re.match(plain, name) for name in self.modules):
                self.findings.append(info("not-imported", message, fix))

    def check(self) -> None:
        """Warn of a value that a job file would refuse, before the first run fails on it."""
        try:
            settings.validate(self.job_file(), settings.JOB, "not-imported", ".".join)
        except Error as problem:
            self.findings.append(problem.findings[0].as_warning())
