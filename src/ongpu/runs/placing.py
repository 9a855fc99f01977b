"""Where on a site a request goes: to its scheduler, or to some of its bare hosts."""

from dataclasses import replace

from ongpu import schedulers
from ongpu.model.findings import Error, Finding, error, warning
from ongpu.model.job import Request
from ongpu.model.units import counted
from ongpu.runs import checking, lookup
from ongpu.schedulers.base import Placement
from ongpu.sites import ahead
from ongpu.sites.connection import Connection

Seat = tuple[Connection, Placement]


def place(
    agent: Connection,
    request: Request,
    stated: bool,
    force: bool,
    fresh: bool = False,
    leader: str | None = None,
) -> list[Seat]:
    """One seat, or one for each bare host of the run, the leader's first."""
    scheduler, site = schedulers.DIRECT, agent.site
    if site.scheduler:
        return [(agent, checking.place(agent, request, fresh))]
    if not (site.hosts or site.host):
        return [(agent, scheduler.place(agent, request, stated, force))]

    def ask(host: Connection) -> Seat:
        return host, scheduler.place(host, request, stated, force)

    members = site.members()
    answers = lookup.side_by_side(members, ask, False) if len(members) > 1 else {}
    seats = [a for a in answers.values() if not isinstance(a, Finding)]
    dead = [a for a in answers.values() if isinstance(a, Finding)]
    if not answers:
        seats = [ask(agent if site.host else ahead.connection(members[0]))]
    if not seats:
        raise Error(*(error(f.code, f.message, f.fix, f.evidence) for f in dead))
    return _choose(site.name, request, seats, dead, leader)


def any_host(agent: Connection) -> Connection:
    """For a question that each host of a site would answer alike."""
    return place(agent, Request(gpus=0), True, False)[0][0] if agent.site.hosts else agent


def _choose(
    site: str, request: Request, seats: list[Seat], dead: list[Finding], leader: str | None
) -> list[Seat]:
    def is_refused(seat: Seat) -> bool:
        return any(finding.severity == "error" for finding in seat[1].findings)

    def cost(seat: Seat) -> tuple[int, ...]:
        placed = seat[1]
        # Of those that are free the fullest, so that a whole host stays free for a large run.
        room = -placed.spare_gpus if placed.obstacle else placed.spare_gpus
        return is_refused(seat), is_refused(seat) * -len(placed.cards), bool(placed.obstacle), room

    chosen = sorted(seats, key=lambda seat: (seat[0].site.host != leader, cost(seat)))[
        : request.nodes
    ]
    able = [seat for seat in seats if not is_refused(seat)]
    found = [warning(f.code, f"{f.message}; going on without it") for f in dead]
    if able and len(able) < request.nodes:
        each = f" with {Request(request.gpus, request.gpu_type)}" if request.gpus else ""
        message = (
            f"{site} has {counted(len(able), 'host')}{each} that it can reach, not {request.nodes}"
        )
        raise Error(error("impossible-request", message, f"--nodes {len(able)}"), *found)
    busy = [f"{host.site.host}: {placed.obstacle}" for host, placed in chosen if placed.obstacle]
    if able and busy and request.nodes > 1:
        message = f"a run on {request.nodes} hosts takes them all at once, and they are not free"
        found.append(error("gpus-busy", message, "wait for those runs, or use fewer --nodes", busy))
    (host, placed), *others = chosen
    return [(host, replace(placed, findings=(*found, *placed.findings))), *others]
