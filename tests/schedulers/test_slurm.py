import pytest

from ongpu.model.inventory import Gpus
from ongpu.model.job import Request
from ongpu.schedulers.base import Submission
from ongpu.schedulers.slurm import sinfo, squeue
from ongpu.schedulers.slurm.scheduler import Slurm
from ongpu.sites.config import Site
from ongpu.sites.connection import Answer

GOLDEN = """\
#!/bin/bash -l
#SBATCH --nodes=1
#SBATCH --gres=gpu:v100:2
#SBATCH --mem=32768M
#SBATCH --time=1-02:01:00
#SBATCH --constraint="a|b"
#SBATCH --exclusive
#SBATCH --job-name=train-7k3f9q --no-requeue
#SBATCH --chdir="/my runs"
#SBATCH --output=scheduler.log --open-mode=append
# Runs: python train.py 'a\\nb'
# ongpu's supervisor copies the code to work/, runs start.sh and records the result.
exec python3 supervise '/my runs'
"""


def test_the_job_script():
    request = Request(
        2, "v100", memory_mb=32768, time_s=93601, constraint="a|b", options=("--exclusive",)
    )
    words, supervisor = ["python", "train.py", "a\nb"], ["python3", "supervise", "/my runs"]
    assert (
        Slurm().render(
            Submission("train-7k3f9q", "/my runs", request, words, supervisor), Site("s", "/")
        )["job.sh"]
        == GOLDEN
    )


def test_a_raw_gres_joins_the_gpus():
    submission = Submission("a", "/r", Request(options=("--gres=gpumem:20g",)), [], [])
    assert "--gres=gpu:1,gpumem:20g\n" in Slurm().render(submission, Site("s", "/"))["job.sh"]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("gpu:8(S:0-3)", [(None, 8)]),
        ("gpu:A100:4(S:0-1),lscratch:3570", [("A100", 4)]),
        ("gpu:a100_3g.20gb:3(S:1,3,7)", [("a100_3g.20gb", 3)]),
        ("gpu:(null):4(IDX:0-3)", [(None, 4)]),
        ("gpu:a40:2,shard:a40:16", [("a40", 2)]),
        ("gpu:p100:1,nsight:no_consume:1", [("p100", 1)]),
        ("gpu:3090:2,gpu:2080:1", [("3090", 2), ("2080", 1)]),
        ("(null)", []),
        ("N/A", []),
    ],
)
def test_gres(text, found):
    assert sinfo.parse_gres(text) == tuple(Gpus(*one) for one in found)


@pytest.mark.parametrize(
    ("out", "job"),
    [
        ("12\n", "12"),
        ("12;iris\n", "12"),
        ("Frontera 2026\n--> OK 3\n12\n", "12"),
        ("Welcome 7\n", None),
    ],
)
def test_job_ids(out, job):
    assert Slurm().job_id(Answer(0, out, "")) == job


def test_the_queue_is_read_past_banners_and_odd_names():
    seen = squeue.parse(
        "Notice|read me\n1|PENDING|1800000000|Priority|a\n2|TIMEOUT|1|TimeLimit|b|c\n"
        "3|PENDING|N/A|ReqNodeNotAvail, Reserved for maintenance|d\n4|CANCELLED|1|None|a\n"
    )
    assert (seen["a"].detail, seen["a"].expected_start) == (
        "other jobs are ahead of it (Priority)",
        1.8e9,
    )
    assert (seen["b"].cause, seen["d"].expected_start) == ("time-limit", None)
    assert seen["d"].detail.startswith("the nodes are reserved")
    assert [seen[name].obstacle for name in ("a", "b", "d")] == ["busy", None, "busy"]
