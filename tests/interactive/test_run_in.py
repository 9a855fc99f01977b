"""Runs inside the allocation of a shell."""

import json
import os
import signal

import pytest

from lab.layout import ALPHA, BETA, POOL
from tests.interactive.terminals import hold
from tests.support import until, wheel

TRAIN = """
    import os, sys
    print("loss: 0.5", "gpus", os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("HIDDEN"))
    open("result", "w").write("{word}" + open("in").read())
    sys.exit({status})
"""


@pytest.mark.heavy_on(ALPHA)
def test_a_run_like_any_other(site):
    site.write({"train.py": "", "../set": "data"})
    held = hold(site, "--time", "1h", "--secret", "HIDDEN", env={"HIDDEN": "of-the-shell"})
    for word, status in (("first", 3), ("second", 0)):
        site.write({"train.py": TRAIN.format(word=word, status=status)})
        done = site("run", "--in", held, "--data", "in=../set", "train.py", status=status)
        run = site.json("status")
        gpus = site("shell", held, "--", "printenv", "CUDA_VISIBLE_DEVICES", status=None).stdout
        assert done.stdout == f"loss: 0.5 gpus {gpus.strip() if gpus else None} None\n"
        assert (site.project / "ongpu-runs" / run["id"] / "result").read_text() == f"{word}data"
    shell = site.json("status", held)
    assert (run["state"], run["inside"], run["node"]) == ("succeeded", held, shell["node"])
    assert "0.5" in site("plot", "--json", run["id"]).stdout
    site("report", run["id"])
    sleeps = ("run", "-d", "--in", held, "sh", "-c", "echo $$ | tee kept; exec sleep 999")
    one, other = (site(*sleeps).stdout.strip() for _ in range(2))
    until(lambda: site("logs", one).stdout and site("logs", other).stdout)
    assert site("shell", one, "--", "printenv", "ONGPU_RUN_ID").stdout == one + "\n"
    site("cancel", one)
    states = {x["id"]: x["state"] for x in site.json("ls")["runs"]}
    assert [states[x] for x in (one, other, held)] == ["cancelled", "running", "running"]
    site("cancel", held)
    assert site.json("status", other)["state"] == "cancelled"
    for stopped in (one, other):
        site("pull", stopped)
        kept = site.project / "ongpu-runs" / stopped / "kept"
        assert kept.read_text() == site("logs", stopped).stdout
    assert "has ended" in site.refusal("run", "--in", held, "true")["message"]


def test_a_changed_list_is_built_first(laptop, wheels):
    laptop.write({"requirements.txt": "tiny==1.0", "v.py": "import tiny; print(tiny.VERSION)"})
    held = hold(laptop)
    wheel(wheels, "tiny", "2.0")
    laptop.write({"requirements.txt": "tiny==2.0"})
    run = laptop.detach("--in", held, "v.py")
    laptop("wait", run)
    assert laptop("logs", run).stdout == "2.0\n"
    assert laptop("shell", held, "--", "v.py").stdout == "1.0\n"


def test_what_the_shell_lacks_is_refused(laptop, fit_gpus):
    fit_gpus("v100", "v100", "v100")
    held = hold(laptop, "--gpus", "2", "--time", "1h")
    for *asked, fix in (
        ("--gpus", "3", "--gpus 2"),
        ("--gpus", "a100:1", "--gpus 1"),
        ("--gpu-memory", "80G", "--gpu-memory 16G"),
        ("--nodes", "2", "--nodes 1"),
        ("--cpus", "9999", "--cpus"),
        ("--time", "2h", "--time 59m"),
        ("--partition", "other", "leave out --partition"),
    ):
        refusal = laptop.refusal("run", "--in", held, "--force", *asked, "true")
        assert (refusal["code"], refusal["fix"][: len(fix)]) == ("impossible-request", fix)
    laptop.write({"ongpu.toml": "[resources]\ntime = '12h'"})
    assert "this run ends with it" in laptop("run", "--in", held, "true").stderr
    assert (
        "no shell" in laptop.refusal("run", "--in", laptop.json("status")["id"], "true")["message"]
    )
    assert len(laptop.json("ls")["runs"]) == 2


