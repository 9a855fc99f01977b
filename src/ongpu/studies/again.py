"""An earlier run, sweep or scaling study, made ready to go again."""

from ongpu.model.job import Job
from ongpu.runs.handle import Handle
from ongpu.runs.proposal import Proposal, propose
from ongpu.runs.rerun import redraft, regrouped
from ongpu.sites import config
from ongpu.sites.connection import Connection
from ongpu.studies.scale import Study
from ongpu.studies.sweep import as_sweep


def again(first: Handle, changes: Job, failed: bool, force: bool) -> Proposal | Study:
    draft = redraft(first, changes)
    # Its code is on the host where it ran, so it stays there unless it needs several.
    several = int(draft.job.settings.get("resources", {}).get("nodes", 1)) > 1
    agent = Connection(config.load(first.agent.site.name)) if several else first.agent
    group = regrouped(first, failed, changes)
    if group and group.kind == "scale":
        return Study(draft, agent, group, force)
    proposal = propose(draft, agent, force)
    return as_sweep(proposal, group) if group else proposal
