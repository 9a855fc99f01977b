"""Work out what sbatch's options ask of each node."""

import math
import re
from collections.abc import Callable

from ongpu.model.job import Request
from ongpu.model.sbatch.directives import Directive, Options

# These say where files go, or how sbatch itself behaves, and ask nothing of the cluster.
NO_REQUEST = (
    *("output", "error", "open-mode", "input", "chdir", "workdir", "job-name", "array", "signal"),
    *("mail-type", "mail-user", "export", "get-user-env", "requeue", "no-requeue", "ignore-pbs"),
    *("parsable", "quiet", "verbose", "wait"),
)
_GPU_GRES = r"(?:gres[:/])?gpu(?::([\w.+-]+?))??(?::(\d{1,9}))?"


def other_gres(value: str | None) -> list[str]:
    """Return the items of a --gres that are not GPUs."""
    return [item for item in (value or "").split(",") if item and not re.fullmatch(_GPU_GRES, item)]


class Amounts:
    """The amounts for each node. None stands for what the options leave open.

    `nodes` is the number that Slurm would choose, for options that leave it open. `rounded` makes a
    whole number of a node's share. What is not understood stays in `rest`.
    """

    def __init__(
        self,
        options: Options,
        nodes: int | None = None,
        rounded: Callable[[float], int] = math.ceil,
    ) -> None:
        self.rest = {name: value for name, value in options.items() if name not in NO_REQUEST}
        self.partition, self.account, self.qos, self.constraint = (
            self.rest.pop(key, None) or None
            for key in ("partition", "account", "qos", "constraint")
        )
        self.time_s = self._time()
        span = self._take("nodes", r"0*([1-9]\d{0,8})(?:-0*(\d{1,9}))?")
        tasks, each = self._number("ntasks"), self._number("ntasks-per-node")
        least = int(span[1]) if span else math.ceil(tasks / each) if tasks and each else 1
        total_gpus = self._gpus("gpus")
        spreads = (tasks and tasks > 1 and not each) or (total_gpus and total_gpus[1] > 1)
        self.leaves_nodes_open = span[2] not in (None, span[1]) if span else bool(spreads)
        self.nodes = nodes if nodes and self.leaves_nodes_open else least
        self.tasks = max(1, rounded(tasks / self.nodes)) if tasks else each
        kind = self._gpus_of_a_node()
        if total_gpus and not kind:
            kind = total_gpus[0], rounded(total_gpus[1] / self.nodes)
        self.gpu_type: str | None = kind[0] if kind else None
        self.gpus: int | None = kind[1] if kind else None
        if (per_gpu := self._number("ntasks-per-gpu")) and not self.tasks:
            self.tasks = per_gpu * (self.gpus or 1)
        elif per_gpu and self.tasks and not self.gpus:
            self.gpus = rounded(self.tasks / per_gpu)
        in_all = (
            total_gpus[1] if total_gpus else (tasks or 0) * (self.gpus or 0) // (self.tasks or 1)
        )
        is_by_the_job = total_gpus or (tasks and "gpus-per-task" in options)
        self.uneven_gpus = in_all if is_by_the_job and in_all % self.nodes else None
        self.cpus = self._cpus()
        self.memory_mb = self._memory()

    @property
    def request(self) -> Request:
        return Request(
            gpus=self.gpus or 0,
            gpu_type=self.gpu_type,
            cpus=self.cpus,
            memory_mb=self.memory_mb,
            time_s=self.time_s,
            partition=self.partition,
            account=self.account,
            qos=self.qos,
            constraint=self.constraint,
            options=tuple(str(Directive(*option)) for option in self.rest.items()),
            nodes=self.nodes,
            spread=(self.uneven_gpus,) if self.uneven_gpus else (),
        )

    @property
    def may_get_unnamed_gpus(self) -> bool:
        """Whether no GPUs are asked for, and yet a partition or a whole node may bring some."""
        hints = [self.partition, self.constraint, *self.rest, *self.rest.values()]
        pattern = r"(?i)gpu|rtx|[avh][12]00|\bgh\b|boost|exclusive"
        return self.gpus is None and bool(re.search(pattern, " ".join(filter(None, hints))))

    def _take(self, name: str, pattern: str) -> re.Match[str] | None:
        match = re.fullmatch(pattern, self.rest.get(name) or "", re.I | re.A)
        if match:
            del self.rest[name]
        return match

    def _number(self, name: str) -> int | None:
        match = self._take(name, r"0*([1-9]\d{0,8})")
        return int(match[1]) if match else None

    def _megabytes(self, name: str) -> int | None:
        match = self._take(name, r"0*([1-9]\d{0,8})([KMGT]?)(?:(?<=[KMGT])i?B)?")
        if not match:
            return None
        unit = 1024 ** ("KMGT".find(match[2].upper() or "M") - 1)
        megabytes: int = math.ceil(int(match[1]) * unit)
        return megabytes

    def _gpus(self, name: str) -> tuple[str | None, int] | None:
        match = self._take(name, r"(?:([\w.+-]+):)?(\d{1,9})")
        return (match[1], int(match[2])) if match else None

    def _gpus_of_a_node(self) -> tuple[str | None, int] | None:
        items = (self.rest.get("gres") or "").split(",")
        gpus = [match for item in items if (match := re.fullmatch(_GPU_GRES, item))]
        kind = None
        if gpus:
            kind = gpus[0][1] if len(gpus) == 1 else None, sum(int(x[2] or 1) for x in gpus)
            if others := other_gres(self.rest.pop("gres")):
                self.rest["gres"] = ",".join(others)
        kind = self._gpus("gpus-per-node") or kind
        if (per_task := self._gpus("gpus-per-task")) and not kind:
            return per_task[0], per_task[1] * (self.tasks or 1)
        return kind

    def _cpus(self) -> int | None:
        per_task, per_gpu = self._number("cpus-per-task"), self._number("cpus-per-gpu")
        if per_gpu:
            return per_gpu * (self.gpus or 1)
        return (per_task or 1) * (self.tasks or 1) if per_task or self.tasks else None

    def _memory(self) -> int | None:
        whole, per_cpu, per_gpu = map(self._megabytes, ("mem", "mem-per-cpu", "mem-per-gpu"))
        if whole:
            return whole
        if per_cpu:
            return per_cpu * (self.cpus or 1)
        return per_gpu * (self.gpus or 1) if per_gpu else None

    def _time(self) -> int | None:
        """Take `--time`, in seconds.

        One number is minutes, two are minutes and seconds, and Slurm rounds up to a minute.
        """
        if self._take("time", "-1|unlimited|infinite"):
            return None
        match = self._take("time", r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})")
        if not match:
            return None
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = sum(n * unit for n, unit in zip(parts, units, strict=False))
        return math.ceil((int(match[1] or 0) * 86400 + seconds) / 60) * 60 or None


def clock(seconds: int) -> str:
    """Return a value for --time."""
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    days, hours = divmod(hours, 24)
    text = f"{hours:02}:{minutes:02}:00"
    return f"{days}-{text}" if days else text
