"""Which commands are job scripts, and how they run on a site that has no Slurm."""

import itertools
import subprocess
import sys
from unittest.mock import Mock

import pytest

from lab.layout import H1, POOL
from ongpu.agent.job_script.batch_shell import BatchShell

SCRIPT = """\
#!/bin/bash -e
#SBATCH -J fit -p their-partition -c 2 -o logs/%x.out --export=ALL,WORD=given
cd "$SLURM_SUBMIT_DIR"
echo "$SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $((SLURM_JOB_ID > 0)) $WORD $1 ${MASTER_ADDR-}|"
cat input.txt
sh -c 'exit 3'
echo too far
"""
SAYS = "fit 2 1 given two words |\ntext\n"
ELSEWHERE = [
    pytest.param(x, id=x.name, marks=[pytest.mark.lab, pytest.mark.heavy]) for x in (H1, POOL)
]


@pytest.mark.parametrize("anywhere", ["local", "python-3.6", *ELSEWHERE], indirect=True)
def test_a_script_of_one_node_runs(anywhere):
    anywhere.write({"job.sbatch": SCRIPT, "input.txt": "text\n", "requirements.txt": "no-such-one"})
    assert anywhere("run", "job.sbatch", "two words", status=3).stdout == SAYS
    (logs,) = anywhere.pulled()
    assert (logs.parent.name[:4], (logs / "fit.out").read_text()) == ("fit-", SAYS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_a_script_as_windows_saves_it_is_mended(laptop, encoding):
    text = "#!/bin/bash\r\n# café\r\n#SBATCH -t 1\r\necho one \\\r\n  two\r\n"
    (laptop.project / "job.sbatch").write_bytes(text.encode(encoding))
    done = laptop("run", "job.sbatch")
    assert (done.stdout, "Windows line endings" in done.stderr) == ("one two\n", True)


def test_an_array_shares_its_folder(laptop):
    body = "echo $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT >> all"
    laptop.write({"job": f"#!/bin/sh\n#SBATCH -a 2,5%1 -o %a.log\n{body}\n"})
    run = laptop.json("run", "job")["id"]
    pulled = {path.name: path.read_text() for path in laptop.pulled()}
    assert pulled == {"2.log": "", "5.log": "", "all": "2/2\n5/2\n"}
    assert "size of its array" in laptop.refusal("rerun", f"{run}_1")["message"]


@pytest.mark.parametrize(
    ("files", "says"),
    [
        ({"job.sbatch": "#!/bin/sh\n#SBATCH -N 2\ntrue"}, "asks for 2 nodes"),
        ({"job.sbatch": "#!/bin/sh\n#SBATCH -N 1\nrun='srun -u'\n$run true"}, "calls srun"),
        ({"job.sbatch": "#!/bin/sh\n#SBATCH -N 1\nsh a.sh", "a.sh": "srun true"}, "calls srun"),
        ({"job.sbatch": "#!/bin/sh\n#SBATCH -d afterok:4\ntrue # no srun"}, "sbatch has --depend"),
    ],
)
def test_what_needs_slurm_is_refused(laptop, files, says):
    laptop.write(files)
    refusal = laptop.refusal("run", "job.sbatch")
    assert says in refusal["message"]
    assert refusal["fix"].startswith("ongpu import job.sbatch")


@pytest.mark.parametrize("words", [["job.sh"], ["./job"], ["bash", "job.sbatch"]])
def test_a_plain_command_stays_one(laptop, words):
    laptop.write({words[-1]: "#!/bin/sh\n#SBATCH -J fit\necho ${SLURM_JOB_NAME-plain}\n"})
    (laptop.project / words[-1]).chmod(0o755)
    done = laptop("run", "--gpus", "0", *words)
    assert (done.stdout, f"ongpu run --batch {words[-1]}" in done.stderr) == ("plain\n", True)
    assert laptop("run", "--batch", words[-1]).stdout == "fit\n"


def test_the_job_file_gives_it_an_environment_only_by_asking(laptop, wheels):
    laptop.write({"job.sbatch": "#!/bin/sh\n#SBATCH -t 1\npython a.py\n"})
    other = 'command = "other"\n[resources]\ngpus = 8\n[environment]\npackages = ["tiny"]\n'
    laptop.write({"ongpu.toml": other})
    assert laptop("run", "job.sbatch").stdout == "1.0 1.0\n"


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["run", "--batch", "absent"], "there is no job script absent"),
        (["run", "jbo.sbatch"], "there is no job script jbo.sbatch"),
        (["run", "--batch", "bare"], "names no interpreter"),
        (["run", "empty.sbatch"], "names no interpreter"),
        (["run", "--launcher", "torchrun", "job"], "starts its own processes"),
        (["run", "--option=--array=5-1", "job"], "not a list of tasks"),
        (["run", "--option=--array=1-999999999", "job"], "at most 10,000"),
        (["sweep", "--vary", "a=1,2", "job", "{a}"], "a sweep cannot run a job script"),
    ],
)
def test_refusals(laptop, words, says):
    laptop.write({"job": "#!/bin/sh\n#SBATCH -t 1\ntrue\n", "bare": "true\n", "empty.sbatch": ""})
    assert says in laptop.refusal(*words)["message"]


def test_it_finds_the_projects_environment_and_an_ignored_folder_to_write_into(laptop):
    body = ". .venv/bin/activate\npython -c 'import sys; print(sys.prefix)' > results/where\ntrue"
    laptop.write({"job": f"#!/bin/sh\n#SBATCH -o /dev/null\n{body}", "results/old": ""})
    laptop.write({".gitignore": "results/\n.venv/\n"})
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", laptop.project / ".venv"], check=True
    )
    laptop("run", "job")
    (results,) = laptop.pulled()
    assert {x.name: x.read_text() for x in results.iterdir()} == {
        "where": f"{laptop.project}/.venv\n"
    }


def test_an_error_that_the_last_line_hides_is_pointed_out(laptop):
    laptop.write({"job": "#!/bin/sh\n#SBATCH -t 1\npython3 -c 'import no_such'\necho finished"})
    done = laptop.json("run", "job")
    assert (done["state"], done["findings"][0]["code"]) == ("succeeded", "python-package-missing")
    assert "that the job script activates" in done["findings"][0]["fix"]


def test_no_piece_of_a_log_is_lost_when_the_reader_pauses():
    pieces, heard = [b"%d " % number for number in range(200)], []
    log = Mock(read=Mock(side_effect=itertools.chain(pieces, itertools.repeat(b""))))
    shell = Mock(streams={log: 0}, hear=lambda _, __, data: heard.append(data))
    while BatchShell._read_the_logs(shell):
        pass
    assert heard == pieces
