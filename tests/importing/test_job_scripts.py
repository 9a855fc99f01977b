"""A script's body is translated only if every line is certain."""

import subprocess
import sys

import pytest

from tests.importing.test_import import read, sbatch


@pytest.mark.parametrize(
    ("body", "resources"),
    [
        ("srun -p gpu --gres gpu:2 python a.py", {"gpus": 2, "partition": "gpu"}),
        (
            "srun -u -G1 -c4 --mem 8G -t 30 python a.py",
            {"gpus": 1, "cpus": 4, "memory": "8G", "time": "30m"},
        ),
        ("salloc --gpus=v100:1 -A 'lab' srun python a.py", {"gpus": "v100:1", "account": "lab"}),
        ("srun --gres=gpu:3 --exclusive -- python a.py", {"gpus": 3, "options": ["--exclusive"]}),
        ("#SBATCH --gres=gpu:4\nsrun -n 1 --unbuffered python a.py", {"gpus": 4}),
    ],
)
def test_a_step_s_options_are_the_request(tmp_path, body, resources):
    job = read(tmp_path, f"#!/bin/bash\n{body}\n").job_file()
    assert (job["resources"], job["command"]) == (resources, ["python", "a.py"])


def test_a_script_whose_every_line_is_certain_is_translated(tmp_path):
    body = """
set -euo pipefail
module purge; module load a/1 b  # both
ml c
source ~/envs/x/bin/activate
export WORD="two words" THREADS=$SLURM_CPUS_PER_TASK
#
cd $SLURM_SUBMIT_DIR
srun python train.py \\
    --name 'a #b' x#y
"""
    assert sbatch(tmp_path, "-J fit -c 3 -N1 -G 2", body).job_file() == {
        "command": ["python", "train.py", "--name", "a #b", "x#y"],
        "name": "fit",
        "launcher": "none",
        "resources": {"gpus": 2, "cpus": 3},
        "environment": {
            "modules": ["a/1", "b", "c"],
            "use": "~/envs/x",
            "variables": {"WORD": "two words", "THREADS": "3"},
        },
    }


