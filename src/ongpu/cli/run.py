"""The `run`, `rerun` and `check` commands."""

from typing import Any

import click

from ongpu.cli import options, parsed
from ongpu.cli.mode import Mode
from ongpu.cli.study import start_study


@click.command(context_settings=options.ENDS_AT_COMMAND, cls=options.Command)
@options.on_sites
@options.in_run
@options.request
@options.inputs
@options.long_runs
@options.code
@options.batch
@options.ports
@options.pdb
@options.note
@options.submitting
@click.argument("command", nargs=-1, type=click.Path(readable=False))
def run(
    on: str | None, ports: tuple[int, ...], detach: bool, dry_run: bool, force: bool, **given: Any
) -> int:
    """Run a command on a GPU, and download its outputs.

    Put ongpu's options before COMMAND. If COMMAND starts with a .py file, the environment's Python
    runs that file. If it starts with an .ipynb file, ongpu executes that notebook. If it starts
    with a job script such as job.sbatch, that runs as it does under sbatch.

    Without COMMAND, ongpu runs the command in ongpu.toml, and adds any options that you put after
    --.
    """
    from ongpu.runs import head_start

    head_start.begin(on, given["in_run"])
    from ongpu.cli.start import offer_the_keyboard, start, submit_and_stay
    from ongpu.cli.terminal import terminal
    from ongpu.runs import choosing

    offer_the_keyboard(detach, given["pdb"])
    job = parsed.job_of(given)
    if dry_run:
        return start(lambda: choosing.plans(job, on, force, terminal()), detach, dry_run)
    return submit_and_stay(
        lambda: choosing.start(job, on, force, terminal(), detach), detach, ports
    )


@click.command(cls=options.WithArguments)
@options.latest_run
@click.option(
    "--latest-code",
    is_flag=True,
    help="Send the project's files as they are now, and not those of the first run.",
)
@click.option(
    "--failed", is_flag=True, help="For a sweep, repeat only the runs that did not succeed."
)
@options.in_run
@options.request
@options.inputs
@options.long_runs
@options.pdb
@options.note
@options.submitting
def rerun(
    run: str | None,
    arguments: tuple[str, ...],
    latest_code: bool,
    failed: bool,
    detach: bool,
    dry_run: bool,
    force: bool,
    **given: Any,
) -> int:
    """Repeat a run, with the same code and package versions.

    The new run goes to the same site. Options replace what the first run asked for. Without RUN,
    repeat this project's latest run. ARGS are added to the end of its command.
    """
    from ongpu.cli.start import offer_the_keyboard, start
    from ongpu.cli.terminal import terminal
    from ongpu.model.findings import refuse
    from ongpu.runs.plan.edits import Edits
    from ongpu.runs.plan.run_plan import RunPlan
    from ongpu.runs.track import lookup
    from ongpu.studies.again import again

    offer_the_keyboard(detach, given["pdb"])
    changes = parsed.job_of(given)
    with lookup.find(run) as first:
        repeat = again(first, changes, failed, force, Edits(arguments, latest_code), terminal())
        if isinstance(repeat, RunPlan):
            return start(lambda: [repeat], detach, dry_run)
        if given["pdb"]:
            raise refuse("bad-option", "--pdb: a scaling study takes no input", "leave out --pdb")
        return start_study(repeat, detach, dry_run)


@click.command(context_settings=options.ENDS_AT_COMMAND, cls=options.Command)
@options.on_sites
@options.in_run
@options.request
@options.inputs
@options.long_runs
@options.code
@options.batch
@click.option(
    "--files",
    is_flag=True,
    help="Only list which files would be sent, and why the others would not.",
)
@options.as_json
@click.argument("command", nargs=-1, type=click.Path(readable=False))
def check(on: str | None, files: bool, **given: Any) -> int:
    """Show what `run` would refuse or warn about, but submit nothing."""
    if files:
        from ongpu.cli.files import list_files

        return list_files(parsed.job_of(given), on)
    from ongpu.cli.terminal import print_json, terminal
    from ongpu.runs.choosing import plans
    from ongpu.runs.stage import import_trial, inferring

    plan = plans(parsed.job_of(given), on, False, terminal(), checking=True)[0]
    if not plan.refusals:
        plan, doubt = inferring.completed(plan, terminal())
        plan = plan.with_notes([doubt] if doubt else [])
    plan = plan.with_notes(import_trial.faults(plan, terminal()))
    findings = plan.findings
    ok = not plan.refusals
    for finding in findings:
        terminal().notice(finding)
    if ok:
        terminal().say(f"nothing is in the way on {plan.agent.site.name}: {plan.placed.request}")
    if ok and not plan.software.is_ready:
        terminal().say("its environment is not built yet, so the command's imports are not tried")
    if Mode.json:
        print_json(
            {
                "ok": ok,
                "findings": findings,
                "site": plan.agent.site.name,
                "request": plan.placed.request,
            }
        )
    return 0 if ok else options.OWN_FAILURE
