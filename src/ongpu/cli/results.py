"""The table of a sweep or a scaling study: on the terminal, as JSON, and as files."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from ongpu.cli import show
from ongpu.cli.options import Mode
from ongpu.cli.terminal import print_table, terminal
from ongpu.model import extras
from ongpu.model.findings import info, warning
from ongpu.model.status import Group, Status
from ongpu.model.units import show_roughly
from ongpu.runs.handle import Handle
from ongpu.studies import ranking, sheet, speedup

MOST_ROWS = 30
Document = dict[str, object]


def present(
    run: Handle, status: Status, folder: Path | None, metric: str | None = None, prints: bool = True
) -> Document:
    """Writes its files into `folder`, if there is one. Returns what `--json` prints."""
    group, prints = run.group(), prints and not Mode.json
    assert group
    if group.kind == "scale":
        if metric:
            terminal().notice(warning("no-effect", "--metric has no effect on a scaling study"))
        return _of_a_study(group, status, folder, prints)
    metric = metric or group.metric
    status = with_metrics(run, status, metric) if metric else status
    runs, title = status.runs or (), [ranking.parse(metric)[0]] if metric else []
    if prints:
        _print_runs(runs, list(group.points[0]), title, whole=folder is None)
    if folder:
        rows: list[list[object]] = [
            ["run", *group.points[0], *title, "state", "exit_code", "seconds"]
        ]
        for one in runs:
            own = [*(one.values or {}).values(), *[one.metric] * len(title)]
            rows.append([one.id, *own, one.state, one.exit_code, one.elapsed_s])
        sheet.write(folder / "results.csv", rows)
        terminal().say(f"the table is in {show.near(folder / 'results.csv')}")
    document: Document = msgspec.to_builtins(status)
    return document


def with_metrics(run: Handle, status: Status, metric: str) -> Status:
    status, notes = ranking.with_metrics(run, status, metric)
    name, direction = ranking.parse(metric)
    if sources := sorted({x.metric_source for x in status.runs or (status,) if x.metric_source}):
        order = {"min": "; the least comes first", "max": "; the largest comes first", None: ""}
        ranked = order[direction if status.runs else None]
        terminal().say(f"{name} is read from {', '.join(sources[:3])}{ranked}")
    for note in notes:
        terminal().notice(note)
    return status


def _print_runs(runs: Sequence[Status], names: list[str], title: list[str], whole: bool) -> None:
    rows = [["RUN", *names, *title, "STATE", "TIME"]]
    for one in runs if whole else runs[:MOST_ROWS]:
        number = ["" if one.metric is None else f"{one.metric:.6g}"] * len(title)
        took = "" if one.elapsed_s is None else show_roughly(one.elapsed_s)
        rows.append([one.id, *(one.values or {}).values(), *number, show.state(one), took])
    print_table(rows)
    if len(rows) <= len(runs):
        terminal().say(f"and {len(runs) - MOST_ROWS:,} more")


def _of_a_study(group: Group, status: Status, folder: Path | None, prints: bool) -> Document:
    (axis,), rows = group.points[0], speedup.table(speedup.counted(group, status))
    best, doubt = speedup.worth_asking(rows), speedup.doubt(rows)
    if prints:
        _print_sizes(rows, axis)
    for one in status.runs or ():
        if one.state == "failed":
            terminal().notice(warning(one.reason or "script-error", f"{one.id}: {one.detail}"))
    if doubt and status.is_final:
        terminal().notice(doubt)
    if best:
        larger = next((row for row in rows if row.size > best.size and row.efficiency), None)
        why = "it is the largest that was tried, and more may help"
        if larger:
            why = f"at {larger.size}, the efficiency is {larger.efficiency:.0%}"
        terminal().say(f"the largest size worth asking for is --{axis} {best.size}: {why}")
    if folder:
        columns = [axis, *speedup.Row.__struct_fields__[1:]]
        sheet.write(folder / "scale.csv", [columns, *map(msgspec.structs.astuple, rows)])
        is_compared = sum(bool(row.efficiency) for row in rows) > 1
        plotted = is_compared and extras.has("plots")
        if plotted:
            speedup.plot(rows, axis, status.id, folder / "scale.png")
        elif is_compared:
            message = "a plot needs ongpu's `plots` extra"
            terminal().notice(info("extra-missing", message, extras.how_to_get("plots")))
        terminal().say(f"wrote {show.near(folder / 'scale.csv')}" + " and scale.png" * plotted)
    added = {"axis": axis, "sizes": rows, "worth": best and best.size}
    return {**msgspec.to_builtins(status), **added}


def _print_sizes(rows: Sequence[speedup.Row], axis: str) -> None:
    table = [[axis.upper(), "RUNS", "TIME", "SPREAD", "SPEED-UP", "EFFICIENCY", "GPU-HOURS"]]
    for row in rows:
        time, spread = row.time_s or 0, (row.longest_s or 0) - (row.shortest_s or 0)
        cells = [
            row.runs and (f"{time:.1f}s" if time < 60 else show_roughly(time)),
            row.runs > 1 and f"±{spread / 2 / time:.0%}",
            row.speedup and f"{row.speedup:.2f}×",
            row.efficiency and f"{row.efficiency:.0%}",
            row.gpu_hours and f"{row.gpu_hours:.3g}",
        ]
        table.append([str(row.size), str(row.runs), *(str(cell or "-") for cell in cells)])
    print_table(table)
