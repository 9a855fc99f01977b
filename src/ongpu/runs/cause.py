"""What a run's logs add to its scheduler's record."""

import signal

import msgspec
from msgspec.structs import replace as changed

from ongpu.advice.logs import cause
from ongpu.advice.logs.rules import rules
from ongpu.agent.store import Json
from ongpu.model.findings import Finding, error
from ongpu.model.fingerprints import Fingerprints
from ongpu.model.masking import Mask
from ongpu.model.status import Status
from ongpu.model.units import show_memory
from ongpu.model.usage import peak
from ongpu.runs import left_home, read_only
from ongpu.runs.measured import Measured
from ongpu.sites.connection import Connection

_ONLY_A_STATUS = ("script-error", "killed")  # what is said of a command that ended by itself
NEARLY_FULL = 0.8  # of its memory, at the last sample before a SIGKILL


def is_open(status: Status) -> bool:
    """It has failed, and only its logs can say why."""
    return status.state == "failed" and status.reason in _ONLY_A_STATUS and not status.runs


def logs_of(agent: Connection, run_id: str) -> tuple[dict[str, bytes], bool]:
    """The telling parts of each log, and whether all of them has reached the site's disk."""
    parts: dict[str, bytes] = {}

    def take(message: Json, data: bytes) -> None:
        parts[message["name"]] = data

    is_whole = agent.call("sift.of_a_run", on_part=take, run_id=run_id, words=rules().words)
    return parts, is_whole


def findings(agent: Connection, status: Status, facts: Json) -> list[Finding]:
    """The root cause first. `status` is as the run's record and the scheduler have it."""
    parts, is_whole = logs_of(agent, status.id)
    mask = Mask(declared=msgspec.convert(facts["record"].get("secrets"), Fingerprints | None))
    found = [mask.declared_in(one) for one in _from_its_logs(agent, status, facts, parts)]
    if is_whole and is_open(status):
        agent.call("sift.keep", run_id=status.id, findings=msgspec.to_builtins(found))
    return found


def _from_its_logs(
    agent: Connection, status: Status, facts: Json, parts: dict[str, bytes]
) -> list[Finding]:
    text, wants_gpu = b"\n".join(parts.values()), bool(status.request and status.request.gpus)
    if not is_open(status):
        known = {one.code for one in status.findings}
        found = cause.explain(text, failed=False, wants_gpu=wants_gpu)
        if status.reason == "time-limit":  # it may have hung since one of its processes crashed
            found = cause.before_a_hang(text) + found
        return [*status.findings, *(one.as_warning() for one in found if one.code not in known)]
    who = (facts["exit"] or {}).get("failed")
    first, *rest = cause.explain(text, failed=True, wants_gpu=wants_gpu, who=who)
    is_plain = first.code == cause.UNKNOWN
    if status.reason == "killed" and (is_plain or facts["exit"]["stopped"]):
        first = _out_of_memory(agent, status) or changed(
            status.findings[0], evidence=first.evidence
        )
    elif beside := read_only.instead_of(first, agent, status.id):
        first = beside
    elif left := left_home.instead_of(first, agent, status.id):
        first = left
    elif is_plain:
        first = changed(first, message=f"{status.findings[0].message}; {first.message}")
    elif who:
        first = changed(first, message=f"{who}: {first.message}")
    return [first, *(one for one in rest if one.code != first.code), *status.findings[1:]]


def _out_of_memory(agent: Connection, status: Status) -> Finding | None:
    """The kernel's killer leaves no word in the job's log."""
    limit = status.memory_limit_mb
    if not limit or status.exit_code != 128 + signal.SIGKILL:
        return None
    nodes = Measured(agent, status.id).usage().latest
    used = peak(row.memory_mb for node in nodes for row in node.rows[-2:]) or 0
    if used < NEARLY_FULL * limit:
        return None
    message = f"it was killed when it held {used:,.0f} MiB of its {show_memory(limit)} of memory"
    fix = f"ongpu rerun {status.id} --memory {show_memory(2 * limit)}"
    return error("host-out-of-memory", message, fix)


def refined(agent: Connection, status: Status, facts: Json, may_read: bool) -> Status:
    """With the cause that its logs show, which is worked out once and kept on the site."""
    if not is_open(status) or not (facts["why"] or may_read):
        return status
    found = msgspec.convert(facts["why"], list[Finding] | None) or findings(agent, status, facts)
    if found[0].code == cause.UNKNOWN:
        return status
    return changed(status, reason=found[0].code, detail=found[0].message, findings=tuple(found))
