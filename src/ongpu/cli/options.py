"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ongpu.cli.mode import Mode
from ongpu.cli.parsed import given_twice

F = TypeVar("F", bound=Callable[..., Any])

OWN_FAILURE, INTERRUPTED = 125, 130
HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
ENDS_AT_COMMAND = {"allow_interspersed_args": False}


def _set_json(_: click.Context, __: click.Parameter, value: bool) -> None:
    Mode.json = Mode.json or value


def complete_sites(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    from ongpu.sites import config

    return [name for name in config.names() if name.startswith(start)]


def run_argument(name: str, **settings: Any) -> Callable[[F], F]:
    """Declare an argument that names runs, which `SWEEP:best` does too."""

    def named(run: str | None) -> str | None:
        if not (run and run.endswith(":best")):
            return run
        from ongpu.cli.terminal import terminal
        from ongpu.studies import best

        return best.of(run.removesuffix(":best"), terminal())

    def callback(context: click.Context, _: click.Parameter, given: Any) -> Any:
        if context.resilient_parsing:  # a shell is completing the line
            return given
        return tuple(map(named, given)) if isinstance(given, tuple) else named(given)

    return click.argument(name, shell_complete=complete_runs, callback=callback, **settings)


def complete_runs(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    from ongpu.runs import index

    return [run_id for run_id in index.ids() if run_id.startswith(start)]


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine options into one decorator. The help lists them in this order."""

    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


as_json = click.option(
    "--json",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_set_json,
    help="Print the result as JSON.",
)
on_site = click.option(
    "--on",
    metavar="SITE",
    shell_complete=complete_sites,
    help="The site to use. Default: your default site.",
)
on_sites = click.option(
    "--on",
    metavar="SITE[,SITE]",
    shell_complete=complete_sites,
    help="The site to run on. Default: your default site. With several sites, or `any`, "
    "ongpu takes the one where the job starts first.",
)
only_site = click.option(
    "--on",
    metavar="SITE",
    shell_complete=complete_sites,
    help="Use only this site. Default: all sites.",
)
in_run = click.option(
    "--in",
    "in_run",
    metavar="RUN",
    shell_complete=complete_runs,
    help="Run on the GPUs that this shell holds, with no queue.",
)
latest_run = run_argument("run", required=False)
request = together(
    click.option("--gpus", metavar="[TYPE:]N", help="GPUs per node, like 2 or a100:2. Default: 1."),
    click.option("--gpu-memory", metavar="SIZE", help="The minimum memory of each GPU, like 40G."),
    click.option("--nodes", metavar="N", help="The number of nodes. Default: 1."),
    click.option(
        "--procs", metavar="N", help="Processes per node, with a launcher. Default: one per GPU."
    ),
    click.option(
        "--cpus", metavar="N", help="CPU cores per node. Default: in proportion to the GPUs."
    ),
    click.option(
        "--memory",
        metavar="SIZE",
        help="Memory per node, like 16G. Default: in proportion to the GPUs.",
    ),
    click.option("--time", metavar="TIME", help="The time limit, like 2h, 90m or 1d12h."),
    click.option("--partition", metavar="NAME", help="The scheduler's partition to submit to."),
    click.option("--account", metavar="NAME", help="The scheduler's account to charge."),
    click.option("--qos", metavar="NAME", help="The scheduler's quality of service (QOS)."),
    click.option(
        "--constraint",
        metavar="TEXT",
        help="What the nodes must have, in the scheduler's own syntax.",
    ),
    click.option(
        "--option",
        "options",
        metavar="RAW",
        multiple=True,
        help="Pass any other option to the scheduler, like --option=--exclusive.",
    ),
)
with_packages = click.option(
    "--with",
    "with_packages",
    metavar="PACKAGE",
    multiple=True,
    help="Install this package too. With a version, it replaces the project's own.",
)
inputs = together(
    with_packages,
    click.option(
        "--notify",
        metavar="ADDRESS",
        help="An email address, or a webhook's, to tell when the run ends.",
    ),
    click.option(
        "-e", "variables", metavar="KEY=VALUE", multiple=True, help="Set an environment variable."
    ),
    click.option(
        "--secret",
        metavar="NAME",
        multiple=True,
        help="Pass this variable from your shell, and keep its value secret.",
    ),
    click.option(
        "--set",
        "parameters",
        metavar="NAME=VALUE",
        multiple=True,
        help="Replace {NAME} in the command with VALUE.",
    ),
    click.option(
        "--data",
        metavar="PATH=SOURCE",
        multiple=True,
        help="Give the run a file, folder, URL or bucket as an input at PATH. "
        "FILE#extract or URL#extract unpacks an archive. hf://OWNER/NAME needs no PATH.",
    ),
    click.option(
        "--from",
        "from_run",
        metavar="RUN",
        multiple=True,
        shell_complete=complete_runs,
        help="Start with a copy of an earlier run's outputs. SWEEP:best is a sweep's best run.",
    ),
    click.option(
        "--refresh",
        is_flag=True,
        help="Download the inputs again, and run `prepare` and `post_install` again.",
    ),
    click.option(
        "--launcher",
        metavar="NAME",
        help="What starts the processes: torchrun, horovod, mpi, tensorflow, jax or none. "
        "Default: auto, which chooses from your code.",
    ),
    click.option("--name", metavar="NAME", help="The first part of the run's id."),
)
long_runs = together(
    click.option(
        "--retries",
        metavar="N",
        help="Try again, up to N times, after a time limit, preemption, faulty node or hang.",
    ),
    click.option(
        "--stop-if-idle",
        metavar="TIME",
        help="Stop the run when its GPUs have been idle for this long, like 15m.",
    ),
    click.option(
        "--stop-if-hung",
        metavar="TIME",
        help="Stop the run when it has not printed, written or moved for this long, like 15m.",
    ),
    click.option(
        "--signal",
        metavar="NAME@TIME",
        help="Send signal NAME at TIME before the time limit, like USR1@2m, so your code can save.",
    ),
    click.option(
        "--after",
        metavar="RUN",
        shell_complete=complete_runs,
        help="Start only after RUN has succeeded.",
    ),
)
ports = click.option(
    "--port",
    "ports",
    type=click.IntRange(1, 65535),
    metavar="N",
    multiple=True,
    help="Forward this port of the job to your machine.",
)
metrics = together(
    click.option(
        "--metric",
        "metrics",
        metavar="NAME",
        multiple=True,
        help="A number that your code reports, like val_loss. The first one sorts a sweep's runs.",
    ),
    click.option(
        "--mean-over",
        metavar="NAME",
        multiple=True,
        help="Show the mean and spread of a sweep's runs that differ only in NAME, like seed.",
    ),
)
note = click.option("--note", metavar="TEXT", help="A note on the run, which `ls` shows.")
pdb = click.option(
    "--pdb", is_flag=True, help="Open Python's debugger at an uncaught exception. Needs a terminal."
)
since = click.option(
    "--since", metavar="TIME", help="Go back only this far, like 12h or 30d, or to a date."
)
job_file = click.option("--file", type=click.Path(), help="The job file. Default: ongpu.toml.")
code = together(
    job_file,
    click.option(
        "--in-place", metavar="DIR", help="Run the code in this folder on the site, and send none."
    ),
)
batch = click.option(
    "--batch", is_flag=True, help="Run COMMAND's file as a job script, whatever it is called."
)
detach = click.option(
    "-d", "--detach", is_flag=True, help="Return as soon as the run is submitted, and print its id."
)
force = click.option("--force", is_flag=True, help="Submit even if ongpu's checks refuse the run.")
submitting = together(
    detach,
    click.option("--dry-run", is_flag=True, help="Print the job script, but submit nothing."),
    force,
    as_json,
)


class Command(click.Command):
    """A command that notices a repeated option. click would silently keep the last value."""

    # A user who repeats one of these wants both values, so that is refused. Any other option may
    # be repeated to override a value, such as one from a shell alias.
    ONLY_ONCE = ("--after", "--file", "--in", "--in-place", "--constraint", "--signal", "--notify")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        order = [] if ctx.resilient_parsing else self.make_parser(ctx).parse_args(list(args))[2]
        rest = super().parse_args(ctx, args)
        for param in dict.fromkeys(order):
            is_single = isinstance(param, click.Option) and not (param.multiple or param.is_flag)
            if is_single and order.count(param) > 1:
                given_twice(param.opts[-1], is_refused=param.opts[-1] in self.ONLY_ONCE)
        return rest


class WithArguments(Command):
    """A command that takes all after `--` as `arguments`. click would take the first for RUN."""

    REST = "[-- ARGS...]"

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["arguments"] = tuple(args[at + 1 :])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), self.REST]
