"""Place a job script: on Slurm as it is written, and elsewhere if it needs nothing of Slurm."""

import math
from dataclasses import replace
from shlex import quote

from msgspec.structs import replace as changed

from ongpu import schedulers
from ongpu.model.findings import Finding, info, refuse, warning
from ongpu.model.job import Request
from ongpu.model.sbatch import terms
from ongpu.model.sbatch.amounts import Amounts
from ongpu.model.sbatch.script import JobScript
from ongpu.model.sbatch.terms import Terms
from ongpu.model.settings import Layer
from ongpu.runs.place import checking, placing
from ongpu.runs.place.placing import Seat
from ongpu.schedulers.base import RunsJobScripts
from ongpu.sites.connection import Connection

_ONLY_SLURM_KNOWS = ("dependency", "begin", "hold", "export-file", "container")


def place(
    agent: Connection, script: JobScript, settings: Layer, force: bool, fresh: bool
) -> tuple[Seat, Terms]:
    by_node = agent.site.gpu_request == "gpus-per-node"
    asked = terms.of(script, settings, "gpus-per-node" if by_node else "gres")
    scheduler = schedulers.named(agent.site.scheduler)
    if not isinstance(scheduler, RunsJobScripts):
        return _without_slurm(agent, script, settings, asked, force, fresh), asked
    trial = scheduler.try_script(agent, asked)
    amounts = Amounts(asked.options, trial.nodes)
    least = Amounts(asked.options, trial.nodes, math.floor).request
    least = changed(least, spread=())
    if amounts.leaves_nodes_open and not trial.nodes:  # so the amounts for one node are not known
        least = changed(least, gpus=min(least.gpus, 1), cpus=None, memory_mb=None)
    placed = checking.as_it_is_written(agent, least, trial, fresh)
    findings = list(placed.findings)
    if "sbatch" in script.calls:
        message = (
            "the script may submit other jobs; they run in this run's folder, "
            "and ongpu does not wait for them"
        )
        fix = "when they have ended, pull again; `ongpu ls --foreign` lists them"
        findings.append(info("submits-jobs", message, fix))
    return (agent, replace(placed, request=amounts.request, findings=tuple(findings))), asked


def _without_slurm(
    agent: Connection, script: JobScript, settings: Layer, asked: Terms, force: bool, fresh: bool
) -> Seat:
    amounts, site = Amounts(asked.options), agent.site.name
    needs = [f"calls {name}" for name in script.calls if name in ("srun", "sbatch", "salloc")]
    needs += [f"has --{name}" for name in _ONLY_SLURM_KNOWS if name in asked.options]
    if amounts.nodes > 1:
        needs.append(f"asks for {amounts.nodes} nodes")
    if needs:
        message = f"{script.path} {' and '.join(needs)}, and {site} has no Slurm"
        fix = (
            f"ongpu import {quote(script.path)}, which writes a job file for any site "
            "or names the line that is in the way; or --on a site with Slurm"
        )
        raise refuse("needs-slurm", message, fix)
    # The script's partition, account and other options are those of some Slurm cluster.
    own = Request.of(settings | {"resources": script.defaults | settings.get("resources", {})})
    request = changed(
        own,
        gpus=amounts.gpus or 0,
        gpu_type=amounts.gpu_type,
        cpus=amounts.cpus,
        memory_mb=amounts.memory_mb,
        time_s=amounts.time_s,
        options=tuple(option for option in own.options if not option.startswith("-")),
    )
    ((host, placed),) = placing.place(agent, request, True, force, fresh)
    if asked.tasks and placed.is_spooled:
        message = f"an array's tasks share a folder, and the nodes of {site} share none"
        raise refuse("needs-slurm", message, "ongpu sweep --vary i=1..3, with {i} in the command")
    notes = _differences(script, amounts, site)
    return host, replace(placed, findings=(*notes, *placed.findings))


def _differences(script: JobScript, amounts: Amounts, site: str) -> list[Finding]:
    findings = []
    if script.calls:
        message = f"{site} has no Slurm, so the script's {', '.join(script.calls)} will fail"
        findings.append(warning("needs-slurm", message))
    if amounts.may_get_unnamed_gpus:
        message = f"the script names no number of GPUs, so on {site} it gets none"
        findings.append(warning("no-gpu-visible", message, "--gpus N"))
    return findings
