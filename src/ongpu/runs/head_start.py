"""Set the site and git to work before the rest of ongpu is imported."""

import contextlib

from ongpu.model.findings import Error
from ongpu.sites import ahead


def begin(on: str | None) -> None:
    ahead.begin(on)
    from ongpu.project import git
    from ongpu.project.root import Project

    with contextlib.suppress(Error):
        git.begin(Project.find().root)
