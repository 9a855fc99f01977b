"""The commands that look back at runs: `note`, `compare`, `diff`, `code` and `usage`."""

import contextlib
from pathlib import Path

import click

from ongpu.cli import options
from ongpu.cli.mode import Mode

a_run = options.run_argument("run")


@click.command(cls=options.Command)
@a_run
@click.argument("text", required=False)
@options.as_json
def note(run: str, text: str | None) -> None:
    """Give a run a note, which `ls` shows and searches.

    TEXT replaces the earlier note, and '' removes it. Without TEXT, print the note.
    """
    from ongpu.cli.terminal import print_json, terminal
    from ongpu.history import notes
    from ongpu.model.text import printable
    from ongpu.runs.results import record_reader
    from ongpu.runs.track import lookup

    with record_reader.find(run, terminal()) if text is None else lookup.find(run) as handle:
        status = handle.status() if text is None else notes.write(handle, text, terminal())
    if Mode.json:
        print_json({"id": status.id, "note": status.note})
    elif not status.note:
        terminal().say(f"{status.id} has no note")
    elif text is None:
        print(printable(status.note))
    else:
        terminal().say(f"noted for {status.id}")


@click.command(cls=options.Command)
@options.run_argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--metric",
    "metrics",
    metavar="NAME",
    multiple=True,
    help="A number to show, like val_loss. Default: the runs' main numbers.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print the table as CSV.")
@options.as_json
def compare(runs: tuple[str, ...], metrics: tuple[str, ...], as_csv: bool) -> None:
    """Show what differs between runs, beside their results.

    A sweep stands for all its runs.
    """
    from ongpu.cli import comparing
    from ongpu.cli.terminal import print_json, terminal
    from ongpu.history.compare import compare
    from ongpu.model.findings import refuse
    from ongpu.runs.results import record_reader

    if as_csv and Mode.json:
        raise refuse("bad-option", "--csv and --json both say how to print", "keep one")
    with contextlib.ExitStack() as stack:
        handles = [stack.enter_context(record_reader.find(run, terminal())) for run in runs]
        comparison = compare(handles, metrics)
    for finding in comparison.findings:
        terminal().notice(finding)
    if Mode.json:
        print_json(comparison)
    elif as_csv:
        comparing.print_csv(comparison)
    else:
        comparing.print_comparison(comparison)


@click.command(cls=options.Command)
@a_run
@options.run_argument("other", metavar="[RUN]", required=False)
@options.as_json
def diff(run: str, other: str | None) -> None:
    """Show how two runs differ: code, arguments, packages and inputs.

    With one RUN, compare it with this project's files and job file as they are now.
    """
    from ongpu.cli import comparing
    from ongpu.cli.terminal import print_json, terminal
    from ongpu.history import diff
    from ongpu.project.root import Project
    from ongpu.runs.results import record_reader

    with record_reader.find(run, terminal()) as old:
        if other is None:
            found = diff.with_the_tree(old, Project.find())
        else:
            with record_reader.find(other, terminal()) as new:
                found = diff.of_runs(old, new)
    for finding in found.findings:
        terminal().notice(finding)
    if Mode.json:
        print_json(found)
    else:
        comparing.print_diff(found)


@click.command(cls=options.Command)
@a_run
@click.option(
    "--to",
    metavar="DIR",
    type=click.Path(path_type=Path, readable=False),
    help="A new or empty folder for the code. Default: ongpu-runs/ID-code.",
)
@options.as_json
def code(run: str, to: Path | None) -> None:
    """Get a run's exact code back, with a job file that repeats it."""
    import shlex

    from ongpu.agent.record.run_ids import listed_id
    from ongpu.cli import show
    from ongpu.cli.terminal import print_json, terminal
    from ongpu.history.restore import restore
    from ongpu.model.units import counted
    from ongpu.runs.results import pull, record_reader

    with record_reader.find(run, terminal()) as handle:
        folder = to or pull.top_of(listed_id(handle.id)) / f"{handle.id}-code"
        restored = restore(handle, folder)
    for finding in restored.findings:
        terminal().notice(finding)
    also = f", and the job file {restored.job_file}" if restored.job_file else ""
    terminal().say(
        f"{show.near(folder)}/ has the {counted(restored.files, 'file')} of {handle.id}{also}"
    )
    if restored.command:
        place = shlex.quote(show.near(folder / restored.subfolder))
        terminal().say(f"  to repeat it:  cd {place} && {shlex.join(restored.command)}")
    if Mode.json:
        print_json(restored)


@click.command(cls=options.Command)
@options.since
@options.only_site
@options.as_json
def usage(since: str | None, on: str | None) -> None:
    """Show your GPU-hours by site and project, and how many were idle.

    Runs that have been cleaned still count.
    """
    from ongpu.cli.terminal import print_json, print_table, terminal
    from ongpu.history import gpu_hours, periods

    def hours(value: float) -> str:
        return "<0.01" if 0 < value < 0.005 else f"{value:,.2f}"

    found = gpu_hours.since(None if since is None else periods.start_of(since), on)
    for finding in found.findings:
        terminal().notice(finding)
    if Mode.json:
        return print_json(found)
    if not found.usage:
        return terminal().say("no run has held a GPU" + (" in that time" if since else ""))
    rows = [["SITE", "PROJECT", "RUNS", "GPU-HOURS", "IDLE", "NOT MEASURED"]]
    for row in [*found.usage, found.total] if len(found.usage) > 1 else found.usage:
        idle, unmeasured = "", row.gpu_hours - row.measured_gpu_hours
        if row.idle_gpu_hours is not None:
            idle = f"{hours(row.idle_gpu_hours)} ({row.idle_gpu_hours / row.gpu_hours:.0%})"
        gap = hours(unmeasured) if unmeasured > 0.05 * row.gpu_hours else ""
        names = [row.site or "total", row.project or ""]
        rows.append([*names, f"{row.runs:,}", hours(row.gpu_hours), idle, gap])
    has_gaps = any(row[-1] for row in rows[1:])
    return print_table(rows if has_gaps else [row[:-1] for row in rows])
