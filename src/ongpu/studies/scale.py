"""One job at several sizes."""

import re
from collections.abc import Mapping
from dataclasses import replace

from msgspec.structs import replace as changed

from ongpu.launchers.choice import NAMES
from ongpu.model import settings
from ongpu.model.findings import Error, refuse
from ongpu.model.progress import Progress
from ongpu.model.status import Group
from ongpu.runs.draft import Draft
from ongpu.runs.follow import follow
from ongpu.runs.handle import Handle
from ongpu.runs.launch import launch
from ongpu.runs.proposal import Proposal, propose
from ongpu.sites.connection import Connection

AXES = ("gpus", "cpus", "nodes", "procs")
MOST_RUNS = 200  # each is a submission of its own


def points(given: Mapping[str, str | None], repeat: int) -> tuple[dict[str, str], ...]:
    """A run to warm up. Then each size in turn, so that a slow hour does not fall on one."""
    listed = [axis for axis in AXES if "," in (given.get(axis) or "")]
    if len(listed) != 1:
        message = "give sizes for one of --gpus, --cpus, --nodes and --procs"
        raise refuse("bad-option", message, "write it like --gpus 1,2,4")
    (axis,) = listed
    kind, colon, text = str(given[axis]).rpartition(":")
    if "," in kind:
        message = f"--{axis}: the sizes are of one type of GPU"
        raise refuse("bad-option", message, "write it like --gpus v100:1,2,4")
    rule = settings.RESOURCES[axis]
    sizes = {
        str(
            settings.validate(kind + colon + one.strip(), rule, "bad-option", lambda _: f"--{axis}")
        )
        for one in text.split(",")
    }
    if len(sizes) < 2 or len(sizes) * repeat > MOST_RUNS:
        message = f"a study has at least 2 sizes, and at most {MOST_RUNS} runs"
        raise refuse("bad-option", message, f"write it like --{axis} 1,2,4 --repeat 3")
    each = tuple({axis: size} for size in sorted(sizes, key=amount))
    return each[:1] + each * repeat


def amount(size: str) -> int:
    return int(re.sub(r".*:", "", size))


class Study:
    def __init__(self, draft: Draft, agent: Connection, group: Group, force: bool) -> None:
        """`agent` is for the whole site. Raises if any size is refused."""
        self.draft, self.agent, self.group, self.force = draft, agent, group, force
        sizes = list({tuple(point.items()): point for point in group.points}.values())
        self.host: str | None = None
        largest = self._proposal(sizes[-1])
        self.host = largest.agent.site.host  # all on one, for a fair comparison
        self.sizes = [*map(self._proposal, sizes[:-1]), largest]
        has, cpus = largest.agent.machine.cpus, largest.placed.request.cpus or 0
        if "cpus" in sizes[0] and cpus > has and not (agent.site.scheduler or force):
            message = f"{largest.agent.machine.host} has {has} CPUs, so {cpus} cannot be timed"
            raise refuse("impossible-request", message, f"sizes up to --cpus {has}")
        if "procs" in sizes[0] and not (largest.launch.distributed or force):
            message = (
                "--procs starts nothing without a launcher, so each size would be the same run"
            )
            raise refuse("bad-option", message, f"--launcher {NAMES}")
        if not force and (refusals := [f for one in self.sizes for f in one.refusals]):
            raise Error(*dict.fromkeys(refusals))

    def _proposal(self, point: dict[str, str]) -> Proposal:
        own = settings.validate(point, settings.RESOURCES, "bad-option", lambda at: at[-1])
        merged = settings.merge(self.draft.job.settings, {"resources": own, "retries": 0})
        draft = replace(self.draft, job=changed(self.draft.job, settings=merged))
        return propose(draft, self.agent, self.force, leader=self.host)

    def launch(self, progress: Progress, detach: bool) -> Handle:
        largest = self.sizes[-1]
        if detach and largest.others:
            message = (
                "runs on several hosts cannot wait their turn there, so this must stay with them"
            )
            raise refuse("bad-option", message, "leave out -d")
        for finding in dict.fromkeys(f for one in self.sizes for f in one.insist()):
            progress.notice(finding)
        whole = launch(replace(largest, group=self.group, others=()), progress)
        self.draft = replace(self.draft, refresh=None)  # that has been done, for all of them
        before: Handle | None = None
        try:
            for number, point in enumerate(self.group.points):
                if before and largest.others:
                    progress.step(f"waiting for {before.id}, since it has the hosts")
                    follow(before, Progress(), logs=False)
                one = _numbered(self._proposal(point), f"{whole.id}_{number}", point)
                if before and not largest.others:  # side by side, they would slow each other
                    draft = replace(one.draft, after=before.id)
                    one = replace(one, draft=draft, after_jobs=self._jobs_before(whole))
                progress.step(f"submitting {one.run_id}: {one.placed.request}")
                before = launch(one, Progress())
        except (Error, KeyboardInterrupt):
            whole.cancel()
            progress.say(f"{whole.id} is cancelled, since not all of its runs were submitted")
            raise
        return whole

    def _jobs_before(self, whole: Handle) -> tuple[str, ...]:
        live = (run for run in whole.status().runs or () if not run.is_final)
        if self.agent.site.scheduler:
            return tuple(run.scheduler_id for run in live if run.scheduler_id)
        return tuple(run.id for run in live)


def _numbered(proposal: Proposal, run_id: str, point: dict[str, str]) -> Proposal:
    others = tuple(_numbered(other, run_id, point) for other in proposal.others)
    return replace(proposal, run_id=run_id, values=point, others=others)
