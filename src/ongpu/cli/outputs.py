"""The `pull` and `files` commands."""

import sys
import time
from pathlib import Path

import click

from ongpu.cli import options, parsed
from ongpu.cli.mode import Mode


def _with_patterns(
    run: str | None, patterns: tuple[str, ...]
) -> tuple[str | None, tuple[str, ...]]:
    """Take a first argument that cannot be a run's id for the first pattern."""
    from ongpu.agent.record.run_ids import is_foreign

    if run and set(run) & set("*?[./!") and not is_foreign(run):
        return None, (run, *patterns)
    return run, patterns


@click.command(cls=options.Command)
@options.latest_run
@click.argument("patterns", metavar="[PATTERN]...", nargs=-1)
@click.option(
    "--to",
    type=click.Path(path_type=Path),
    help="The folder to download to. Default: ongpu-runs/ID.",
)
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Also download the files that `outputs` in the job file leaves out.",
)
@click.option("-f", "--follow", is_flag=True, help="Keep downloading until the run ends.")
@options.metrics
@options.as_json
def pull(
    run: str | None,
    patterns: tuple[str, ...],
    to: Path | None,
    everything: bool,
    follow: bool,
    metrics: tuple[str, ...],
    mean_over: tuple[str, ...],
) -> None:
    """Download a run's outputs, even while it is still running.

    Without RUN, take this project's latest run. With PATTERN, download only the files that match.
    Patterns are written as in .gitignore, like '*.csv' or checkpoints/.
    """
    from dataclasses import replace

    from ongpu.cli import show
    from ongpu.cli.terminal import print_json, terminal
    from ongpu.model.progress import Progress
    from ongpu.runs.results import pull
    from ongpu.runs.track import lookup

    run, patterns = _with_patterns(run, patterns)
    asked = parsed.columns_of(metrics, mean_over)
    with lookup.find(run) as handle:
        current = handle.status()
        if follow and not current.is_final:
            from ongpu.runs.results.pull_again import until_it_ends

            current = until_it_ends(handle, to, everything, terminal(), patterns)
        result = pull.pull(handle, to, everything, terminal(), patterns)
        if patterns:
            result = replace(result, left_out=0)
        if current.runs:
            from ongpu.cli.results import present
            from ongpu.studies.parts import others_of

            for other in others_of(handle, Progress()):  # `present` reports a part that is gone
                folder = to / other.id if to else None
                pulled = pull.pull(other, folder, everything, terminal(), patterns)
                terminal().say(f"{other.id}: {show.pulled(pulled)}")
            pull.make_folder(result.folder, None if to else result.folder.parent)
            present(handle, current, result.folder, asked, prints=False)
        elif asked:
            from ongpu.cli.results import say_metrics

            say_metrics(handle, current, asked)
    so_far = "" if current.is_final else f" is {current.state}; so far"
    if not current.is_final and pull.comes_only_at_the_end(handle):
        so_far = f" is {current.state}, and on this pool its outputs arrive when it ends; so far"
    matching = " that match" if patterns and not result.outputs else ""
    terminal().say(f"{current.id}{so_far}: {show.pulled(result)}{matching}")
    if Mode.json:
        print_json({"id": current.id, "folder": str(result.folder), "files": result.outputs})


@click.command(cls=options.Command)
@options.latest_run
@click.argument("patterns", metavar="[PATTERN]...", nargs=-1)
@options.as_json
def files(run: str | None, patterns: tuple[str, ...]) -> None:
    """List a run's outputs, without downloading them.

    Without RUN, take this project's latest run. With PATTERN, list only the files that match.
    """
    from ongpu.cli.terminal import print_json, print_table, terminal
    from ongpu.history import outputs
    from ongpu.model.units import counted, show_bytes
    from ongpu.runs.results import record_reader

    run, patterns = _with_patterns(run, patterns)
    with record_reader.find(run, terminal()) as handle:
        found, findings = outputs.of(handle, patterns)
    for finding in findings:
        terminal().notice(finding)
    if Mode.json:
        document = {"id": handle.id, "files": found, "findings": findings}
        return print_json(document | {"from_copy": record_reader.folder_of(handle)})
    rows = [["FILE", "SIZE", "WRITTEN", ""]]
    for file in found:
        marks = {
            "pulled": file.pulled,
            "needs --all": file.wanted is False and not file.pulled,
            "may be half-written": file.half_written,
        }
        written = time.localtime(file.changed_at)
        when = "" if file.changed_at is None else time.strftime("%Y-%m-%d %H:%M", written)
        remarks = ", ".join(word for word, holds in marks.items() if holds)
        rows.append([file.path, show_bytes(file.bytes), when, remarks])
    if not found:
        return terminal().say(f"{handle.id} has no outputs" + (" that match" if patterns else ""))
    print_table(rows)
    sys.stdout.flush()
    size = show_bytes(sum(file.bytes for file in found))
    return terminal().say(f"{handle.id} has {counted(len(found), 'output')} ({size})")
