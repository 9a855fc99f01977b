"""Read any of a user's jobs from `squeue`, and from `sacct` once the queue has forgotten it."""

import math
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence

from msgspec.structs import replace as changed

from ongpu.agent.base import file_patterns
from ongpu.agent.runtime import slurm_steps
from ongpu.model.findings import Finding, refuse
from ongpu.model.job import Request
from ongpu.model.sbatch import directives
from ongpu.model.sbatch.amounts import Amounts
from ongpu.model.text import LARGEST, decode
from ongpu.schedulers.foreign import RECENT_DAYS, SAMPLED_S, Accounted, ForeignJob
from ongpu.schedulers.slurm import squeue
from ongpu.sites.connection import Answer, Connection

Row = dict[str, str]
_GAP = "\x1f"  # between fields, several of which are free text
# Our name for each field, and squeue's and sacct's.
_FIELDS = {
    "id": ("JobArrayID", "JobID"),
    "own_id": ("JobID", "JobIDRaw"),
    "state": ("State", "State"),
    "submitted": ("SubmitTime", "Submit"),
    "start": ("StartTime", "Start"),
    "end": ("EndTime", "End"),
    "time": ("TimeLimit", "Timelimit"),
    "nodes": ("NumNodes", "NNodes"),
    "tres": ("tres-alloc", "AllocTRES"),
    "partition": ("Partition", "Partition"),
    "account": ("Account", "Account"),
    "qos": ("QOS", "QOS"),
    "hosts": ("NodeList", "NodeList"),
    "exit": ("exit_code", "ExitCode"),
    "folder": ("WorkDir", "WorkDir"),
    "name": ("Name", "JobName"),
}
_IN_THE_QUEUE = {name: fields[0] for name, fields in _FIELDS.items()} | {
    "reason": "Reason",
    "restarts": "RestartCnt",
    "ntasks": "NumTasks",
    "gpus-per-node": "tres-per-node",
    "gpus-per-task": "tres-per-task",
    "gpus": "tres-per-job",
    "command": "Command",
}
_ACCOUNTED = {name: fields[1] for name, fields in _FIELDS.items()} | {"asked": "ReqTRES"}
_OF_STEPS = {"id": "JobID", "cpu": "TotalCPU", "memory": "MaxRSS", "use": "TRESUsageInAve"}


class ForeignJobs:
    cancel_program = "scancel"

    def listed(self, agent: Connection) -> list[ForeignJob]:
        ended = _accounted(agent, f"--starttime=now-{RECENT_DAYS}days")
        return list((ended | _queued(agent)).values())

    def named(self, agent: Connection, job_id: str) -> list[ForeignJob]:
        def is_meant(job: ForeignJob) -> bool:
            return job_id in (job.id, job.own_id, squeue.array_of(job.id))

        queued = {name: job for name, job in _queued(agent).items() if is_meant(job)}
        is_one_live_job = job_id in queued and queued[job_id].status.state != "ended"
        ended = {} if is_one_live_job else _accounted(agent, f"--jobs={job_id}")
        return [job for job in (ended | queued).values() if is_meant(job)]

    def in_full(self, agent: Connection, job: ForeignJob) -> ForeignJob:
        used = _used(agent, job) if job.status.state == "ended" else Accounted()
        return changed(job, logs=tuple(dict.fromkeys(_logs(agent, job))), used=used)

    def never_starts(self, agent: Connection, job: ForeignJob) -> Finding | None:
        return None

    def logs_on_the_node(self, job: ForeignJob) -> Sequence[Sequence[str]]:
        return ()

    def observing(self, agent: Connection, job: ForeignJob) -> list[str]:
        details = agent.ask("scontrol", "--details", "show", "job", job.id).out
        steps = slurm_steps.beside_a_job(job.own_id, details)
        program = [agent.machine.python, "-ISB", agent.machine.agent]
        commands = slurm_steps.with_observers(steps, program, 0, agent.site.gpu_request == "queue")
        lines = [f"{shlex.join(words)} {SAMPLED_S} &" for words in commands]
        return ["sh", "-c", "\n".join([*lines, "wait"])]


