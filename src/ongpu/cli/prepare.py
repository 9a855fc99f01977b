"""The `init`, `example` and `import` commands."""

from pathlib import Path
from typing import Any

import click

from ongpu.cli import options, parsed
from ongpu.cli.mode import Mode

EXAMPLES = Path(__file__).parent.parent / "examples"


@click.command(context_settings=options.ENDS_AT_COMMAND, cls=options.Command)
@options.on_site
@options.request
@options.with_packages
@click.argument("command", nargs=-1, type=click.Path(readable=False))
def init(on: str | None, **given: Any) -> None:
    """Write what ongpu works out for a project into ongpu.toml.

    That is the packages that COMMAND imports, their day and the Python, for the site's GPUs.
    Nothing is built, and no file is overwritten.
    """
    from ongpu.cli.terminal import terminal
    from ongpu.runs.init import write

    path = write(parsed.job_of(given), on, terminal())
    shown = path.name if path.parent == Path.cwd() else path
    terminal().say(f"wrote {shown}; read it, then: ongpu run")


def _names() -> list[str]:
    return sorted(path.parent.name for path in EXAMPLES.glob("*/ongpu.toml"))


def _summary(name: str) -> str:
    """Return the comment on the first line of an example's job file."""
    return (EXAMPLES / name / "ongpu.toml").read_text("utf-8").split("\n")[0].lstrip("# ")


@click.command(cls=options.Command)
@click.argument(
    "name",
    required=False,
    shell_complete=lambda _, __, start: [name for name in _names() if name.startswith(start)],
)
@click.argument("folder", required=False, type=click.Path(path_type=Path))
def example(name: str | None, folder: Path | None) -> None:
    """Copy an example project into a new folder.

    Without NAME, list the examples.
    """
    import shlex
    import shutil

    from ongpu.cli.terminal import print_table, terminal
    from ongpu.model.findings import choose_from, refuse

    if name is None:
        return print_table([[known, _summary(known)] for known in _names()])
    if name not in _names():
        raise refuse("bad-option", f"there is no example {name!r}", choose_from(name, _names()))
    folder = folder or Path(name)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise refuse("bad-option", f"{folder} is there already", f"ongpu example {name} NEW-FOLDER")
    unwanted = shutil.ignore_patterns("__pycache__", "ongpu-runs")
    shutil.copytree(EXAMPLES / name, folder, ignore=unwanted, dirs_exist_ok=True)
    return terminal().say(f"now: cd {shlex.quote(str(folder))} && ongpu run")


@click.command("import", cls=options.Command)
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("arguments", metavar="[-- ARGS]...", nargs=-1)
@click.option(
    "--to",
    type=click.Path(path_type=Path),
    default="ongpu.toml",
    help="The job file to write. Default: ongpu.toml.",
)
@options.as_json
def import_(file: Path, arguments: tuple[str, ...], to: Path) -> None:
    """Turn an sbatch script or an HTCondor submit file into a job file.

    A script is translated only if each of its lines is certain to keep its meaning. Otherwise the
    job file's command is the script itself, with ARGS.

    ongpu runs nothing in FILE, and overwrites no file. With --json, it prints the result and writes
    no file.
    """
    import tomlkit

    from ongpu import importing
    from ongpu.cli.terminal import print_json, terminal
    from ongpu.model.findings import refuse
    from ongpu.model.text import printable

    imported = importing.read(file, arguments)
    if Mode.json:
        return print_json(imported.document())
    # What could not be imported is noted in the file too, since terminal output is soon gone.
    notes = [
        line
        for f in imported.findings
        for line in (f"{f.message}:", *(f"    {x}" for x in f.evidence))
    ]
    comments = "".join(f"# {printable(line)}\n" for line in notes)
    text = "\n".join(filter(None, (tomlkit.dumps(imported.job_file()), comments)))
    try:
        with to.open("x", encoding="utf-8") as written:
            written.write(text)
    except FileExistsError:
        raise refuse(
            "bad-option", f"{to} is there already", "--to ANOTHER.toml, or --json"
        ) from None
    for finding in imported.findings:
        terminal().notice(finding)
    return terminal().say(f"wrote {to}; read it, then: ongpu check")


@click.command(cls=options.Command)
def skill() -> None:
    """Print short instructions for a coding agent, to save as its SKILL.md."""
    click.echo((Path(__file__).parent.parent / "SKILL.md").read_text("utf-8"), nl=False)
