"""The `why`, `stack` and `report` commands."""

from pathlib import Path

import click

from ongpu.cli import options
from ongpu.cli.mode import Mode


@click.command(cls=options.Command)
@options.latest_run
@click.option(
    "--log",
    metavar="FILE",
    help="Read the log of any job from this file, instead of a run's. Give - for stdin.",
)
@options.as_json
def why(run: str | None, log: str | None) -> None:
    """Explain why a run failed, or why it is still waiting.

    Without RUN, explain this project's latest run. RUN may also be SITE:JOBID, for any job of
    yours.
    """
    from ongpu.agent.record.run_ids import is_foreign
    from ongpu.cli.terminal import print_findings, print_json, terminal
    from ongpu.model.findings import refuse

    if run and log is None and is_foreign(run) and not Path(run).is_file():
        from ongpu.cli import foreign

        return foreign.why(run)
    from_copy = None
    if log is None:
        from ongpu.cli import show
        from ongpu.runs.results import record_reader
        from ongpu.runs.results.report import own_runs_in_the_way, report_of

        if run and Path(run).is_file():
            raise refuse("no-such-run", f"{run} is a file", f"ongpu why --log {run}")
        with record_reader.find(run, terminal()) as handle:
            report = report_of(handle)
            in_the_way = own_runs_in_the_way(handle, report.status)
            from_copy = record_reader.folder_of(handle)
        findings = [finding for finding in report.findings if finding.code != "over-requested"]
        findings += in_the_way
        all_clear = show.all_clear(report.status)
        if findings and report.status.state == "cancelled" and not Mode.json:
            click.echo(f"{report.status.id} was cancelled")
    elif run:
        raise refuse("bad-option", "give a run or --log, not both", f"ongpu why {run}")
    else:
        from ongpu.advice.logs import cause, file

        findings = cause.explain(file.read(log))
        all_clear = "nothing in this log looks wrong"
    if Mode.json:
        print_json({"findings": findings, "from_copy": from_copy})
    elif findings:
        print_findings(findings)
    else:
        click.echo(all_clear)


@click.command(cls=options.Command)
@options.latest_run
@options.as_json
def stack(run: str | None) -> None:
    """Show where each Python process of a running run is.

    Ranks that are in the same place are shown once, and the odd one out comes first. The run is
    not paused. Without RUN, show this project's latest run.
    """
    from ongpu.cli import stacks
    from ongpu.cli.terminal import terminal
    from ongpu.runs.results import record_reader

    with record_reader.find(run, terminal()) as handle:
        stacks.show(handle)


@click.command(cls=options.Command)
@options.latest_run
@click.option(
    "--html",
    "page",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Also write the report as one HTML page, with plots.",
)
@options.as_json
def report(run: str | None, page: str | None) -> None:
    """Show how well a run used its GPUs, and what to ask for next time.

    Without RUN, report on this project's latest run. RUN may also be SITE:JOBID, for any job of
    yours.
    """
    from ongpu.agent.record.run_ids import is_foreign
    from ongpu.cli import bars
    from ongpu.cli.terminal import print_findings, print_json, terminal
    from ongpu.runs.results import record_reader
    from ongpu.runs.results.report import report_of

    if page and not run and not {".", "/"} & set(page):  # `--html RUN`
        run, page = page, ""
    if run and is_foreign(run):
        from ongpu.cli import foreign

        return foreign.report(run, page)
    with record_reader.find(run, terminal()) as handle:
        result = report_of(handle)
        written = None
        if page is not None:
            from ongpu.cli import show
            from ongpu.web.report import write

            written = write(handle, result, page)
    if Mode.json:
        document = {"id": handle.id, "findings": result.findings, "gpus": result.gpus}
        from_copy = record_reader.folder_of(handle)
        html = str(written.absolute()) if written else None
        print_json(document | {"html": html, "from_copy": from_copy})
    else:
        if result.status.parents:
            terminal().say(f"{handle.id} started from {', '.join(result.status.parents)}")
        bars.print_report(result)
        click.echo("\n" if result.findings else "", nl=False)
        print_findings(result.findings)
    if written:
        terminal().say(f"wrote {show.near(written)}")
