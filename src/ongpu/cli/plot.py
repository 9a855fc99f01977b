"""The `plot` command."""

from pathlib import Path

import click

from ongpu.cli import options


@click.command(cls=options.Command)
@options.run_argument("runs", metavar="[RUN]...", nargs=-1)
@click.option(
    "--metric",
    "metrics",
    metavar="NAME",
    multiple=True,
    help="The curve to draw, like val_loss or '*acc*'. Default: the main ones.",
)
@click.option("-f", "--follow", is_flag=True, help="Keep drawing until the runs end.")
@click.option(
    "--png",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also save the curves as a picture.",
)
@options.as_json
def plot(runs: tuple[str, ...], metrics: tuple[str, ...], follow: bool, png: Path | None) -> None:
    """Draw the curves in a run's log and files, such as its loss.

    Several runs, or the runs of a sweep, are drawn together. Without RUN, take this project's
    latest run.
    """
    from ongpu.cli import plotting

    plotting.show(runs, metrics, follow, png)
