"""Write the parts of `plan.json` that only a job script has."""

import re
import zlib

from ongpu.agent.schema import documents
from ongpu.model.sbatch.amounts import Amounts
from ongpu.model.sbatch.terms import Terms
from ongpu.model.settings import SIGNALS
from ongpu.model.status import signal_name
from ongpu.runs.plan.run_plan import RunPlan
from ongpu.schedulers.base import RunsJobScripts


def of(run: RunPlan) -> documents.JobScript:
    script, terms = run.resolved.job.job_script, run.terms
    assert script and terms
    options, has_slurm = terms.options, isinstance(run.scheduler, RunsJobScripts)
    output = options.get("output") or ("slurm-%A_%a.out" if terms.tasks else "slurm-%j.out")
    mode = (options.get("open-mode") or "").lower()
    return {
        "text": script.text,
        "chdir": options.get("chdir") or ".",
        "output": output,
        "error": options.get("error") or output,
        "input": options.get("input") or "/dev/null",
        "appends": mode.startswith("a") if mode else None,
        "tasks": list(terms.tasks),
        "in_slurms_place": None if has_slurm else _slurms_variables(run, terms),
    }


def shares_its_folder(run: RunPlan) -> bool:
    """Return whether other jobs or nodes may work in the run's copy of the project too."""
    script = run.resolved.job.job_script
    assert script and run.terms
    may_spread = run.placed.request.nodes > 1 or Amounts(run.terms.options).leaves_nodes_open
    is_shared = run.terms.tasks or may_spread or "sbatch" in script.calls
    return bool(is_shared and not run.is_spooled)


def may_get_gpus(run: RunPlan) -> bool:
    """Return whether Slurm may give a job script GPUs that it does not name."""
    if not (run.terms and isinstance(run.scheduler, RunsJobScripts)):
        return False
    amounts = Amounts(run.terms.options)
    by_another_way = any("gpu" in f"{name}={value}" for name, value in amounts.rest.items())
    return by_another_way or "exclusive" in amounts.rest or run.agent.site.gpu_request == "queue"


def signal_without_slurm(run: RunPlan) -> str:
    """Return a job script's `--signal=B:...` as ongpu's own `signal`, or "" for none."""
    if not run.terms or isinstance(run.scheduler, RunsJobScripts):
        return ""
    match = re.fullmatch(r"R?BR?:(\w+)(?:@(\d+))?", (run.terms.options.get("signal") or "").upper())
    if not match:
        return ""
    name = signal_name(int(match[1]), "linux") or "" if match[1].isdigit() else match[1]
    name, before_s = name.removeprefix("SIG"), int(match[2] or 60)
    fits = name in SIGNALS and 0 < before_s < (run.placed.request.time_s or 0)
    return f"{name}@{before_s}s" if fits else ""


def _slurms_variables(run: RunPlan, terms: Terms) -> dict[str, str]:
    """Return the variables that Slurm would set, as far as they are known before the job starts."""
    amounts, options = Amounts(terms.options), terms.options
    tasks = amounts.tasks or 1
    cpus = amounts.cpus or 1
    values: dict[str, object] = {
        "JOB_ID": 1_000_000 + zlib.crc32(run.token.encode()) % 8_000_000,
        "JOB_NAME": terms.name,
        **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), 1),
        **dict.fromkeys(("NODEID", "PROCID", "LOCALID"), 0),
        **dict.fromkeys(("CPUS_ON_NODE", "JOB_CPUS_PER_NODE"), cpus),
        **dict.fromkeys(("NTASKS", "NPROCS"), amounts.tasks),
        "TASKS_PER_NODE": tasks,
        "GPUS_ON_NODE": amounts.gpus or None,
        "MEM_PER_NODE": amounts.memory_mb if "mem" in options else None,
        "MEM_PER_CPU": (amounts.memory_mb or 0) // cpus if "mem-per-cpu" in options else None,
        "JOB_PARTITION": amounts.partition,
        "JOB_ACCOUNT": amounts.account,
    }
    as_they_are = ("cpus-per-task", "cpus-per-gpu", "ntasks-per-node")
    for name in (*as_they_are, "gpus", "gpus-per-node", "gpus-per-task"):
        values[name.upper().replace("-", "_")] = options.get(name)
    variables = {f"SLURM_{name}": str(value) for name, value in values.items() if value is not None}
    exported = (item.partition("=") for item in (options.get("export") or "").split(","))
    return variables | {name: value for name, has_value, value in exported if has_value}
