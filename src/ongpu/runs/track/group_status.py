"""Sum up the runs of a sweep or a scaling study in one status."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace as changed

from ongpu.model.status import State, Status
from ongpu.runs.track.describe import exit_status

_ORDER: tuple[State, ...] = (
    "running",
    "queued",
    "preparing",
    "unknown",
    "failed",
    "cancelled",
    "succeeded",
)


def tally(runs: Sequence[Status], unsubmitted: int) -> list[str]:
    """Return a text such as "3 failed" for each state that some of the runs are in."""
    states = Counter(run.state for run in runs)
    counts = [f"{states[state]:,} {state}" for state in _ORDER if state in states]
    return [*counts, f"{unsubmitted:,} not submitted"] if unsubmitted else counts


def summed(group: Status, runs: list[Status], planned: int) -> Status:
    unsubmitted = planned - len(runs)
    first = min(runs, key=lambda run: _ORDER.index(run.state))
    waits = f": {first.detail}" if first.state == "queued" and first.detail else ""

    def total(key: str) -> int | None:
        # An array's outputs are its own, and a sweep's are its runs'.
        known = [getattr(run, key) for run in (group, *runs) if getattr(run, key) is not None]
        return sum(known) if known else None

    return changed(
        group,
        state=first.state,
        exit_code=exit_status(first) if first.is_final else None,
        reason=first.reason,
        detail=", ".join(tally(runs, unsubmitted)) + waits,
        findings=(),
        expected_start=first.expected_start,
        obstacle=first.obstacle,
        output_files=total("output_files"),
        unpulled_files=total("unpulled_files"),
        unpulled_bytes=total("unpulled_bytes"),
        runs=tuple(runs),
        unsubmitted_runs=unsubmitted,
    )