def test_its_gpus_are_dealt_out_and_counted_once(laptop, fit_gpus):
    fit_gpus("v100", "v100", "v100")
    laptop.reaches(other := laptop.detach("sleep", "999"), "running")
    held = hold(laptop, "--gpus", "2")
    says = ("sh", "-c", "echo $CUDA_VISIBLE_DEVICES; sleep 999")
    asked = (("--gpus", "1"), ("--gpus", "1"), (), ("--gpus", "0"))
    runs = [laptop.detach("--in", held, *gpus, *says) for gpus in asked]
    seen = [until(lambda run=run: laptop("logs", run).stdout) for run in runs]
    assert seen == ["1\n", "2\n", "1,2\n", "\n"]
    laptop("cancel", held, other)
    assert [x["runs"] for x in laptop.json("usage")["usage"]] == [2]


def test_it_has_todays_variables_and_job_script(laptop):
    held = hold(laptop, env={"OLD": "1", "WORD": "old"})
    laptop.write({"job.sbatch": "#!/bin/bash\n#SBATCH --time=5\necho [$OLD] $WORD\n"})
    assert laptop("run", "--in", held, "job.sbatch", env={"WORD": "new"}).stdout == "[] new\n"
    laptop.write({"job.sbatch": "#!/bin/bash\n#SBATCH --time=5\nsrun true\n"})
    assert laptop.refusal("run", "--in", held, "job.sbatch")["code"] == "needs-slurm"


def test_rerun_and_after(laptop):
    held = hold(laptop)
    first = laptop.detach("--in", held, "sh", "-c", "sleep 1; echo a > a")
    assert (
        laptop("run", "--in", held, "--after", first, "--from", first, "cat", "a").stdout == "a\n"
    )
    for words, inside in ((("--in", held), held), ((), None)):
        laptop("rerun", first, *words)
        assert laptop.json("status")["inside"] == inside


def test_a_killed_supervisor_leaves_nothing_on_the_gpus(laptop):
    held = hold(laptop)
    run = laptop.detach("--in", held, "sh", "-c", "setsid sleep 999 & echo $PPID $!; wait")
    supervisor, left = map(int, until(lambda: laptop("logs", run).stdout).split())
    os.kill(supervisor, signal.SIGKILL)
    assert laptop.reaches(run, "failed")["reason"] == "node-failure"
    until(lambda: not os.path.exists(f"/proc/{left}"))
    assert laptop("run", "--in", held, "echo", "next").stdout == "next\n"


@pytest.mark.parametrize(
    "cluster",
    [
        "local",
        *(
            pytest.param(x, id=x.name, marks=(pytest.mark.lab, pytest.mark.heavy))
            for x in (BETA, POOL)
        ),
    ],
)
def test_the_end_of_the_shells_job_stops_it_and_keeps_what_it_made(laptop, cluster):
    if cluster != "local":
        laptop.add(cluster)
    held = hold(laptop)
    saves = "trap 'sleep 1; echo saved > last; exit' TERM; echo up; sleep 999 & wait"
    run = laptop.detach("--in", held, "sh", "-c", saves)
    until(lambda: laptop("logs", run).stdout)
    if cluster == "local":
        os.kill(json.loads(laptop.disk.record(held).joinpath("alive.lock").read_text())["pid"], 15)
    else:
        job = laptop.json("status", held)["scheduler_id"]
        laptop.ssh(f"scancel {job}; condor_rm {job}")
    failed = laptop.reaches(run, "failed")
    assert f"its shell {held} ends" in failed["detail"]
    laptop.reaches(held, "failed", "cancelled")
    keeper = held if f"pull {held}" in failed["findings"][0]["fix"] else run
    laptop("pull", keeper)
    assert [x.read_text() for x in laptop.project.glob(f"ongpu-runs/**/{run}/last")] == ["saved\n"]


@pytest.mark.lab
@pytest.mark.heavy
def test_a_spooled_run_gets_new_packages_and_the_sites_files_as_they_are(laptop):
    pool = laptop.add(POOL)
    path = f"{pool.site_root}-set"
    pool.write({"v.py": "import six; print(six.__version__, open('in').read().strip())"})
    pool.write({"requirements.txt": "six==1.16.0"})
    pool.ssh(f"echo old > {path}")
    held = hold(pool, "--data", f"in=site:{path}")
    pool.ssh(f"echo new > {path}")
    for version in ("1.16.0", "1.17.0", "1.17.0"):
        pool.write({"requirements.txt": f"six=={version}"})
        done = pool("run", "--in", held, "--data", f"in=site:{path}", "v.py")
        assert done.stdout == f"{version} new\n"
    assert pool("shell", held, "--", "v.py").stdout == "1.16.0 old\n"
