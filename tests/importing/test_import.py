import re
import tomllib

import pytest

from ongpu import importing


def read(tmp_path, text):
    (tmp_path / "job").write_bytes(text.encode())
    return importing.read(tmp_path / "job")


def sbatch(tmp_path, directives, body="python a.py"):
    return read(
        tmp_path,
        "#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in directives.split("\n")) + body,
    )


DIRECTIVES = [
    (
        "-c3 -pgpu --gres gpu:v100:2 -t 45 # why --mem=1G",
        {
            "cpus": 3,
            "partition": "gpu",
            "gpu_type": "v100",
            "gpus": 2,
            "time_s": 2700,
            "memory_mb": None,
        },
    ),
    ("--time=10:30", {"time_s": 660}),
    ("--time=0-5", {"time_s": 18000}),
    ("-t 0-1:30\n-t 2:00:01", {"time_s": 7260}),
    (
        "--mem=2000 --part='gpu' --gres=gpu",
        {"memory_mb": 2000, "partition": "gpu", "gpus": 1, "gpu_type": None},
    ),
    ("-N 2 -n 6 -c 2 --mem-per-cpu=1gb", {"nodes": 2, "cpus": 6, "memory_mb": 6144}),
    (
        "-N2 -G v100:4 --cpus-per-gpu=3 --mem-per-gpu 2G",
        {"gpus": 2, "gpu_type": "v100", "cpus": 6, "memory_mb": 4096},
    ),
    ("-N 1 --tasks-per-node 2 --gpus-per-task=1", {"gpus": 2, "cpus": 2}),
    ("-n 4 --ntasks-per-node=2", {"nodes": 2, "cpus": 2}),
    ("--mem=1500000K", {"memory_mb": 1465}),
]


@pytest.mark.parametrize(("directives", "values"), DIRECTIVES)
def test_directives(tmp_path, directives, values):
    found = sbatch(tmp_path, directives).document()
    assert {key: found[key] for key in values} == values


@pytest.mark.lab
def test_directives_mean_to_us_what_they_mean_to_slurm(alpha, tmp_path):
    for directives, _ in DIRECTIVES:
        ours = sbatch(tmp_path, directives)
        (alpha.root / "job.sh").write_bytes((tmp_path / "job").read_bytes())
        job = alpha.ssh(f"sbatch --parsable -o /dev/null {alpha.site_root}/job.sh").strip()
        record = alpha.ssh(
            f"while squeue -h -t PD -j {job} | grep -q .; do sleep 0.2; done; scontrol -o show job {job}"
        )
        tres = dict(pair.split("=") for pair in re.search(r" TRES=(\S+)", record)[1].split(","))
        assert int(tres["node"]) == ours.nodes, directives
        assert int(tres.get("gres/gpu", 0)) == (ours.gpus or 0) * ours.nodes, directives
        assert int(tres["cpu"]) == (ours.cpus or 1) * ours.nodes, directives
        if ours.time_s:
            assert f"TimeLimit={ours.time_s // 3600:02}:{ours.time_s // 60 % 60:02}:00" in record


@pytest.mark.parametrize(
    "line",
    [
        "#SBATCh --mem=1G",
        " #SBATCH --mem=1G",
        "# SBATCH --mem=1G",
        "date\n#SBATCH --mem=1G",
        "#SBATCH --memm=1G",
    ],
)
def test_what_sbatch_would_ignore_or_refuse_is_pointed_out(tmp_path, line):
    found = read(tmp_path, f"#!/bin/bash\n##SBATCH --mem=2G\n{line}\npython a.py")
    assert found.memory_mb is None
    assert [f.code for f in found.findings].count("directive-ignored") == 1


def test_nothing_is_dropped(tmp_path):
    found = sbatch(tmp_path, '--gres=gpu:1,nvme:32 --comment="a b" --exclusive --mem=0 -o x.log')
    assert sorted(found.job_file()["resources"]["options"]) == [
        '--comment="a b"',
        "--exclusive",
        "--gres=nvme:32",
        "--mem=0",
    ]
    assert [line for f in found.findings for line in f.evidence] == [
        "--output=x.log",
    ]


CONDOR = r"""
size = 4
Executable = /bin/echo
Arguments = "one ""two"" 'th ree''s' back\slash $(model) $(none:default)"
RequestMemory = $(size) * 1024 / 3
if defined size
  request_CPUs = 2
elif true
  request_cpus = 3
else
  request_cpus = 4
endif
environment = "A=1 B='x y'"
requirements = (Memory > 1) \
   && true
request_gpu = 1
+JobFlavour = "workday"
queue model in (small, large)
request_disk = 1G
"""


def test_an_htcondor_submit_file(tmp_path):
    found = read(tmp_path, CONDOR)
    job = found.job_file()
    assert found.command == [
        "/bin/echo",
        "one",
        '"two"',
        "th ree's",
        "back\\slash",
        "{model}",
        "default",
    ]
    assert (found.memory_mb, found.cpus, found.gpus) == (1365, 2, None)
    assert (job["parameters"], job["environment"]) == (
        {"model": "small"},
        {"variables": {"A": "1", "B": "x y"}},
    )
    assert job["resources"]["options"] == ['+JobFlavour = "workday"']
    assert job["resources"]["constraint"].split() == ["(Memory", ">", "1)", "&&", "true"]
    assert sorted(f.evidence[0] for f in found.findings if f.code == "directive-ignored") == [
        "request_disk = 1G",
        "request_gpu = 1",
    ]


@pytest.mark.lab
def test_it_means_to_us_what_it_means_to_htcondor(pool):
    (pool.root / "job.sub").write_text(CONDOR)
    ad = pool.ssh(f"cd {pool.site_root}; condor_submit -dry-run - job.sub").split("\n\n")[0]
    assert {"RequestCpus=2", "RequestMemory=4 * 1024 / 3"} <= set(
        ad.replace(" = ", "=").splitlines()
    )
    assert "RequestGPUs" not in ad
    pool.write({"job.sub": CONDOR.encode()})
    pool("import", "job.sub")
    assert pool("run").stdout == 'one "two" th ree\'s back\\slash small default\n'


def test_the_command_runs_nothing_overwrites_nothing_and_its_file_runs(laptop):
    laptop.write(
        {"job.sh": "#!/bin/sh\n#SBATCH -t 5 -a 1-2\nX=$(touch ran; echo 1)\necho $X | cat\n"}
    )
    assert laptop.json("import", "job.sh")["time_s"] == 300
    assert [path.name for path in laptop.project.iterdir()] == ["job.sh"]
    laptop("import", "job.sh")
    text = (laptop.project / "ongpu.toml").read_text()
    assert tomllib.loads(text) == {"command": ["job.sh"], "batch": True}
    assert "#     --array=1-2" in text
    assert "there already" in laptop("import", "job.sh", status=125).stderr
    assert not (laptop.project / "ran").exists()
    laptop("run")
    assert laptop("logs").stdout == "1\n1\n"
