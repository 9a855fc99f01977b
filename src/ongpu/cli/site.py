"""The `site` commands."""

from typing import TYPE_CHECKING, Any

import click

from ongpu.agent.base.debug import ignoring
from ongpu.cli import options, parsed
from ongpu.cli.mode import Mode

if TYPE_CHECKING:
    from ongpu.model.inventory import Partition
    from ongpu.sites.config import Site

known_site = click.argument("name", shell_complete=options.complete_sites)


@click.group()
def site() -> None:
    """Add, show and change the clusters and hosts that you run on."""


@site.command(cls=options.Command)
@click.argument("name")
@click.option(
    "--ssh",
    metavar="HOST",
    help="The login node, or a host with no scheduler. Leave it out if you are on that node.",
)
@click.option(
    "--hostfile",
    type=click.Path(),
    help="A list of hosts with no scheduler, in the format of MPI or Horovod.",
)
@click.option(
    "--host",
    multiple=True,
    metavar="NAME=USER@ADDRESS[,PRIVATE]",
    help="A host with no scheduler. PRIVATE is its address for the other hosts. Repeat this "
    "option for each host.",
)
@click.option(
    "--root", metavar="DIR", help="ongpu's folder on the site, like '/scratch/lab/$USER'."
)
@click.option("--scheduler", metavar="NAME", help="slurm or htcondor, if the site has both.")
@click.option(
    "--preset", metavar="NAME", help="Use the settings for a known centre: tacc or nersc."
)
@click.option(
    "--python", metavar="PATH", help="A Python 3.6 or newer on the site, if ongpu finds none."
)
@click.option("--default", is_flag=True, help="Use this site when you leave out --on.")
@options.as_json
def add(
    name: str, hostfile: str | None, host: tuple[str, ...], default: bool, **given: Any
) -> None:
    """Add a Slurm cluster, an HTCondor pool, or plain SSH hosts."""
    from ongpu.cli.terminal import terminal
    from ongpu.runs.add_site import add_site
    from ongpu.sites import config
    from ongpu.sites import hostfile as listed

    hosts = (listed.read(hostfile) if hostfile else {}) | listed.from_words(host)
    added = add_site(name, given, hosts, terminal())
    if default:
        config.set_default(name)
    _show(added)
    terminal().say(f"added {name}; try: ongpu doctor --on {name}")


@site.command(cls=options.Command)
@options.as_json
def ls() -> None:
    """List your sites."""
    from ongpu.cli.terminal import print_json, print_table
    from ongpu.sites import config

    sites = [_document(config.load(name)) for name in config.names()]
    if Mode.json:
        return print_json({"sites": sites})
    rows = [
        [
            row["name"] + (" (default)" if row["default"] else ""),
            row["scheduler"] or "-",
            row["ssh"] or ", ".join(row["hosts"]) or "-",
            row["root"] or "",
        ]
        for row in sites
    ]
    return print_table([["SITE", "SCHEDULER", "SSH", "ROOT"], *rows])


@site.command(cls=options.Command)
@click.argument("name", required=False, shell_complete=options.complete_sites)
@options.as_json
def show(name: str | None) -> None:
    """Show a site's settings, partitions and GPUs."""
    from ongpu.sites import config

    _show(config.load(name))


@site.command("set", cls=options.Command)
@known_site
@click.argument("changes", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--default", is_flag=True, help="Use this site when you leave out --on.")
def set_(name: str, changes: tuple[str, ...], default: bool) -> None:
    """Change a site's settings, or the defaults for runs on it.

    \b
      ongpu site set iris account=physics time=2h
      ongpu site set iris environment.variables.OMP_NUM_THREADS=4
      ongpu site set iris account=            # removes the setting
    """
    from ongpu.cli.terminal import terminal
    from ongpu.sites import config, typed

    if not changes and not default:
        raise click.UsageError(
            "nothing to set: give KEY=VALUE or --default", click.get_current_context()
        )
    config.require(name)
    if changes:
        wanted = typed.changes(parsed.pairs("site set", changes))
        if any(path[-1] == "root" and path[0] in ("root", "hosts") for path in wanted):
            from ongpu.runs.add_site import with_roots_checked

            wanted = with_roots_checked(name, wanted, terminal())
        config.update(name, wanted)
        terminal().say(f"saved in {config.path_of(name)}")
    if default:
        config.set_default(name)
        terminal().say(f"runs go to {name} unless --on says otherwise")


@site.command(cls=options.Command)
@known_site
def login(name: str) -> None:
    """Log in to a site, so that later commands need no password.

    The connection stays open, so they need no one-time code either.
    """
    from ongpu.cli.terminal import terminal
    from ongpu.sites import config, logins, ssh
    from ongpu.sites.connection import Connection

    for member in config.load(name).members():
        logins.forget_refusals(member)
        with Connection(member) as agent:
            host = agent.machine.host
        stays = f"; the connection stays open until it has been idle for {ssh.KEEP_OPEN}"
        terminal().say(f"logged in to {host}{stays}" if member.ssh else f"{name} needs no login")


@site.command(cls=options.Command)
@known_site
def rm(name: str) -> None:
    """Remove a site from your list.

    Its runs go on, and its files stay on the site.
    """
    from ongpu.cli.terminal import terminal
    from ongpu.model.findings import Error
    from ongpu.sites import config, ssh

    config.require(name)
    config.check_name(name)
    stays = ""
    with ignoring(Error):  # a site whose file is broken must be removable too
        settings = config.load(name)
        for member in settings.members():
            ssh.log_out(member)
        stays = f"; {member.root} stays, with any runs, until you delete that folder yourself"
    config.remove(name)
    terminal().say(f"removed {name}{stays}")


def _document(site: "Site") -> dict[str, Any]:
    from ongpu.sites import config

    settings = {key: getattr(site, key) for key in ("name", *config.OWN)}
    return settings | {"defaults": _defaults(site), "default": site.name == config.default()}


def _defaults(site: "Site") -> dict[str, Any]:
    from ongpu.model import webhooks

    if webhooks.is_one(address := site.defaults.get("notify")):
        return site.defaults | {"notify": webhooks.shown(str(address))}
    return site.defaults


def _partition(partition: "Partition") -> dict[str, Any]:
    keys = ("name", "default", "preemptible", "restricted", "max_time_s", "nodes")
    return {key: getattr(partition, key) for key in keys}


def _show(site: "Site") -> None:
    from ongpu.cli import show
    from ongpu.cli.terminal import print_json, print_table, terminal
    from ongpu.runs.place import offers
    from ongpu.sites import config, typed

    partitions, findings = offers.partitions(site)
    for finding in findings:
        terminal().notice(finding)
    if Mode.json:
        return print_json(
            _document(site) | {"partitions": [_partition(partition) for partition in partitions]}
        )
    defaults = config.Site(site.name, None)
    changed = {
        key: getattr(site, key)
        for key in config.OWN
        if getattr(site, key) != getattr(defaults, key)
    }
    print_table([["site", site.name], *map(list, typed.flattened(changed | _defaults(site)))])
    if partitions:
        print()
        show.partitions(partitions, "HOST" if site.hosts else "PARTITION")
    return None
