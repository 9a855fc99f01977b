"""Between two attempts: set half-written files aside, and copy what could be overwritten."""

import shutil
from typing import Callable, List

from ..base import errors
from ..record import payloads
from ..workspace import checkpoints, torn_files
from ..workspace.base import Workspace

Say = Callable[[str], None]


def before_an_attempt(space: Workspace, say: Say) -> None:
    run = space.run
    if run.attempt == 1 or payloads.of(space.plan).is_a_job_script:
        return
    earlier = run.attempt - 1
    _set_aside(space, earlier, torn_files.of_an_attempt(space, earlier, space.made()), say)
    if space.plan["resume_command"]:
        return
    # The same command may start afresh, and overwrite the best checkpoint with its first.
    made = space.made()
    size = sum(mark[0] for mark in made.values())
    if size > shutil.disk_usage(run.root).free:
        message = "there is no room to keep attempt {}'s outputs, which the next might overwrite"
        fix = "set resume_command, and go on with: ongpu run --from " + run.id
        raise errors.Refusal("disk-full", message.format(earlier), fix)
    space.keep_copies(earlier, made)


def after_an_attempt(space: Workspace, torn: List[str], again: bool, say: Say) -> List[str]:
    """Tidy up after an attempt. Return the half-written files that are still in place."""
    run = space.run
    if payloads.of(space.plan).is_a_job_script:  # whose next attempt expects every file in place
        return torn
    if run.attempt > 1 and not space.plan["resume_command"]:
        space.drop_needless_copies(run.attempt - 1, space.made())
    if not again:
        return torn
    _set_aside(space, run.attempt, torn, say)
    return []


def _set_aside(space: Workspace, attempt: int, torn: List[str], say: Say) -> None:
    names = checkpoints.with_their_folders(torn, space.made()) if torn else []
    if names:
        space.set_aside(attempt, names)
        space.run.write(f"attempt-{attempt}/torn.json", names[:20])
        shown = ", ".join(names[:5])
        say(f"attempt {attempt} was cut off as it wrote {shown}; moved to attempt-{attempt}/")