def _rows(answer: Answer, fields: dict[str, str]) -> Iterator[Row]:
    for line in answer.out.split("\n"):
        values = line.split(_GAP)[:-1]
        if len(values) == len(fields):
            known = ("" if value in ("(null)", "N/A") else value for value in values)
            yield dict(zip(fields, known, strict=True))


def _queued(agent: Connection) -> dict[str, ForeignJob]:
    wanted = ",".join(f"{field}:{_GAP}" for field in _IN_THE_QUEUE.values())
    answer = agent.ask(*squeue.SQUEUE[:-1], f"--Format={wanted}")
    if answer.status != 0:
        message = f"Slurm on {agent.site.name} does not answer"
        raise refuse("scheduler-unreachable", message, "try again", answer.err.splitlines()[-2:])
    return {row["id"]: _job(row, answer.asked_at) for row in _rows(answer, _IN_THE_QUEUE)}


def _sacct(agent: Connection, fields: dict[str, str], *options: str) -> tuple[list[Row], float]:
    """Return accounting's rows, and its clock's time. There are no rows if accounting is off."""
    words = ["sacct", f"--user={agent.machine.uid}", "--noheader", "--parsable", "--noconvert"]
    answer = agent.ask(
        *words, f"--delimiter={_GAP}", f"--format={','.join(fields.values())}", *options
    )
    return list(_rows(answer, fields)), answer.asked_at


def _accounted(agent: Connection, which: str) -> dict[str, ForeignJob]:
    """Return the jobs that have ended. Of live ones, the queue knows more."""
    rows, now = _sacct(agent, _ACCOUNTED, "--allocations", which)
    jobs = (_job(row, now) for row in rows)
    return {job.id: job for job in jobs if job.status.state == "ended"}


def _job(row: Row, now: float) -> ForeignJob:
    state = row["state"].partition(" ")[0]  # as in "CANCELLED by 1000"
    status = squeue.status_of(row["id"], state, row["start"], row.get("reason", ""))
    has_run = (
        status.state != "queued" and row["start"].isdigit() and row["hosts"][:4] not in ("", "None")
    )
    end = float(row["end"]) if status.state == "ended" and row["end"].isdigit() else now
    code = _exit_code(row["exit"]) if status.state == "ended" and has_run else None
    if state != "COMPLETED" and not code:  # Slurm shows 0 for a job that it has ended itself
        code = None
    return ForeignJob(
        id=row["id"],
        own_id=row["own_id"],
        name=row["name"],
        status=status,
        exit_code=code,
        request=_request(row),
        folder=row["folder"],
        command=(row["command"],) if row.get("command") else (),
        node=next(slurm_steps.expand(row["hosts"])) if has_run else None,
        attempt=int(row.get("restarts") or 0) + 1,
        submitted_at=float(row["submitted"]) if row["submitted"].isdigit() else None,
        elapsed_s=max(0, end - float(row["start"])) if has_run else None,
    )


def _exit_code(text: str) -> int | None:
    """Read sacct's `STATUS:SIGNAL`, or squeue's number, which is as `wait` returns it."""
    if not (match := re.fullmatch(r"(\d+)(?::(\d+))?", text)):
        return None
    status, signal = (int(match[1]), int(match[2])) if match[2] else divmod(int(match[1]), 256)
    return 128 + signal % 128 if signal else status


def _request(row: Row) -> Request:
    """Return a job's amounts for each node, rounded down."""
    tres = dict(re.findall(r"([^,=]+)=([^,]*)", row["tres"] or row.get("asked", "")))
    typed = (name.partition(":")[2] for name in tres if name.startswith("gres/gpu:"))
    kind = next(typed, None)
    options: directives.Options = {key: row[key] for key in ("time", "partition", "account", "qos")}
    options |= {"nodes": row["nodes"].partition("-")[0], "ntasks": row.get("ntasks")}
    for name in ("gpus-per-node", "gpus-per-task", "gpus"):  # a site need not count GPUs as TRES
        if asked := re.search(r"\bgpu(?::([\w.+-]+?))??(?:[:=](\d+))?(?:,|$)", row.get(name, "")):
            options[name] = ":".join(filter(None, (asked[1], asked[2] or "1")))
    if gpus := tres.get("gres/gpu") or tres.get(f"gres/gpu:{kind}"):
        options["gpus"] = f"{kind}:{gpus}" if kind else gpus
    amounts = Amounts(options, rounded=math.floor)
    memory, cpus = _megabytes(tres.get("mem", "")), tres.get("cpu", "")
    return changed(
        amounts.request,
        cpus=max(1, int(cpus) // amounts.nodes) if cpus.isdigit() else None,
        memory_mb=int(memory / amounts.nodes) if memory else None,
        options=(),
    )


def _megabytes(text: str, bare: str = "M") -> float | None:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)", text)
    return float(match[1]) * 1024.0 ** ("BKMGTP".index(match[2] or bare) - 2) if match else None


