"""Remove ended runs from their sites."""

from dataclasses import dataclass

from ongpu.agent.store import Json
from ongpu.model.findings import Finding, refuse
from ongpu.model.status import Status, group_of
from ongpu.runs import index, lookup
from ongpu.runs.handle import Handle
from ongpu.runs.observe import listed
from ongpu.sites import config
from ongpu.sites.connection import Connection


@dataclass(frozen=True)
class Candidate:
    run: Handle
    unpulled_files: int
    unpulled_bytes: int


def named(prefixes: list[str]) -> list[Candidate]:
    found: dict[str, Handle] = {}
    for prefix in prefixes:
        run = lookup.find(prefix, near=next((run.agent for run in found.values()), None))
        if group := group_of(run.id):
            message = f"{run.id} is one of {group}, whose runs are cleaned together"
            raise refuse("bad-option", message, f"ongpu clean {group}")
        if not (status := run.status()).is_final:
            message = f"{run.id} is {status.state}, and a live run is never cleaned"
            raise refuse("run-is-live", message, f"ongpu cancel {run.id}")
        found[run.id] = run
    return [_weigh(run) for run in found.values()]


def ended(site: str | None, seconds_ago: int) -> tuple[list[Candidate], list[Finding]]:
    def ask(agent: Connection) -> list[str]:
        pairs = listed(agent, None)
        return [status.id for facts, status in pairs if _is_old(facts, status, seconds_ago)]

    answers, failures = lookup.on_each_site(ask, site)
    agents = {name: Connection(config.load(name)) for name in answers}
    runs = {run_id: Handle(agents[name], run_id) for name, ids in answers.items() for run_id in ids}
    return [_weigh(run) for run in runs.values()], list(failures.values())


def _is_old(facts: Json, status: Status, seconds: int) -> bool:
    runs = facts["members"] or [facts]
    last_sign = max(x["ended_at"] or x["heartbeat_at"] or x["created_at"] for x in runs)
    return bool(status.is_final and facts["now"] - last_sign >= seconds)


def _weigh(run: Handle) -> Candidate:
    """Counts what `outputs` leaves out too: it would be gone all the same."""
    members, sizes = run.agent.call("runs.with_outputs", run_id=run.id), []
    for run_id in [run.id] if members is None else members:
        found = run.agent.call("outputs.listing", run_id=run_id)
        sizes += [] if found["in_place"] else [found["outputs"][x][0] for x in found["unpulled"]]
    return Candidate(run, len(sizes), sum(sizes))


def remove_folder(run: Handle) -> None:
    run.agent.call("runs.remove", run_id=run.id)
    index.forget(run.id)


def remove(runs: list[Handle]) -> None:
    """And the code that no other run refers to."""
    for run in runs:
        remove_folder(run)
    for agent in {run.agent for run in runs}:
        agent.call("files.collect")


def inputs(
    site: str | None, only_look_at: list[Connection] | None, seconds: int
) -> tuple[list[Json], list[Finding]]:
    """The staged inputs that have been unused for so long. They are freed, unless we only look."""

    def ask(agent: Connection) -> list[Json]:
        listed(agent, 0)  # closes runs that are gone
        found = agent.call("staged.unused", seconds=seconds, free=only_look_at is None)
        return [one | {"site": agent.site.address} for one in found]

    if only_look_at is not None:
        return [one for agent in set(only_look_at) for one in ask(agent)], []
    answers, failures = lookup.on_each_site(ask, site)
    return [one for found in answers.values() for one in found], list(failures.values())
