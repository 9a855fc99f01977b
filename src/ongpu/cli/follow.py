"""The commands for runs that have been submitted."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from ongpu.cli import options, parsed
from ongpu.cli.mode import Mode

if TYPE_CHECKING:
    from ongpu.model.findings import Finding


@click.command(cls=options.Command)
@options.latest_run
@click.option("--watch", is_flag=True, help="Keep updating the status until the run ends.")
@options.metrics
@options.as_json
def status(
    run: str | None, watch: bool, metrics: tuple[str, ...], mean_over: tuple[str, ...]
) -> None:
    """Show a run's state, and how much of its GPUs it uses.

    Without RUN, show this project's latest run. RUN may also be SITE:JOBID, for any job of yours.
    """
    from ongpu.agent.record.run_ids import is_foreign
    from ongpu.cli import watching
    from ongpu.cli.terminal import terminal
    from ongpu.runs.results import record_reader

    asked = parsed.columns_of(metrics, mean_over)
    if run and is_foreign(run):
        from ongpu.cli import foreign

        return foreign.status(run, watch, bool(asked))
    with record_reader.find(run, terminal()) as handle:
        return watching.show_status(handle, asked, watch and not handle.agent.reads_a_copy)


@click.command(cls=options.Command)
@options.latest_run
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@click.option(
    "-n", "--lines", type=click.IntRange(0, 10**9), metavar="N", help="Print only the last N lines."
)
@click.option(
    "--rank",
    type=int,
    metavar="N",
    help="Print only this rank's lines. Without a launcher, N is a node.",
)
def logs(run: str | None, follow: bool, lines: int | None, rank: int | None) -> int:
    """Print a run's stdout and stderr, in the order in which they were written.

    Without RUN, print those of this project's latest run. RUN may also be SITE:JOBID, for any job
    of yours.
    """
    from ongpu.agent.record.run_ids import is_foreign
    from ongpu.cli.attach import attend
    from ongpu.cli.terminal import terminal
    from ongpu.model.findings import refuse
    from ongpu.runs.results import record_reader
    from ongpu.runs.track import ranks
    from ongpu.runs.track.follow import Tail, read_logs

    if run and is_foreign(run):
        from ongpu.cli import foreign

        foreign.logs(run, follow, rank, lines)
        return 0
    with record_reader.find(run, terminal()) as handle:
        label = "" if rank is None else ranks.label_of(handle, rank)
        out, tail = ranks.only(label, terminal()), None if lines is None else Tail(lines, label)
        if follow and not handle.agent.reads_a_copy:
            if tail and handle.group():
                message = f"-n: {handle.id} has many runs, and -f shows only their states"
                raise refuse("bad-option", message, f"ongpu logs -f -n {lines} {handle.id}_0")
            return options.INTERRUPTED if attend(handle, True, False, out, tail=tail) is None else 0
        if not read_logs(handle, out, tail):
            current = handle.status()
            terminal().say(f"{current.id} has printed nothing; its state is {current.state}")
    return 0


@click.command(cls=options.Command)
@options.latest_run
@options.as_json
def wait(run: str | None) -> int:
    """Wait for a run to end, and exit with its exit status.

    Without RUN, wait for this project's latest run.
    """
    from ongpu.cli.attach import attend
    from ongpu.cli.start import attend_all
    from ongpu.runs.track import lookup

    with lookup.find(run) as handle:
        if handle.status_or_last_known().runs:
            status = attend_all(handle, logs=False, bring_home=False)
        else:
            status = attend(handle, logs=False, bring_home=False)
    return options.INTERRUPTED if status is None else status


@click.command(cls=options.Command)
@options.run_argument("runs", metavar="RUN...", nargs=-1, required=True)
@options.as_json
def cancel(runs: tuple[str, ...]) -> None:
    """Stop runs and free their GPUs. Their outputs are kept."""
    from ongpu.cli.terminal import print_json, terminal
    from ongpu.runs.track import lookup
    from ongpu.studies.parts import others_of

    statuses = []
    for handle in [lookup.find(run) for run in runs]:
        with handle:
            first, trouble = handle.cancel()
            outcomes = [(first, trouble)]
            if first.runs:
                outcomes += [other.cancel() for other in others_of(handle, terminal())]
        for current, trouble in outcomes:
            if trouble:
                terminal().notice(trouble)
            if not current.is_final:
                outcome = "has been told to stop"
            elif current.state == "cancelled":
                outcome = "is cancelled"
            else:
                outcome = f"had already {current.state}"
            terminal().say(f"{current.id} {outcome}")
            statuses.append(current)
    if Mode.json:
        print_json({"runs": statuses})


@click.command(cls=options.Command)
@options.run_argument("runs", metavar="[RUN]...", nargs=-1)
@click.option(
    "--older-than",
    metavar="TIME",
    help="Remove the runs that ended at least this long ago, like 30d.",
)
@click.option("--all", "everything", is_flag=True, help="Remove all runs that have ended.")
@click.option("--data", is_flag=True, help="Remove the inputs that no queued or running run needs.")
@options.only_site
@click.option(
    "-y", "--yes", is_flag=True, help="Do not ask before removing files that you have not pulled."
)
@options.as_json
def clean(
    runs: tuple[str, ...],
    older_than: str | None,
    everything: bool,
    data: bool,
    on: str | None,
    yes: bool,
) -> int:
    """Remove ended runs and unused inputs from their sites.

    Files that you have pulled stay on this machine.
    """
    from ongpu.cli.terminal import print_json, terminal
    from ongpu.model import settings, units
    from ongpu.model.findings import refuse
    from ongpu.runs.results import clean

    selectors = [bool(runs), bool(older_than), everything].count(True)
    if selectors > 1 or not (selectors or data):
        fix = "give RUN, --older-than 30d, --all or --data"
        raise refuse("bad-option", "say what to clean", fix)
    age_s = 0
    if older_than:
        age_s = settings.validate(
            older_than, units.parse_time, "bad-option", lambda _: "--older-than"
        )
    searches_sites = bool(older_than or everything)
    chosen, findings = clean.ended(on, age_s) if searches_sites else (clean.named(list(runs)), [])
    _notice_all(findings)
    at_risk = [f"{ended.run.id}: {loss}" for ended in chosen for loss in ended.losses]
    if at_risk and not yes and not _agrees_to_lose(at_risk):
        chosen = [ended for ended in chosen if not ended.losses]
    removed, failures = clean.remove(chosen)
    _notice_all(failures)
    if selectors:
        terminal().say(f"removed {units.counted(len(removed), 'run')}")

    frees = data or searches_sites
    only_list_on = None if frees else [ended.run.agent for ended in chosen]
    unused, input_findings = clean.inputs(on, only_list_on, age_s, terminal())
    _say_which_inputs(unused, frees)
    if data and not unused:
        terminal().say("no staged input is unused")
    if not searches_sites:
        _notice_all(input_findings)

    ok = not any(finding.severity == "error" for finding in failures)
    if Mode.json:
        print_json(
            {
                "ok": ok,
                "removed": removed,
                "freed": unused if frees else [],
                "unused": [] if frees else unused,
                "findings": (findings or input_findings) + failures,
            }
        )
    return 0 if ok else options.OWN_FAILURE


def _notice_all(findings: Iterable["Finding"]) -> None:
    from ongpu.cli.terminal import terminal

    for finding in findings:
        terminal().notice(finding)


def _agrees_to_lose(at_risk: list[str]) -> bool:
    """Ask whether files that were not pulled may be removed. With no terminal, refuse."""
    from ongpu.model.findings import refuse
    from ongpu.model.text import printable

    message = "this machine has no copy of the following, which would be lost"
    if not sys.stdin.isatty():
        fix = "ongpu pull --all RUN, or add --yes to drop them"
        raise refuse("not-pulled", f"{message}, so nothing was removed", fix, at_risk)
    click.echo("\n  ".join([f"{message.capitalize()}:", *map(printable, at_risk)]), err=True)
    return click.confirm("Drop them?", err=True)


def _say_which_inputs(unused: Sequence[Mapping[str, Any]], were_freed: bool) -> None:
    from ongpu.cli.terminal import terminal
    from ongpu.model.units import show_bytes

    verb = "freed" if were_freed else "unused:"
    for entry in unused:
        size = show_bytes(entry["bytes"])
        terminal().say(f"{verb} {size} on {entry['site']}, from {entry['source']}")
    if unused and not were_freed:
        terminal().say("`ongpu clean --data` frees them")
