"""Let `sbatch` take a run's wrapper for the user's own script, in the run's own folder.

Slurm then gives the job the `SLURM_SUBMIT_DIR` and the `Command` that it would have by hand, from
which scripts work out where they are. Until the code moves in, a link stands in for the script.
"""

import os
from typing import Optional, Tuple

from ..base import removal
from .base import Workspace


def _place(space: Workspace) -> Optional[str]:
    path = os.path.normpath(os.path.join(space.plan["cwd"], space.plan["command"][0]))
    return path if space.is_private and path.startswith(space.work + "/") else None


def put(space: Workspace) -> Tuple[str, str]:
    """Return the folder to submit from, and the path to submit."""
    folder, path, wrapper = space.plan["cwd"], _place(space), space.run.file("job.sh")
    os.makedirs(folder, exist_ok=True)
    if path is None or os.path.lexists(path):
        return folder, wrapper
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.symlink(wrapper, path)
    return folder, path


def take_away(space: Workspace) -> None:
    path = _place(space)
    if path and os.path.islink(path) and os.readlink(path) == space.run.file("job.sh"):
        removal.remove(path)
