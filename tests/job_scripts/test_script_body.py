"""What ongpu notices in a job script's body."""

import pytest

from ongpu.model.sbatch.script import JobScript
from ongpu.model.tree import Tree
from ongpu.runs.context import script_body

TREE = Tree({"train.py": ("file", "")}, lambda *_: None)


def script(body):
    return JobScript("job", f"#!/bin/sh\n{body}\n")


@pytest.mark.parametrize(
    ("body", "warns"),
    [
        ("cd ~/project", True),
        ("#SBATCH -D /work/me", True),
        ('P="$HOME/project"\ncd "${P}"', True),
        ("source ~/.bashrc; cd /scratch/$USER/project", True),
        ("python /work/me/project/train.py", True),
        ("cd $SLURM_SUBMIT_DIR\npython $SLURM_SUBMIT_DIR/train.py", False),
        ("cd /scratch/$USER/$SLURM_JOB_ID", False),
        ("/opt/env/bin/python train.py --data /data/x.py  # cd ~", False),
    ],
)
def test_leaving_the_copy_is_pointed_out(body, warns):
    assert [x.code for x in script_body.elsewhere(script(body), TREE)] == [
        "outside-the-copy"
    ] * warns


@pytest.mark.parametrize(
    ("body", "is_refused"),
    [
        ("source .venv/bin/activate", True),
        ("cd $SLURM_SUBMIT_DIR\n./env/bin/python train.py", True),
        ("E=../env\n. $E/bin/activate", True),
        ("python3 -m venv .venv\nsource .venv/bin/activate", False),
        ("cd ~/project\nsource .venv/bin/activate", False),
        ("source ~/env/bin/activate; . /opt/e/bin/activate; . $E/bin/activate", False),
    ],
)
def test_an_environment_that_is_not_sent(tmp_path, body, is_refused):
    _, findings = script_body.with_its_environments(script(body), TREE, tmp_path, ".", [], False)
    assert [finding.severity for finding in findings] == ["error"] * is_refused


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("job", 'echo "no srun needed; use sbatch"\npython a.py  # srun', ()),
        ("job", 'echo "id: $(sbatch next)"\necho x | srun cat', ("sbatch", "srun")),
        ("a.py", '"""Usage: sbatch job"""\nimport subprocess', ()),
        ("a.py", "import subprocess\nsubprocess.run(['sbatch', 'job'])", ("sbatch",)),
    ],
)
def test_only_a_call_of_slurm_counts(name, text, calls):
    assert script_body.with_what_it_uses(script(""), {name: text}).calls == calls
