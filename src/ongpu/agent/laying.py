"""Fill a run's workspace, before its command first starts there."""

import os
import time

from . import files, store, trees
from .folder import RunFolder
from .store import Json
from .tears import fit_to_hand_on


def lay_out(run: RunFolder, plan: Json, leads: bool = True) -> None:
    """Make the folder that the command runs in, and note what it holds before."""
    if plan["environment"]:
        built = store.read_json(os.path.join(plan["environment"], "complete.json"))
        if built is None:
            message = "its environment was removed while it waited"
            raise store.Refusal("environment-failed", message, "ongpu rerun " + run.id)
        run.write("lock.json", built["lock"])
        store.touch(os.path.join(plan["environment"], "used"))
    if plan["data"]:
        from . import inputs

        inputs.insist_on_whole(run.root, plan, run.id)
    if run.has("before.json"):  # by an earlier attempt
        return
    space = run.workspace()
    if not plan["in_place"]:
        os.makedirs(space.work, exist_ok=True)
        _fill(run, plan, space.work)
    os.makedirs(plan["cwd"], exist_ok=True)
    before = now = space.scan()
    carried = trees.scan(run.file("carried"), skipped=())  # from an attempt on another node
    for name in carried:
        trees.move(run.file("carried/" + name), os.path.join(space.top, name))
    if carried:
        now = space.scan()
    if not plan["in_place"]:
        trees.date_folders(space.work, trees.times_of(now))
    run.write("before.json", before if leads else now)
    if store.now(run.root).is_integer():  # where times are whole seconds, a rewrite must still show
        time.sleep(1)


def _fill(run: RunFolder, plan: Json, work: str) -> None:
    """What is there first stays, and so what came with --from wins over the code."""
    group = run.group()
    if group and group.has("plan.json"):  # a study's run travels without it
        trees.copy(group.work(), trees.scan(group.work(), skipped=()), work)
    if plan["starts_from"]:
        source = RunFolder(run.root, plan["starts_from"])
        trees.copy(source.work(), fit_to_hand_on(source)[0], work)
    inherited = run.read("inherited.json")
    if inherited:
        files.lay_out(run.root, inherited, work, run.read("inherited-stats.json"))
    run.workspace().put_back()
    if plan["data"]:
        from . import inputs

        inputs.lay_out(run.root, plan)
    files.lay_out(run.root, run.read("code.json") or {}, work, run.read("stats.json"))
    if plan["environment"]:
        generated = os.path.join(plan["environment"], "generated")
        trees.copy(generated, trees.scan(generated), work)
