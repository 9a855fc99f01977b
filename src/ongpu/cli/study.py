"""The `sweep` and `scale` commands."""

from typing import TYPE_CHECKING, Any

import click

from ongpu.cli import options, parsed

if TYPE_CHECKING:
    from ongpu.studies.scale import Study


@click.command(context_settings=options.ENDS_AT_COMMAND, cls=options.Command)
@click.option(
    "--vary",
    metavar="NAME=A,B",
    multiple=True,
    required=True,
    help="The values to try for {NAME} in the command, like lr=0.1,0.01 or seed=1..5. "
    "With --samples, also a range like 0.1..0.5 or log:1e-5..1e-2.",
)
@click.option(
    "--samples",
    type=click.IntRange(1),
    metavar="N",
    help="Draw N combinations at random, and do not try them all.",
)
@click.option(
    "--sample-seed",
    type=click.IntRange(0, 2**32),
    metavar="N",
    help="Draw the same samples as the sweep that had this seed. Default: a new seed.",
)
@options.metrics
@click.option(
    "--max-parallel",
    type=click.IntRange(1),
    metavar="N",
    help="Run at most N runs at the same time. With --pack, at most N jobs.",
)
@click.option(
    "--pack",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Put N runs into each job. They run at the same time, and share its GPU, CPUs, memory "
    "and time limit.",
)
@options.on_sites
@options.request
@options.inputs
@options.long_runs
@options.job_file
@options.note
@options.submitting
@click.argument("command", nargs=-1, type=click.Path(readable=False))
def sweep(
    vary: tuple[str, ...],
    samples: int | None,
    sample_seed: int | None,
    metrics: tuple[str, ...],
    mean_over: tuple[str, ...],
    max_parallel: int | None,
    pack: int,
    on: str | None,
    detach: bool,
    dry_run: bool,
    force: bool,
    **given: Any,
) -> int:
    """Run a command once for each combination of values.

    \b
      ongpu sweep --vary lr=0.1,0.01 --vary seed=1..5 train.py --lr {lr} --seed {seed}
      ongpu sweep --samples 20 --vary lr=log:1e-5..1e-2 --metric val_loss train.py --lr {lr}
    """
    from ongpu.runs import head_start

    head_start.begin(on)
    from ongpu.cli.start import start
    from ongpu.cli.terminal import terminal
    from ongpu.studies import sweep
    from ongpu.studies.table import Columns

    columns = Columns(metrics, mean_over)
    group = sweep.group_of(vary, columns, samples, sample_seed, max_parallel, pack)
    job = parsed.job_of(given)
    return start(lambda: sweep.plans(job, group, on, force, terminal()), detach, dry_run)


@click.command(context_settings=options.ENDS_AT_COMMAND, cls=options.Command)
@click.option(
    "--repeat",
    type=click.IntRange(1),
    default=2,
    metavar="N",
    help="The number of runs at each size. Default: 2.",
)
@click.option(
    "--metric",
    metavar="NAME",
    help="A number that your code reports, like examples_per_second, to compare the sizes by.",
)
@options.on_site
@options.request
@options.inputs
@options.job_file
@options.submitting
@click.argument("command", nargs=-1, type=click.Path(readable=False))
def scale(
    repeat: int,
    metric: str | None,
    on: str | None,
    detach: bool,
    dry_run: bool,
    force: bool,
    **given: Any,
) -> int:
    """Time a command at several sizes, to see which is worth asking for.

    Give a list of sizes to one of --gpus, --cpus, --nodes or --procs, like --gpus 1,2,4. To compare
    types of GPU, write --gpus v100:1,2,a100:1,2.
    """
    from ongpu.model.findings import refuse
    from ongpu.model.status import Group
    from ongpu.runs.plan.resolve import resolve_job
    from ongpu.sites import config
    from ongpu.sites.connection import Connection
    from ongpu.studies import ranking, scale, sizes

    if on and (on == "any" or "," in on):
        names = [name.strip() for name in on.split(",") if name.strip() not in ("", "any")]
        fix = ", and ".join(f"one with --on {name}" for name in names) or "--on SITE"
        message = f"--on {on}: a study is timed on one site, so that its sizes can be compared"
        raise refuse("bad-option", message, fix)
    if metric is not None:
        ranking.parse(metric)
    group = Group("scale", sizes.points(given, repeat), metric, warms_up=True)
    agent = Connection(config.load(on))
    resolved = resolve_job(parsed.job_of(given | group.points[0]), agent, force)
    if resolved.job.job_script:
        message = "a scaling study cannot run a job script, which starts its own processes"
        raise refuse("bad-option", message, "give the script's command itself")
    return start_study(scale.Study.of(resolved, agent, group, force), detach, dry_run)


def start_study(study: "Study", detach: bool, dry_run: bool) -> int:
    from ongpu.cli.start import print_script, stay_with
    from ongpu.cli.terminal import terminal

    if dry_run:
        return print_script(study.parts[0].largest)
    return stay_with(study.launch(terminal(), detach), detach, has_parts=len(study.parts) > 1)
