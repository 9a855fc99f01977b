"""Tell Slurm's own faults from ours by evidence, and mend them as its keeper would.

After the mending, the drill's check must pass as it stands.
"""

import re
from collections.abc import Iterator

from drill.ground import Ground
from lab import nodes

RESTART = "pkill -x slurmctld; while pgrep -x slurmctld; do sleep 0.1; done; slurmctld"


def mend(ground: Ground) -> Iterator[str]:
    """Yield the evidence for each fault that is mended."""
    login = ground.nodes[0].name
    queue = nodes.on(login, "squeue -ho '%A %T %B'").splitlines()
    for job, state, node in map(str.split, queue):
        if state == "RUNNING" and (ending := _ending_on_the_node(job, node)):
            nodes.on(login, f"scancel {job}")
            yield f"the controller has job {job} running, though {node} has logged {ending!r}"
    if not queue and (counted := _gpus_of_no_job(login)):
        nodes.on(login, RESTART)
        ground.await_recovery()
        yield f"with no job at all, the controller counts GPUs as used: {counted}"


def cancelled_as_a_duplicate(log: str, job: str) -> str | None:
    """Return the controller's lines, if a node has refused the job for an id that it already had.

    A killed controller reuses its newest ids. The node then cancels the new job, as root.
    """
    number = re.escape(job.partition("_")[0])
    since = re.split(rf"submit_batch_job: JobId={number} ", log)[-1]
    own = rf"JobId={number}(_\d+\S*)? "
    found = re.search(
        rf"Requeue of {own}.*\n(.*\n){{0,9}}?.*REQUEST_KILL_JOB {own}uid 0\n(.*\n){{0,9}}?"
        r".*Duplicate jobid.*",
        since,
    )
    return found and found[0]


def _ending_on_the_node(job: str, node: str) -> str | None:
    """Return slurmd's line about the job's end, if that is its last and no step is left."""
    if nodes.on(node, rf"pgrep -f '^slurmstepd: \[{job}\.' || true").strip():
        return None
    lines = nodes.on(node, rf"grep -E '\[{job}\.batch\]|batch job {job} ' /var/log/slurmd.log; :")
    last = "".join(lines.splitlines()[-1:])
    return last if re.search(r"done with (job|step)", last) else None


def _gpus_of_no_job(login: str) -> list[str]:
    """Ask Slurm itself, so that a miscount of ongpu's is not put down to it."""
    rows = nodes.on(login, "sinfo -hNO NodeHost:20,GresUsed:80").splitlines()
    used = {" ".join(row.split()) for row in rows if re.search(r"gpu:(\w+:)?[1-9]", row)}
    return [] if nodes.on(login, "squeue -h").strip() else sorted(used)
