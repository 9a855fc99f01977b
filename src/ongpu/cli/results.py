"""The table of a sweep: on the terminal, as JSON, and as files."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from ongpu.cli import scaling, show
from ongpu.cli.mode import Mode
from ongpu.cli.terminal import print_table, terminal
from ongpu.model.status import Status
from ongpu.model.units import show_roughly
from ongpu.runs.track.handle import Handle
from ongpu.studies import ranking, sheet

MOST_ROWS = 30
Document = dict[str, object]


def present(
    run: Handle, status: Status, folder: Path | None, metric: str | None = None, prints: bool = True
) -> Document:
    """Show a group's table, and write its files into `folder` if there is one.

    Return the document that `--json` prints.
    """
    group = run.group()
    assert group
    prints = prints and not Mode.json
    if group.kind == "scale":
        return scaling.present(run, status, folder, metric, prints)
    metric = metric or group.metric
    metric_columns = []
    if metric:
        status = with_metrics(run, status, metric)
        metric_columns = [ranking.parse(metric)[0]]
    runs = status.runs or ()
    if prints:
        _print_runs(runs, list(group.points[0]), metric_columns, whole=folder is None)
    if folder and not run.is_a_job_script():  # an array's folder holds its script's own files
        rows: list[list[object]] = [
            ["run", *group.points[0], *metric_columns, "state", "exit_code", "seconds"]
        ]
        for member in runs:
            values = (member.values or {}).values()
            number = [member.metric] if metric else []
            outcome = [member.state, member.exit_code, member.elapsed_s]
            rows.append([member.id, *values, *number, *outcome])
        sheet.write(folder / "results.csv", rows)
        terminal().say(f"the table is in {show.near(folder / 'results.csv')}")
    document: Document = msgspec.to_builtins(status)
    return document


def with_metrics(run: Handle, status: Status, metric: str) -> Status:
    """Return the status with the metric filled in, and say where it was read from."""
    status, notes = ranking.with_metrics(run, status, metric)
    name, direction = ranking.parse(metric)
    if sources := sorted({x.metric_source for x in status.runs or (status,) if x.metric_source}):
        order = {"min": "; the least comes first", "max": "; the largest comes first", None: ""}
        ranked = order[direction if status.runs else None]
        terminal().say(f"{name} is read from {', '.join(sources[:3])}{ranked}")
    for note in notes:
        terminal().notice(note)
    return status


def _print_runs(
    runs: Sequence[Status], names: list[str], metric_columns: list[str], whole: bool
) -> None:
    shown = runs if whole else runs[:MOST_ROWS]
    rows = [["RUN", *names, *metric_columns, "STATE", "TIME"]]
    for run in shown:
        row = [run.id, *(run.values or {}).values()]
        if metric_columns:
            row.append("" if run.metric is None else f"{run.metric:.6g}")
        took = "" if run.elapsed_s is None else show_roughly(run.elapsed_s)
        rows.append([*row, show.state(run), took])
    print_table(rows)
    if hidden := len(runs) - len(shown):
        terminal().say(f"and {hidden:,} more")