@pytest.mark.parametrize(
    ("directives", "body", "in_the_way"),
    [
        ("-n 2", "srun python shard.py", "--ntasks=2"),
        ("-N 2", "python a.py", "--nodes=2"),
        ("-a 1-3", "python a.py", "--array=1-3"),
        ("-D src", "python a.py", "--chdir=src"),
        ("--export=ALL,A=1", "python a.py", "--export=ALL,A=1"),
        ("-G1", "srun -n 2 python a.py", "srun -n 2 python a.py"),
        ("-G1", "python a.py\necho done", "echo done"),
        ("-G1", "python a.py && python b.py", "python b.py"),
        ("-G1", "python a.py > log", "python a.py > log"),
        ("-G1", "python a.py *.txt", "python a.py *.txt"),
        ("-G1", "python a.py {1..3}", "python a.py {1..3}"),
        ("-G1", "python a.py {gpus}", "python a.py {gpus}"),
        ("-G1", 'python a.py "$@"', 'python a.py "$@"'),
        ("-G1", "A=1 python a.py", "A=1 python a.py"),
        ("-G1", "cd src\npython a.py", "cd src"),
        ("-G1", "export OUT=~/out\npython a.py", "export OUT=~/out"),
        ("-G1", "export CUDA_VISIBLE_DEVICES=0\npython a.py", "export CUDA_VISIBLE_DEVICES=0"),
        ("-G1", "source settings.sh\npython a.py", "source settings.sh"),
        ("-G1", "module use /x\npython a.py", "module use /x"),
        ("-G1", ". /e/bin/activate\nmodule load python\npython a.py", "module load python"),
        ("-G1", "conda activate $WHICH\npython a.py", "conda activate $WHICH"),
        ("-G1", "conda activate a\n. /e/bin/activate\npython a.py", ". /e/bin/activate"),
        ("-G1", ". venv/bin/activate\npython a.py", ". venv/bin/activate"),
        ("-G1", "python reads_slurm.py", "python reads_slurm.py"),
        ("-N1 -G2", "torchrun a.py", "torchrun a.py"),
    ],
)
def test_any_other_script_is_the_command_itself(
    tmp_path, monkeypatch, directives, body, in_the_way
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reads_slurm.py").write_text("import os; os.environ['SLURM_PROCID']")
    found = sbatch(tmp_path, directives, body)
    assert found.job_file() == {"command": [str(tmp_path / "job")], "batch": True}
    assert [finding.evidence for finding in found.findings] == [(in_the_way,)]


@pytest.mark.parametrize(
    ("line", "is_kept"), [("-C gpu", True), ("--exclusive", True), ("-p cpu", False)]
)
def test_gpus_that_are_not_named_are_not_guessed(tmp_path, line, is_kept):
    job = sbatch(tmp_path, line, "./train").job_file()
    assert (job.get("batch", False), job.get("resources", {}).get("gpus")) == (
        is_kept,
        None if is_kept else 0,
    )


@pytest.mark.parametrize(
    "line", ["srun -G 1 --pty /bin/bash -l", "srun --pty --gres gpu $SHELL", "salloc --gpus=1"]
)
def test_an_interactive_job_points_to_the_shell(tmp_path, line):
    found = read(tmp_path, f"#!/bin/bash\n{line}\n")
    assert found.job_file() == {"resources": {"gpus": 1}}
    assert [f.fix.split(" opens")[0] for f in found.findings] == ["ongpu shell"]


@pytest.mark.parametrize(
    ("lines", "use"),
    [
        ("source /x/mini/bin/activate\nconda activate ml", "/x/mini/envs/ml"),
        ("source /x/mini/bin/activate ml", "/x/mini/envs/ml"),
        ("source /x/mini/bin/activate && conda activate base", "/x/mini"),
        ('. "$HOME/mini/etc/profile.d/conda.sh"\nconda activate "ml"', "$HOME/mini/envs/ml"),
        ('eval "$(/x/mini/bin/conda shell.bash hook)"\nmamba activate ml', "/x/mini/envs/ml"),
        ("source /x/mini/bin/activate\nconda activate /work/ml", "/work/ml"),
        ("micromamba activate -p /work/ml", "/work/ml"),
        ('source "$(conda info --base)/etc/profile.d/conda.sh"\nconda activate ml', "ml"),
    ],
)
def test_the_environment_is_that_conda_s(tmp_path, lines, use):
    job = sbatch(tmp_path, "-G1", f"{lines}\npython a.py").job_file()
    assert (job["environment"]["use"], job["command"]) == (use, ["python", "a.py"])


def test_the_job_file_prints_what_the_script_prints(laptop):
    conda, env = laptop.home.parent / "conda", laptop.home.parent / ".conda/envs/ml"
    for folder in (conda / "conda-meta", env / "bin"):
        folder.mkdir(parents=True)
    (env / "bin/python").symlink_to(sys.executable)
    body = "export A=1 B='x  y'\nexport A=2\nsh -c 'echo \"$A $B\" \"$1\"' - a\\ b\\\nc\n"
    laptop.write({"job.sh": f"#!/bin/bash\n#SBATCH -t 2\nsource {conda}/bin/activate ml\n{body}"})
    assert "itself" not in laptop("import", "job.sh").stderr
    by_hand = subprocess.run(["bash", "-c", body], cwd=laptop.project, capture_output=True)
    home = {"HOME": str(laptop.home.parent)}  # where a read-only conda keeps its environments
    assert laptop("run", env=home).stdout == by_hand.stdout.decode() == "2 x  y a bc\n"


def test_placeholders_are_named(tmp_path):
    body = (
        "# put <this> there\ncd /work/<group>\nsort <a >b\n./train --unknown '<unk>' /path/to/data"
    )
    found = sbatch(tmp_path, "-A <my account>\n--mail-user=your.name@uni.edu\n-G1", body)
    (message,) = [f.message for f in found.findings if "like placeholders" in f.message]
    assert message.endswith(": <my account>, your.name@uni.edu, <group>, /path/to/data")
    assert "notify" not in found.job_file()


@pytest.mark.parametrize(
    ("directives", "body", "told"),
    [
        ("-G1 --get-user-env", "srun python a.py", ["warning"]),
        ("-G1 --export=ALL", "./train.sh", ["warning"]),
        ("-G1", "module load cuda/12\npython a.py", ["info"]),
        ("-G1", "module load pytorch\npython a.py", []),
        ("-G1 --get-user-env", "source ~/env/bin/activate\npython a.py", []),
    ],
)
def test_packages_that_came_from_the_login_shell(tmp_path, directives, body, told):
    found = sbatch(tmp_path, directives, body)
    assert [f.severity for f in found.findings if "must now be named" in f.message] == told
    assert "options" not in found.job_file()["resources"]
