"""The terminal's side of `notebook`, and what `shell` shares with it."""

import os
import sys
import webbrowser
from typing import Any

import click

from ongpu.agent.rpc import operations
from ongpu.agent.session.mux import aside
from ongpu.cli import options, parsed
from ongpu.cli.attach import attend
from ongpu.cli.terminal import terminal
from ongpu.interactive import notebook as jupyter
from ongpu.interactive.edits import Edits
from ongpu.model.findings import Error, refuse
from ongpu.model.status import Serves, Status
from ongpu.model.units import counted, show_memory, show_roughly
from ongpu.runs import choosing
from ongpu.runs.explain.samples import Measured
from ongpu.runs.pipeline import Interrupted
from ongpu.runs.plan.run_plan import RunPlan
from ongpu.runs.track import lookup
from ongpu.runs.track.follow import follow
from ongpu.runs.track.handle import Handle


def start(serves: Serves, on: str | None, force: bool, given: dict[str, Any]) -> Handle:
    return launch(choosing.plans(parsed.job_of(given), on, force, terminal(), serves=serves))


def launch(ranked: list[RunPlan]) -> Handle:
    try:
        return choosing.launch_first(ranked, terminal(), detach=False)
    except Interrupted as interrupted:
        interrupted.run.cancel()
        raise


def one_run(run: str, command: str) -> Handle:
    handle = lookup.find(run)
    if handle.record().group:
        raise refuse("bad-option", f"{handle.id} has many runs", f"ongpu {command} {handle.id}_0")
    return handle


def insist_on_no_options(command: str, run: str, has_one: object, given: dict[str, Any]) -> None:
    if has_one or any(given.values()):
        message = f"{run} is submitted already, so options cannot change it"
        raise refuse("bad-option", message, f"ongpu {command} {run}")


def notebook_named(run: str, on: str | None, given: dict[str, Any]) -> Handle:
    insist_on_no_options("notebook", run, on, given)
    if run.endswith(".ipynb"):
        fix = f"`ongpu notebook` opens the whole project; `ongpu run {run}` executes it"
        raise refuse("bad-option", f"{run} is not a run's id", fix)
    handle = one_run(run, "notebook")
    if handle.record().serves != "notebook":
        raise refuse("bad-option", f"{handle.id} serves no notebook", f"ongpu shell {handle.id}")
    return handle


def say_what_was_granted(run: Handle, status: Status) -> None:
    cards = [gpu.card.name for gpu in Measured(run.agent, run.id).usage().gpus()]
    request = status.request
    assert request
    gpus = counted(request.gpus, "GPU")
    if cards:
        gpus += f" ({', '.join(dict.fromkeys(cards))})"
    left = None
    if request.time_s:
        left = show_roughly(max(0, request.time_s - (status.elapsed_s or 0)))
    parts = (
        gpus if request.gpus else "no GPU",
        counted(request.cpus, "CPU") if request.cpus else "the CPUs shared",
        show_memory(request.memory_mb) if request.memory_mb else "the memory shared",
        f"{left} left" if left else "no time limit",
    )
    terminal().say(f"{run.id} is on {status.node}: {', '.join(parts)}")


def say_how_to_go_on(run: Handle) -> None:
    terminal().say(f"  to go to it:  ongpu notebook {run.id}")
    terminal().say(f"  to stop it:   ongpu cancel {run.id}")


def notebook(run: Handle, is_new: bool, opens_browser: bool) -> int:
    def show(address: str) -> None:
        say_what_was_granted(run, run.status())
        idle = show_roughly(run.record().idle_s or 0)
        terminal().say(f"JupyterLab is ready; it ends after {idle} idle, or by File > Shut Down")
        print(address, flush=True)
        has_screen = (
            sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()
        )
        if opens_browser and has_screen:  # else it would be a text browser, in this terminal
            aside(webbrowser.open, jupyter.once(address))

    edits = Edits(run, terminal())
    try:
        if not follow(run, terminal(), logs=False, until_running=True).is_final:
            terminal().step("starting JupyterLab")
            jupyter.attend(run, edits, terminal(), show)
        follow(run, terminal(), logs=False)
    except KeyboardInterrupt:
        click.echo(err=True)
        terminal().say(f"{run.id} goes on without us, until it is idle")
        say_how_to_go_on(run)
        return options.INTERRUPTED
    except Error as problem:
        if is_new and problem.code == "node-unreachable":
            run.cancel()
        raise
    edits.marks.clear()
    edits.bring_home(run.agent)
    if edits.marks:
        run.agent.call(operations.outputs.mark_pulled, run_id=run.id, marks=edits.marks)
        edits.note_as_pulled()
        terminal().say(f"{counted(len(edits.marks), 'edited file')} saved in {edits.root}")
    status = attend(run, logs=False, bring_home=True)
    return options.INTERRUPTED if status is None else status
