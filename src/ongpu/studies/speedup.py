"""What a scaling study's times mean."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ongpu.model.findings import Finding, warning
from ongpu.model.status import Group, Status
from ongpu.studies.scale import amount

WORTH = 0.7  # the least efficiency at which a size is still worth asking for
MOST_EFFICIENT, MOST_SPREAD = 1.05, 0.5  # 100%, and the noise of timing; of a size's median
NOUNS = {
    "gpus": "GPUs a node",
    "cpus": "CPUs a node",
    "nodes": "nodes",
    "procs": "processes a node",
}


class Row(msgspec.Struct, frozen=True):
    """One size. All but its first two are unknown until a run of it has succeeded."""

    size: int
    runs: int
    time_s: float | None = None  # the median
    shortest_s: float | None = None
    longest_s: float | None = None
    speedup: float | None = None
    efficiency: float | None = None
    gpu_hours: float | None = None


def counted(group: Group, study: Status) -> list[Status]:
    return [run for run in study.runs or () if not (group.warms_up and run.id == f"{study.id}_0")]


def table(runs: Sequence[Status]) -> list[Row]:
    """Speed-up and efficiency are against the smallest size, above 0, that has a time."""
    by_size: dict[int, list[Status]] = {}
    for run in runs:
        done = by_size.setdefault(amount(*(run.values or {}).values()), [])
        done += [run] * (run.state == "succeeded")
    times = {size: [max(r.elapsed_s or 0, 1e-3) for r in done] for size, done in by_size.items()}
    base = min((size for size in times if size and times[size]), default=None)
    rows = []
    for size, taken in sorted(times.items()):
        if not taken or not (request := by_size[size][0].request):
            rows.append(Row(size, 0))
            continue
        time = statistics.median(taken)
        speedup = statistics.median(times[base]) / time if base else None
        efficiency = speedup * base / size if speedup and base and size else None
        hours = time * request.gpus * request.nodes / 3600
        rows.append(Row(size, len(taken), time, min(taken), max(taken), speedup, efficiency, hours))
    return rows


def doubt(rows: Sequence[Row]) -> Finding | None:
    """Why these times cannot say which size is worth asking for."""
    known = [row for row in rows if row.efficiency and row.time_s]
    for row in known if len(known) > 1 else ():
        spread = (row.longest_s or 0) - (row.shortest_s or 0)
        if row.runs < 2:
            why, fix = "was timed only once", "--repeat 3"
        elif (row.efficiency or 0) > MOST_EFFICIENT:
            why = f"is faster than its size can explain ({row.efficiency:.0%})"
            fix = "look for a cache, or for work that it skips; --option=--exclusive on Slurm"
        elif spread > max(1, MOST_SPREAD * (row.time_s or 0)):
            why = "took very different times, as on a node that others use"
            fix = "--option=--exclusive on Slurm; or a larger --repeat"
        else:
            continue
        return warning("no-verdict", f"no size is recommended: {row.size} {why}", fix)
    return None


def worth_asking(rows: Sequence[Row]) -> Row | None:
    """None until two sizes can be compared."""
    known = [row for row in rows if row.efficiency and row.time_s]
    best = known[0] if len(known) > 1 and not doubt(rows) else None
    for row in known[1:]:
        if best and (row.efficiency or 0) >= WORTH and (row.time_s or 0) < (best.time_s or 0):
            best = row
    return best


def plot(rows: Sequence[Row], axis: str, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    known = [row for row in rows if row.time_s and row.speedup]
    sizes, best = [row.size for row in known], worth_asking(rows)
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    time, speedup = figure.subplots(1, 2)
    medians = [row.time_s or 0 for row in known]
    spread = [[abs((getattr(row, end) or 0) - (row.time_s or 0)) for row in known] for end in _ENDS]
    time.errorbar(sizes, medians, spread, marker="o", capsize=4)
    time.set_ylabel("seconds (median, least and most)")
    base = min(size for size in sizes if size)
    speedup.plot(sizes, [size / base for size in sizes], "--", color="grey", label="ideal")
    speedup.plot(sizes, [row.speedup or 0 for row in known], marker="o", label="measured")
    if best:
        style = {"marker": "o", "markersize": 14, "fillstyle": "none", "linestyle": ""}
        speedup.plot(best.size, best.speedup or 0, label="worth asking for", **style)
    speedup.set_ylabel("speed-up")
    speedup.legend(frameon=False)
    for panel in (time, speedup):
        panel.set(xlabel=NOUNS[axis], xticks=sizes, ylim=(0, panel.get_ylim()[1] * 1.05))
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


_ENDS = ("shortest_s", "longest_s")
