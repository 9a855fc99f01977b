"""Write the script that `sbatch` gets."""

import re

from ongpu.model.job import Request
from ongpu.model.sbatch.amounts import clock
from ongpu.model.sbatch.directives import quote
from ongpu.schedulers.base import Submission
from ongpu.schedulers.slurm import sbatch_options
from ongpu.sites.config import Site

_OTHER_GRES = r"--gres=(?!gpu\b)\S+"


def render(submission: Submission, site: Site) -> str:
    settings = _resources(submission.request, site) | _scheduling(submission)
    lines = [f"--{key}={quote(str(value))}" for key, value in settings.items() if value]
    lines += _raw_options(submission.request)
    lines += _our_own(submission)  # these come last and so win: the name is how a job is found
    head = "".join(f"#SBATCH {line}\n" for line in lines)
    return submission.first_line + head + submission.body("$((${1:-0} + SLURM_ARRAY_TASK_ID))")


def _resources(request: Request, site: Site) -> dict[str, object]:
    """Return sbatch's options for a request. An empty value is left out."""
    gpus = str(request.gpus)
    features = []
    if request.gpu_type and site.gpu_request == "constraint":
        features.append(request.gpu_type)
    elif request.gpu_type:
        gpus = f"{request.gpu_type}:{request.gpus}"
    if request.constraint:
        features.append(request.constraint)
    gres = []
    if request.gpus and site.gpu_request in ("gres", "constraint"):
        gres.append(f"gpu:{gpus}")
    # The user's are joined to ours, since a second --gres would replace the first.
    gres += [raw.partition("=")[2] for raw in request.options if re.fullmatch(_OTHER_GRES, raw)]
    return {
        "nodes": request.nodes,
        "ntasks-per-node": 1 if request.nodes > 1 else None,
        "gres": ",".join(gres),
        "gpus-per-node": gpus if request.gpus and site.gpu_request == "gpus-per-node" else None,
        "cpus-per-task": request.cpus,
        "mem": f"{request.memory_mb}M" if request.memory_mb else None,
        "time": clock(request.time_s) if request.time_s else None,
        "partition": request.partition,
        "account": request.account,
        "qos": request.qos,
        "constraint": "&".join(features),
    }


def _scheduling(submission: Submission) -> dict[str, object]:
    """Return the options for --after, a sweep and --notify."""
    settings: dict[str, object] = {}
    if submission.after:
        kind = "afterany" if submission.takes_turns else "afterok"
        settings["dependency"] = ":".join((kind, *submission.after))
        settings["kill-on-invalid-dep"] = "yes"
    if submission.batch:
        settings["array"] = array_range(submission.batch.parts[0], submission.batch.parallel)
    if submission.request.notify:
        settings["mail-user"] = submission.request.notify
        settings["mail-type"] = "END,FAIL"
    return settings


def _raw_options(request: Request) -> list[str]:
    options = [raw for raw in request.options if not re.fullmatch(_OTHER_GRES, raw)]
    excluded = sbatch_options.values_of(options, *sbatch_options.EXCLUDE)
    if len(excluded) > 1:  # a second --exclude, which may be ours, would replace the first
        options.append(f"--exclude={','.join(excluded)}")
    return options


def _our_own(submission: Submission) -> list[str]:
    folder = submission.folder
    name = f"{submission.run_id}_0" if submission.batch else submission.run_id
    log = "%x.%a.log" if submission.batch else "scheduler.log"
    if "%" in folder:  # Slurm joins a relative name to the folder, and then expands each % in both
        log = f"{folder.replace('%', '%%')}/{log}"
    return [
        f"--job-name={name} --{'requeue' if submission.retries else 'no-requeue'}",
        f"--chdir={quote(folder)}",
        f"--output={quote(log)} --open-mode=append",
    ]


def array_range(part: range, parallel: int | None) -> str:
    """Return the value of --array, such as `0-99%4`."""
    tasks = f"0-{len(part) - 1}"
    return f"{tasks}%{parallel}" if parallel else tasks
