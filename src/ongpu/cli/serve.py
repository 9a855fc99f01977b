"""The `serve` command."""

import os
from pathlib import Path

import click

from ongpu.cli import options, parsed


@click.command(cls=options.Command)
@click.option(
    "--job",
    "jobs",
    metavar="NAME=PATH",
    multiple=True,
    help="Let callers of the API run the job file at PATH, under this name.",
)
@options.on_sites
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8730,
    metavar="N",
    help="The port to listen on. Default: 8730.",
)
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="The address to listen on. Default: 127.0.0.1, which only this machine can reach.",
)
@click.option(
    "--max-upload",
    default="10G",
    metavar="SIZE",
    help="The largest size of one upload. Default: 10G.",
)
def serve(jobs: tuple[str, ...], on: str | None, port: int, host: str, max_upload: str) -> None:
    """Serve a dashboard of your runs, and an HTTP API for other programs."""
    import ipaddress

    from ongpu.cli.terminal import terminal
    from ongpu.model import extras, settings, units
    from ongpu.model.findings import refuse, warning
    from ongpu.runs import choosing

    extras.require("web", "`serve`")
    from ongpu.web import guard, server
    from ongpu.web.service import Service

    files = {x: Path(path).expanduser() for x, path in parsed.pairs("--job", jobs).items()}
    if len(files) < len(jobs):
        raise refuse("bad-option", "--job: two jobs have one name", "give each its own")
    choosing.sites_of(on)
    most_upload_mb = settings.validate(
        max_upload, units.parse_size, "bad-option", lambda _: "--max-upload"
    )
    token_place = "ONGPU_TOKEN" if "ONGPU_TOKEN" in os.environ else guard.api_token_file()
    service = Service(files, on, most_upload_mb)
    tokens = guard.tokens()
    out = terminal()
    listener = server.listen(host, port)
    address, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(address).is_loopback:
        message = f"other machines can reach {address}, and HTTP shows them the token"
        out.notice(
            warning("not-encrypted", message, "put a proxy with TLS before it, or use ssh -L")
        )
    if ipaddress.ip_address(address).is_unspecified:
        address = "localhost"
    if ":" in address:  # IPv6
        address = f"[{address}]"
    base = f"http://{address}:{port}"
    for job in service.jobs()[0]:
        takes = ", ".join((*job.parameters, *(f"an upload at {x}" for x in job.uploads)))
        out.say(f"published {job.name}" + (f", which takes {takes}" if takes else ""))
    out.say(
        f"the API is at {base}/v1/openapi.json, and a platform's token for it is in {token_place}"
    )
    out.say("the dashboard's link opens all of your runs, so keep it to yourself:")
    print(f"{base}/#token={tokens.owner}", flush=True)
    server.serve(service, tokens, listener, out)
