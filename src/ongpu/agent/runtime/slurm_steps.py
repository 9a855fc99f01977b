"""Slurm's lists of nodes, and the steps that put an observer on each of a job's nodes."""

import re
from typing import Dict, Iterator, List, NamedTuple, Optional


class Step(NamedTuple):
    words: List[str]  # of `srun`, without the program
    nodes: int
    gpus: int  # on each


def expand(hosts: str) -> Iterator[str]:
    """Yield each name of a list in Slurm's form, like `a1,gh[01-04,09]`."""
    for item in re.findall(r"(?:[^,\[]|\[[^]]*\])+", hosts.strip("'\"")):
        match = re.fullmatch(r"([^\[]*)\[([\d,-]+)\](.*)", item)
        if not match:
            yield item
            continue
        prefix, ranges, suffix = match.groups()
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
            for number in range(int(first), int(last or first) + 1)[:100_000]:
                yield from expand(prefix + str(number).zfill(len(first)) + suffix)


def beside_a_job(job: str, details: str, skipped: Optional[str] = None) -> List[Step]:
    """Return steps that take nothing from the job's own, and see all of its GPUs.

    `details` is from `scontrol --details show job`. A step that named no GPUs would inherit the
    job's --gpus-per-task, so there is one step for each number of GPUs that a node has.
    """
    by_count: Dict[int, List[str]] = {}
    for hosts, gres in re.findall(r"(?m)^\s*Nodes=(\S+) .*?\bGRES(?:_IDX)?=(.*)", details):
        indices = re.findall(r"\bgpu(?::[^,(]*)?\(IDX:([\d,-]+)\)", gres)
        count = sum(len(list(expand(f"[{some}]"))) for some in indices)
        by_count.setdefault(count, []).extend(host for host in expand(hosts) if host != skipped)
    return [_step(job, hosts, count) for count, hosts in by_count.items() if hosts]


def _step(job: str, hosts: List[str], gpus: int) -> Step:
    words = ["srun", "--jobid=" + job, "--overlap", "--whole", "--mem=0", "--job-name=ongpu"]
    words += [f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1"]
    words += ["--nodelist=" + ",".join(hosts), f"--gres=gpu:{gpus}" if gpus else "--gres=none"]
    words += ["--cpu-bind=none", "--mpi=none", "--chdir=/", "--export=ALL", "--quiet"]
    words += ["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--immediate=15"]
    return Step(words, len(hosts), gpus)


def with_observers(
    steps: List[Step], agent: List[str], first_node: int, has_unnamed_gpus: bool
) -> Iterator[List[str]]:
    """Yield each step's whole command. On some sites a partition brings GPUs that Slurm ignores."""
    reads_all = has_unnamed_gpus and not any(step.gpus for step in steps)
    for step in steps:
        gpus = "all" if reads_all else str(step.gpus)
        yield [*step.words, *agent, "observe", "SLURM_JOB_ID", str(first_node), gpus]
        first_node += step.nodes