def _used(agent: Connection, job: ForeignJob) -> Accounted:
    """Sum up a job's steps. Slurm counts GPUs' use from 23.02 on, where the site has enabled it."""
    rows = _sacct(agent, _OF_STEPS, f"--jobs={job.id}")[0]
    uses = [dict(re.findall(r"([^,=]+)=([^,]*)", row["use"])) for row in rows]

    def most(texts: list[str], bare: str) -> float | None:
        return max(filter(None, (_megabytes(text, bare) for text in texts)), default=None)

    busy = [float(use["gres/gpuutil"]) for use in uses if use.get("gres/gpuutil", "").isdigit()]
    return Accounted(
        cpu_s=next((_seconds(row["cpu"]) for row in rows if row["id"] == job.id), None),
        peak_memory_mb=most([row["memory"] for row in rows], "B"),
        gpu_utilization=max(busy, default=None),
        gpu_memory_mb=most([use.get("gres/gpumem", "") for use in uses], "B"),
    )


def _seconds(text: str) -> float | None:
    clock = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):([\d.]+)", text)
    parts = zip(clock.groups(), (86400, 3600, 60, 1), strict=True) if clock else ()
    return sum(float(number or 0) * unit for number, unit in parts) or None


def _logs(agent: Connection, job: ForeignJob) -> Iterator[str]:
    """Yield the paths of a job's stdout and stderr."""
    array, _, task = job.id.partition("_")
    output, error = _log_patterns(agent, job)
    output = output or ("slurm-%A_%a.out" if task else "slurm-%j.out")
    env = {"SLURM_JOB_ID": job.own_id, "SLURM_JOB_NAME": job.name}
    env |= {"SLURM_JOB_USER": agent.machine.user, "SLURMD_NODENAME": job.node or ""}
    if task.isdigit():
        env |= {"SLURM_ARRAY_JOB_ID": array, "SLURM_ARRAY_TASK_ID": task}
    for pattern in (output, error or output):
        yield posixpath.join(job.folder, file_patterns.expand(pattern, env))


def _log_patterns(agent: Connection, job: ForeignJob) -> tuple[str | None, str | None]:
    """Ask the controller, or accounting from 24.05 on, or else read how the job was submitted."""
    shown = agent.ask("scontrol", "show", "job", job.id).out
    paths = dict(re.findall(r"(?m)^\s*Std(Out|Err)=(.*)", shown))
    if paths or "BatchFlag=0" in shown:  # a job of `srun` or `salloc` prints to its terminal
        return paths.get("Out", "/dev/null"), paths.get("Err")
    which = ("--allocations", f"--jobs={job.id}")
    for row in _sacct(agent, {"out": "StdOut", "err": "StdErr"}, *which)[0]:
        if row["out"]:
            return row["out"], row["err"]
    lines = [row["line"] for row in _sacct(agent, {"line": "SubmitLine"}, *which)[0]]
    if re.match(r"(\S*/)?(srun|salloc) ", "".join(lines[-1:])):
        return "/dev/null", None
    typed = directives.of_options(map(shlex.quote, "".join(lines[-1:]).split()[1:]))
    # The first word that is no option is the script, and the words after it are the script's.
    at = next((n for n, word in enumerate(typed) if not word.word.startswith("-")), len(typed))
    stored = agent.ask("sacct", "--batch-script", f"--jobs={job.id}").out
    text = stored[stored.find("#!") :] if "#!" in stored else ""
    if not text and typed[at:]:
        text = decode(agent.read(posixpath.join(job.folder, typed[at].word), LARGEST) or b"")
    options = directives.as_options([*directives.of_a_script(text), *typed[:at]])
    return options.get("output"), options.get("error")
