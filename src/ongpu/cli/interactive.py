"""`shell` and `notebook`."""

from typing import Any

import click

from ongpu.cli import options

_SHARED = options.together(
    options.latest_run, options.on_sites, options.request, options.inputs, options.code
)
_FORCE = click.option("--force", is_flag=True, help="Submit despite a refusal.")


@click.command(cls=options.Command)
@_SHARED
@options.ports
@_FORCE
def shell(
    run: str | None, on: str | None, ports: tuple[int, ...], force: bool, **given: Any
) -> int:
    """Open a terminal on a GPU node, or in a running job.

    Leaving it gives the GPUs back. With RUN, that job goes on.
    """
    from ongpu.cli import sessions

    return sessions.shell(sessions.run_for("shell", run, on, force, given), bool(run), ports)


@click.command(cls=options.Command)
@_SHARED
@click.option("--stop-if-idle", metavar="TIME", help="When nothing has run so long. Default: 1h.")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@click.option("-d", "--detach", is_flag=True, help="Return once it is submitted.")
@_FORCE
def notebook(
    run: str | None, on: str | None, no_browser: bool, detach: bool, force: bool, **given: Any
) -> int:
    """Open JupyterLab on a GPU node. With RUN, go back to that one."""
    from ongpu.cli import sessions

    found = sessions.run_for("notebook", run, on, force, given)
    if detach:
        sessions.say_how_to_go_on(found)
        click.echo(found.id)
        return 0
    return sessions.notebook(found, is_new=not run, opens_browser=not no_browser)
