"""The terminal's side of `shell`."""

import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

import click

from ongpu.agent.base.debug import ignoring
from ongpu.cli import options, parsed, sessions
from ongpu.cli.attach import attend
from ongpu.cli.terminal import terminal
from ongpu.interactive.link import Link
from ongpu.interactive.live_code import LiveCode
from ongpu.interactive.shell import BesideTheShell, Session
from ongpu.interactive.tunnel import Tunnel
from ongpu.model.findings import Error, refuse
from ongpu.model.progress import Progress
from ongpu.model.status import Serves, Status
from ongpu.model.units import show_roughly
from ongpu.runs.track.follow import follow
from ongpu.runs.track.handle import Handle
from ongpu.sites.connection import Connection

QUIET_S = 3  # a break in the link that is mended so soon is not spoken of


def choose(
    run: str | None, on: str | None, force: bool, detach: bool, yes: bool, given: dict[str, Any]
) -> tuple[Handle, bool]:
    """Return the run in whose job the shell opens, and whether it has been started for that."""
    serves: Serves = "hold" if detach else "shell"
    if run is None:
        return sessions.start(serves, on, force, given), True
    handle = sessions.one_run(run, "shell")
    if (status := handle.status()).is_final:
        return _anew(handle, status, serves, on, force, yes, given), True
    sessions.insist_on_no_options("shell", run, on or detach, given)
    return handle, False


def _anew(
    ended: Handle,
    status: Status,
    serves: Serves,
    on: str | None,
    force: bool,
    yes: bool,
    given: dict[str, Any],
) -> Handle:
    """Offer a new job that has an ended run's code, environment and outputs."""
    from ongpu.runs.plan.rerun import resolve_as_a_shell
    from ongpu.runs.plan.run_plan import plan_run

    if on or given["file"] or given["in_place"]:
        message = f"a shell for {ended.id} has that run's site and code"
        raise refuse("bad-option", message, "leave out --on, --file and --in-place")
    has_ended = f"{ended.id} has ended ({status.state})"
    if not (yes or sys.stdin.isatty()):
        fix = f"ongpu shell --yes {ended.id}, for a new job with its code, environment and outputs"
        raise refuse("no-such-run", has_ended, fix)
    plan = plan_run(resolve_as_a_shell(ended, parsed.job_of(given), serves), ended.agent, force)
    question = f"Start a shell with its code, environment and outputs, on {plan.placed.request}?"
    if not (yes or click.confirm(f"{has_ended}. {question}", default=True, err=True)):
        raise refuse("no-such-run", has_ended, "ongpu shell, for one with today's code")
    handle = sessions.launch([plan])
    LiveCode(handle, Progress()).start_from_now()
    return handle


def say_how_to_use(held: Handle) -> None:
    idle = show_roughly(held.record().idle_s or 0)
    terminal().say(f"{held.id} holds its job until nothing has run there for {idle}")
    terminal().say(f"  to work there:   ongpu shell {held.id}")
    terminal().say(f"  to run on it:    ongpu run --in {held.id} COMMAND")
    terminal().say(f"  to give it back: ongpu cancel {held.id}")


def work_in(run: Handle, is_new: bool, command: Sequence[str], ports: Sequence[int]) -> int:
    """Open a shell in the run's job, and return the exit status. A new job ends with that shell."""
    for number in (signal.SIGHUP, signal.SIGTERM):  # so that closing the window ends the job too
        signal.signal(number, signal.default_int_handler)
    session = Session(command, owns_the_job=is_new, progress=terminal())
    is_held, code = not is_new and run.record().serves == "hold", None
    try:
        if not follow(run, terminal(), logs=False, until_running=True).is_final:
            code = _at_the_shell(run, session, ports)
    except KeyboardInterrupt:
        if is_new:
            terminal().say(f"ending {run.id}; `ongpu pull {run.id}` brings what it made")
        elif is_held:
            terminal().say(f"{run.id} goes on; `ongpu shell {run.id}` finds it as it was")
        raise
    finally:
        if code is None and is_new:
            with ignoring(Error):
                run.cancel()
    if is_new or (is_held and code is None and run.status().is_final):
        return _after_its_job(run, code)
    if code is None:
        message = f"{run.id} has ended, or the link to it broke"
        raise refuse("site-unreachable", message, "ongpu status")
    if is_held and not command:
        terminal().say(f"{run.id} still holds its job; `ongpu cancel {run.id}` gives it back")
    return code


def _after_its_job(run: Handle, code: int | None) -> int:
    if code is None:  # the shell never started or was cut off, so show the logs and the cause
        status = attend(run, logs=True, bring_home=True)
        return options.INTERRUPTED if status is None else status or options.OWN_FAILURE
    status = attend(run, logs=False, bring_home=True, out=Progress(), explains=False)
    return options.INTERRUPTED if status is None else code


def _at_the_shell(run: Handle, session: Session, ports: Sequence[int]) -> int | None:
    """Return the shell's exit status, or None if the job ended or the link broke for good."""
    out = BesideTheShell(terminal())
    code = LiveCode(run, out) if run.record().serves in ("shell", "hold") else None
    with Tunnel(run, out) as tunnel:
        while not (link := tunnel.link(0.5)):
            if tunnel.problem:
                raise tunnel.problem
            if tunnel.is_over:
                return None
        if not session.command:
            sessions.say_what_was_granted(run, run.status())
        tunnel.forward_ports(ports)
        terminal().finish()
        before = None
        while link:
            if code and link is not before:
                code.catch_up(link)
            status = session.attend(link)
            if status is not None or not session.can_go_on:
                return status
            link.closed.wait(1)
            before, link = link, _next_link(run, tunnel)
    return None


def _next_link(run: Handle, tunnel: Tunnel) -> Link | None:
    """Wait for the link to come back. Return None if the job has ended."""
    link = tunnel.link(QUIET_S)
    if not (link or tunnel.is_over):
        click.echo(err=True)
        terminal().say(f"the link to {run.id} broke; its shell goes on, and ongpu reconnects")
    looked_at = time.monotonic()
    while not (link or tunnel.is_over):
        link = tunnel.link(1)
        if not link and time.monotonic() > looked_at + 30:  # the job may have gone with its node
            looked_at = time.monotonic()
            with Handle(Connection(run.agent.site, may_prompt=False), run.id) as quiet:
                if quiet.status_or_last_known().is_final:
                    return None
    return link
