"""Turn the options that click has parsed into a job, and into the other values of a command."""

import contextlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ongpu.model.job import Job
    from ongpu.studies.table import Columns


def job_of(given: dict[str, Any]) -> "Job":
    """Turn a command's parsed options into a `Job`."""
    from dataclasses import fields

    from ongpu.model.job import Job, Resources

    stated = {key: value for key, value in given.items() if value not in (None, ())}
    asked = {field.name: stated.get(field.name) for field in fields(Resources)}
    job = Job(
        stated.get("command"),
        batch=stated.get("batch") or None,
        resources=Resources(**asked),
        environment={
            "variables": pairs("-e", stated.get("variables", ())),
            "with": stated.get("with_packages"),
        },
        parameters=pairs("--set", stated.get("parameters", ())),
        data=_inputs(stated.get("data", ())),
        metrics={},
        secrets=stated.get("secret"),
        refresh=bool(stated.get("refresh")),
        **{
            key: stated.get(key)
            for key in (
                "name",
                "note",
                "launcher",
                "notify",
                "file",
                "from_run",
                "in_place",
                "in_run",
                "retries",
                "signal",
                "after",
                "stop_if_idle",
                "stop_if_hung",
            )
        },
    )
    if any(":best" in text for text in (*stated.get("from_run", ()), *stated.get("data", ()))):
        from ongpu.cli.terminal import terminal
        from ongpu.studies import best

        return best.named_in(job, terminal())
    return job


def columns_of(metrics: tuple[str, ...], mean_over: tuple[str, ...]) -> "Columns | None":
    if not (metrics or mean_over):
        return None
    from ongpu.studies.table import Columns  # slow to import

    return Columns(metrics, mean_over)


def _inputs(items: tuple[str, ...]) -> dict[str, Any]:
    given = pairs("--data", tuple(map(_with_a_path, items)))
    return {path: _with_its_options(source) for path, source in given.items()}


def _with_its_options(source: str) -> Any:
    """Read `FILE#extract` as a URL's options are read, unless a file has that very name."""
    file, _, fragment = source.rpartition("#")
    is_here = [os.path.exists(os.path.expanduser(name)) for name in (file, source)]
    if is_here == [True, False] and fragment:
        from ongpu.model.data import options_in
        from ongpu.model.units import Invalid

        with contextlib.suppress(Invalid):  # then it is refused as a file that is not there
            return {"source": file, **options_in(fragment)}
    return source


def _with_a_path(item: str) -> str:
    from ongpu.model.data import path_for_the_hub

    return f"{path_for_the_hub(item)}={item}" if item.startswith("hf://") else item


def pairs(option: str, items: tuple[str, ...]) -> dict[str, str]:
    """Parse the NAME=VALUE items of a repeated option."""
    from ongpu.model.findings import refuse

    for item in items:
        if "=" not in item:
            message = f"{option} {item}: it has no value"
            raise refuse("bad-option", message, _how_to_give_a_value(option, item))
    values = dict(item.split("=", 1) for item in items)
    for name, _, value in (item.partition("=") for item in items):
        if values[name] != value:
            given_twice(f"{option} {name}", is_refused=option in ("--data", "--job"))
    return values


def _how_to_give_a_value(option: str, item: str) -> str:
    if option == "--job":
        return "write NAME=PATH, like classify=ongpu.toml"
    if option == "--data":
        return f"write PATH={item}"
    if option == "-e":
        return f"write {item}=VALUE, or --secret {item} to take it from your shell"
    return f"write {item}=VALUE"


def given_twice(option: str, is_refused: bool) -> None:
    from ongpu.cli.terminal import terminal
    from ongpu.model.findings import refuse, warning

    if is_refused:
        raise refuse("bad-option", f"{option} is given twice, and takes one value", "keep one")
    terminal().notice(warning("no-effect", f"{option} is given twice, and only the last counts"))
