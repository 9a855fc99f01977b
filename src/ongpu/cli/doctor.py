"""The `doctor` command."""

from typing import Any

import click

from ongpu.cli import options, parsed
from ongpu.cli.mode import Mode

_MARKS = {"ok": ("ok", "green"), "warning": ("warning", "yellow"), "failed": ("FAILED", "red")}


@click.command(cls=options.Command)
@options.on_site
@options.request
@options.job_file
@click.option(
    "--framework",
    type=click.Choice(["torch", "tensorflow", "jax"]),
    help="Test this framework, instead of the project's environment.",
)
@options.as_json
def doctor(on: str | None, framework: str | None, **given: Any) -> int:
    """Test with a tiny job that your framework can use a site's GPUs."""
    from dataclasses import replace

    from ongpu.cli.terminal import print_json, terminal
    from ongpu.model.text import printable
    from ongpu.runs.doctor import examine
    from ongpu.sites import config
    from ongpu.sites.connection import Connection

    job = parsed.job_of(given)
    if framework:
        job = replace(job, environment={"packages": [framework]})
    checks = []
    for member in config.load(on).members():
        for check in examine(job, Connection(member), terminal(), in_project=not framework):
            checks.append(check)
            terminal().finish()
            word, colour = _MARKS.get(check.result, ("not run", None))
            lines = [
                f"{click.style(word.ljust(8), fg=colour)}{check.name:12} {printable(check.text)}"
            ]
            if check.finding:
                lines += [f"{'':21}| {printable(line)}" for line in check.finding.evidence]
                if check.finding.fix:
                    lines.append(f"{'':21}fix: {printable(check.finding.fix)}")
            click.echo("\n".join(lines), err=Mode.json)
    ok = all(check.result != "failed" for check in checks)
    if Mode.json:
        rows = [{"name": c.name, "result": c.result, "text": c.text} for c in checks]
        print_json({"ok": ok, "findings": [c.finding for c in checks if c.finding], "checks": rows})
    return 0 if ok else options.OWN_FAILURE
