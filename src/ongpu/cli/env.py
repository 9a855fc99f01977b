"""The `env` commands."""

from typing import Any

import click

from ongpu.cli import options, parsed
from ongpu.cli.mode import Mode


@click.group()
def env() -> None:
    """Build, list and remove environments."""


@env.command(context_settings=options.ENDS_AT_COMMAND, cls=options.Command)
@options.on_site
@options.request
@options.with_packages
@options.code
@click.option("--force", is_flag=True, help="Build even if ongpu's checks refuse the request.")
@options.as_json
@click.argument("command", nargs=-1, type=click.Path(readable=False))
def build(on: str | None, force: bool, **given: Any) -> None:
    """Build the environment that `run` would use, but run nothing."""
    from ongpu.cli.terminal import print_json, terminal
    from ongpu.runs.plan.resolve import resolve_job
    from ongpu.runs.plan.run_plan import plan_run
    from ongpu.runs.stage.code import with_code_sent
    from ongpu.runs.stage.provide import provide
    from ongpu.sites import config
    from ongpu.sites.connection import Connection

    job, out = parsed.job_of(given), terminal()
    for member in config.load(on).members():
        agent = Connection(member)
        plan = plan_run(resolve_job(job, agent, force, needs_command=False), agent, force)
        for finding in plan.insist():
            out.notice(finding)
        before = plan.software
        if before.recipe and before.recipe.uses_code:
            plan = with_code_sent(plan, out)
        plan = provide(plan, out, detach=False)
        recipe = plan.software.recipe
        if recipe and not before.is_ready:
            on_host = f" on {member.host}" if member.host else ""
            out.say(f"built in {recipe.folder}{on_host}")
    if Mode.json:
        place = {"id": recipe.key if recipe else None, "folder": recipe.folder if recipe else None}
        print_json({"ok": True, "findings": plan.insist(), **place})


@env.command(cls=options.Command)
@options.only_site
@options.as_json
def ls(on: str | None) -> None:
    """List the environments on your sites."""
    from ongpu.cli.terminal import print_json, print_table, terminal
    from ongpu.model.units import show_bytes, show_roughly
    from ongpu.runs import environments

    listed, findings = environments.listing(on)
    for finding in findings:
        terminal().notice(finding)
    if Mode.json:
        return print_json({"environments": listed, "findings": findings})
    if not listed:
        return terminal().say("no environments yet")
    rows = [
        [
            *(row.id, row.site, row.state, row.project or "", row.origin or "", row.python or ""),
            ", ".join(row.frameworks),
            show_bytes(row.bytes) if row.bytes else "",
            "" if row.unused_s is None else f"{show_roughly(row.unused_s)} ago",
        ]
        for row in listed
    ]
    head = [
        "ENVIRONMENT",
        "SITE",
        "STATE",
        "PROJECT",
        "FROM",
        "PYTHON",
        "FRAMEWORKS",
        "SIZE",
        "USED",
    ]
    return print_table([head, *rows])


@env.command(cls=options.Command)
@click.argument("ids", metavar="[ENVIRONMENT]...", nargs=-1)
@click.option(
    "--all", "everything", is_flag=True, help="Remove all that no queued or running run uses."
)
@options.only_site
@options.as_json
def rm(ids: tuple[str, ...], everything: bool, on: str | None) -> None:
    """Remove environments from their sites.

    The next run that needs one builds it again. `rerun` still gets the package versions of the
    first run.
    """
    from ongpu.cli.terminal import print_json, terminal
    from ongpu.model.findings import refuse
    from ongpu.model.units import counted
    from ongpu.runs import environments

    if bool(ids) == everything:
        raise refuse(
            "bad-option",
            "say which environments to remove",
            "give an id from ongpu env ls, or --all",
        )
    removed, findings = environments.remove(list(ids), on)
    for finding in findings:
        terminal().notice(finding)
    terminal().say(f"removed {counted(len(removed), 'environment')}")
    if Mode.json:
        print_json({"ok": True, "removed": removed, "findings": findings})
