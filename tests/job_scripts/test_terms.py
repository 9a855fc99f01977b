"""How a script's directives and ongpu's options are put together."""

import pytest

from ongpu.model.findings import Error
from ongpu.model.sbatch import terms
from ongpu.model.sbatch.script import JobScript
from ongpu.schedulers.slurm import squeue


def of(line, defaults=None, **resources):
    script = JobScript("dir/job", f"#!/bin/sh\n#SBATCH {line}\ntrue\n", defaults or {})
    return terms.of(script, {"resources": resources})


@pytest.mark.parametrize(
    ("line", "resources", "kept", "overrides"),
    [
        ("-N2 --site-own x  # why", {}, ["-N2 --site-own x  # why"], []),
        ("--mem-per-cpu 1G -p a", {"memory": "2G"}, ["--partition=a"], ["--mem=2048M"]),
        ("--gres=gpu:4,nvme:9", {"gpus": "a100:1"}, [], ["--gres=nvme:9,gpu:a100:1"]),
        ("--gres=gpu:4", {"gpus": "0"}, [], []),
        ("-N2 -G2", {"gpus": "3"}, ["--nodes=2"], ["--gpus=6"]),
        (
            "-N1 -n2 --gpus-per-task=1",
            {"gpus": "4"},
            ["--nodes=1", "--ntasks=2"],
            ["--gpus-per-task=2"],
        ),
        ("--ntasks-per-node=2", {"cpus": 8}, ["--ntasks-per-node=2"], ["--cpus-per-task=4"]),
        ("-WHt5", {"options": ["-t 9"]}, ["--hold", "--time=5"], ["--time=9"]),
    ],
)
def test_overrides(line, resources, kept, overrides):
    found = of(line, **resources)
    assert [text.removeprefix("#SBATCH ") for text in found.lines] == kept
    assert [directive.word for directive in found.overrides] == overrides


@pytest.mark.parametrize(
    ("line", "added"), [("-t 1", ["account", "partition", "qos"]), ("-p mine -A mine", [])]
)
def test_a_sites_defaults_fill_only_what_is_open(line, added):
    found = of(line, {"account": "a", "partition": "p", "qos": "q"})
    assert [directive.name for directive in found.overrides] == added


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("-N1\n#SBATCH hetjob\n#SBATCH -N1", "heterogeneous"),
        ("-N1\n#PBS -t 1-4", "#PBS"),
        ("--test-only", "--test-only"),
        ("--array=1-$N", "not a list"),
    ],
)
def test_what_could_not_be_followed_is_refused(line, says):
    with pytest.raises(Error, match=says):
        of(line)


def test_a_job_with_its_own_name_is_known_by_its_log():
    rows = """\
7|RUNNING|0|None|a | name|/s/runs/fit-abcdef/scheduler.log|
8_30|PENDING|N/A|None|job_2|/s/runs/job-abcdef/job-abcdef_0.%a.log|
9_3|PENDING|N/A|None|lr-abcdef_600|/s/runs/lr-abcdef/%x.%a.log|
"""
    assert list(squeue.parse(rows)) == ["fit-abcdef", "job-abcdef_30", "lr-abcdef_603"]
