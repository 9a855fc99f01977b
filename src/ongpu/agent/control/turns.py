"""`--after`, where no scheduler holds the job back: wait until the earlier run has succeeded."""

import time
from typing import Callable, Optional

from ..base import removal
from ..record import events
from ..record.run_folder import RunFolder
from ..workspace import workspaces
from . import lifecycle
from .facts import has_succeeded


def wait_for_turn(run: RunFolder, give_up: Callable[[], bool]) -> bool:
    """Wait for the earlier run. Return False if this run has been ended, and must not start."""
    plan = run.plan()
    announced = ""  # the run that `waiting.json` names
    assert plan["after"]
    while not give_up():
        earlier, study = RunFolder(run.root, plan["after"]), run.group()
        if study and plan["takes_turns"]:  # the run just before may have been cancelled
            before = study.members()[: run.index]
            earlier = next((member for member in before if has_succeeded(member) is None), earlier)
        outcome = _outcome_of(earlier)
        if outcome or (outcome is False and plan["takes_turns"]):
            break
        if outcome is False:
            lifecycle.call_off(run, "after")
        elif announced != earlier.id:
            run.write("waiting.json", {"reason": "waiting for " + earlier.id})
            announced = earlier.id
        time.sleep(2 if plan["scheduler"] else 0.2)
    if announced:
        removal.remove(run.file("waiting.json"))
    return not give_up()


def _outcome_of(run: RunFolder) -> Optional[bool]:
    """Return whether the run has succeeded; None while it still may."""
    workspaces.catch_up(run)
    outcome = has_succeeded(run)
    if outcome is not None:
        return outcome
    if _has_left_htcondor(run):
        workspaces.catch_up(run)
        return bool(has_succeeded(run))
    return None


def _has_left_htcondor(run: RunFolder) -> bool:
    """Return whether the run's jobs have all ended, or a sweep's were removed part of the way."""
    has_lost_a_run = False
    for member in run.members() or [run]:
        log = member.events()
        if not log:  # under --max-parallel it is not made yet, and after `condor_rm` never will be
            return has_lost_a_run
        if not events.has_left_the_queue(log):
            return False
        has_lost_a_run |= events.was_removed(log) and not has_succeeded(member)
    return True
