import csv
import json
import os
import re

import pytest

from lab.layout import BETA, H1, POOL, TOWER
from ongpu import Error
from ongpu.studies import sweep
from tests.layout import UNTIL_RELEASED
from tests.support import here_and_on, until

lab = pytest.mark.lab
TRAIN = """
    import json, os, sys
    rate, seed = float(sys.argv[1]), int(sys.argv[2])
    print(f"epoch 1 loss: 9\\nepoch 2 loss: {rate + seed} val_loss: 5")
    if (rate, seed) == (0.1, 2) and "MENDED" not in os.environ:
        sys.exit(3)
    json.dump({"test": {"accuracy": rate * seed}}, open("metrics.json", "w"))
"""
GRID = ("--vary", "lr=0.1,0.01", "--vary", "seed=1..2")
HOLD = ("sh", "-c", "echo {n}; " + UNTIL_RELEASED)


@pytest.fixture(params=here_and_on(H1, BETA, TOWER, POOL))
def site(request, laptop):
    return laptop if request.param == "local" else laptop.add(request.param)


def states(laptop, run):
    return [one["state"] for one in laptop.json("status", run)["runs"]]


def leaves_the_queue_empty(site):
    if site.cluster:
        until(lambda: not site.ssh("squeue -h --me 2>/dev/null; condor_q -af ClusterId").strip())


def test_one_id_follows_sorts_pulls_reruns_and_cleans_them(site):
    site.write({"a.py": TRAIN})
    whole = site.json("sweep", *GRID, "--metric", "loss", "a.py", "{lr}", "{seed}", status=3)
    run = whole["id"]
    assert [(one["id"][len(run) :], one["metric"], one["state"]) for one in whole["runs"]] == [
        ("_2", 1.01, "succeeded"),
        ("_0", 1.1, "succeeded"),
        ("_3", 2.01, "succeeded"),
        ("_1", 2.1, "failed"),
    ]
    folder = site.project / "ongpu-runs" / run
    assert json.loads((folder / f"{run}_3/metrics.json").read_text()) == {
        "test": {"accuracy": 0.02}
    }
    rows = list(csv.reader((folder / "results.csv").read_text().splitlines()))
    assert [row[1:5] for row in rows[:2]] == [
        ["lr", "seed", "loss", "state"],
        ["0.01", "1", "1.01", "succeeded"],
    ]
    best = site.json("status", run, "--metric", "test.accuracy")["runs"][0]
    assert (best["values"], best["metric"]) == ({"lr": "0.1", "seed": "1"}, 0.1)
    assert "loss: 2.1 " in site("logs", f"{run}_1").stdout
    again = site.json("rerun", run, "--failed", "-e", "MENDED=1")
    assert [one["values"] for one in again["runs"]] == [{"lr": "0.1", "seed": "2"}]
    assert "loss: 2.01 " in site("rerun", f"{run}_3").stdout
    assert len(site.json("ls")["runs"]) == 3
    with site.disk.emptied("record"):
        site("clean", "--all")


def test_max_parallel_holds_and_one_or_all_can_be_cancelled(site):
    options = ("-d", "--gpus", "0", "--vary", "n=1..5", "--max-parallel", "2")
    run = site("sweep", *options, *HOLD).stdout.strip()
    until(lambda: states(site, run) == ["running"] * 2 + ["queued"] * 3)
    site("cancel", f"{run}_2", f"{run}_0")
    until(lambda: states(site, run) == ["cancelled", "running"] * 2 + ["queued"])
    site("cancel", run)
    assert site.json("wait", run, status=143)["detail"] == "5 cancelled"
    leaves_the_queue_empty(site)
    assert site("logs", run).stdout.split() == ["1", "2", "4"]
    for number in (0, 1, 3) if site.cluster in (POOL, TOWER) else ():
        events = (site.disk.record(f"{run}_{number}") / "events.log").read_text()
        assert set(re.findall(r"(?m)^\d+ \(\d+\.(\d+)\.", events)) == {f"{number:03}"}


def test_max_parallel_goes_with_after(site):
    good = site.detach("--gpus", "0", "sh", "-c", UNTIL_RELEASED)
    bad = site.detach("--gpus", "0", "--after", good, "false")
    options = ("-d", "--gpus", "0", "--vary", "n=1..3", "--max-parallel", "2")
    follows, never = (
        site("sweep", *options, "--after", one, "echo", "{n}").stdout.strip() for one in (good, bad)
    )
    site.reaches(good, "running")
    assert states(site, follows) == ["queued"] * 3
    site.release(good)
    until(lambda: states(site, follows) == ["succeeded"] * 3, 120)
    until(lambda: states(site, never) == ["cancelled"] * 3)
    assert (site("logs", follows).stdout.split(), site("logs", never).stdout) == (
        ["1", "2", "3"],
        "",
    )
    leaves_the_queue_empty(site)


@lab
@pytest.mark.heavy
def test_after_waits_for_a_sweep_whose_later_jobs_htcondor_has_not_made(pool):
    options = ("-d", "--gpus", "0", "--vary", "n=1..2", "--max-parallel", "1")
    good, removed = (pool("sweep", *options, *HOLD).stdout.strip() for _ in range(2))
    follows, never = (pool.detach("--gpus", "0", "--after", x, "true") for x in (good, removed))
    job = pool.reaches(f"{removed}_0", "running")["scheduler_id"]
    pool.ssh(f"condor_rm {job}")
    pool.reaches(never, "cancelled")  # with nobody having looked at the sweep since
    for number in range(2):
        pool.reaches(f"{good}_{number}", "running")
        assert pool.json("status", follows)["state"] == "queued"
        pool.release(f"{good}_{number}")
    pool.reaches(follows, "succeeded")


def test_runs_that_end_together_make_room_for_as_many(laptop):
    options = ("-d", "--gpus", "0", "--vary", "n=1..7", "--max-parallel", "3")
    run = laptop("sweep", *options, *HOLD).stdout.strip()
    until(lambda: states(laptop, run)[:3] == ["running"] * 3)
    for number in range(3):
        laptop.release(f"{run}_{number}")
    until(lambda: states(laptop, run) == ["succeeded"] * 3 + ["running"] * 3 + ["queued"])
    laptop("cancel", run)


@lab
def test_a_thousand_runs_take_two_calls_of_sbatch_where_an_array_has_600(beta):
    beta.fault("sbatch", 'echo "$*" >> ~/.lab/asked; exec /usr/bin/sbatch --hold "$@"')
    run = beta("sweep", "-d", "--vary", "a=1..40", "--vary", "b=1..25", "echo", "{a}", "{b}")
    run, asked = run.stdout.strip(), (beta.site_home / ".lab/asked").read_text().splitlines()
    assert len([line for line in asked if "--test-only" not in line]) == 2
    assert states(beta, run) == ["queued"] * 1000
    for number, said in ((599, "24 25\n"), (600, "25 1\n"), (999, "40 25\n")):
        beta.ssh(f"scontrol release {beta.json('status', f'{run}_{number}')['scheduler_id']}")
        assert beta("logs", "-f", f"{run}_{number}").stdout == said
    beta("cancel", run)
    assert beta.json("status", run)["detail"] == "997 cancelled, 3 succeeded"
    assert beta.ssh("squeue -h --me") == ""


@lab
def test_a_limit_on_queued_jobs_is_named(alpha):
    refusal = alpha.refusal("sweep", "--qos", "long", "--vary", "n=1..401", "echo", "{n}")
    assert refusal["message"] == "QOS long allows 400 queued jobs; the sweep has 401"
    script = alpha("sweep", "--dry-run", "--vary", "n=1..1000", "--max-parallel=8", "echo", "{n}")
    assert "#SBATCH --array=0-999%8\n" in script.stdout


def test_values_stay_text(laptop):
    values = ["=1+1", "$(touch x) 'é\"", "{b}", "[64,64]", "-1"]
    laptop.env["TOKEN"] = "s3cret"
    words = ("sh", "-c", 'echo "$0 $TOKEN"', "{a}")
    run = laptop.json("sweep", "--secret", "TOKEN", "--vary", f"a={','.join(values)}", *words)["id"]
    assert laptop("logs").stdout.splitlines() == [f"{value} s3cret" for value in values]
    text = (laptop.project / "ongpu-runs" / run / "results.csv").read_text()
    assert [row[1] for row in csv.reader(text.splitlines())] == ["a", "'=1+1", *values[1:]]
    assert laptop.disk.holding("s3cret") == laptop.disk.find("record", "stdout")
    refusal = laptop.refusal("sweep", "--vary", "rl=1,2", "echo", "{lr}")
    assert (refusal["message"][:10], refusal["fix"]) == ("--vary rl:", "use one of: lr")


def test_runs_on_one_machine_share_its_cpus(laptop):
    laptop.env.pop("OMP_NUM_THREADS", None)
    count = os.cpu_count()
    run = laptop.json(
        "sweep", "--vary", f"n=1..{count}", "sh", "-c", "echo $OMP_NUM_THREADS", "{n}"
    )
    assert laptop("logs").stdout.split() == ["1"] * count
    both = ("--after", run["id"], "--from", run["id"])
    assert "has many runs" in laptop.refusal("run", *both, "true")["message"]


@lab
@pytest.mark.heavy
def test_an_array_s_last_task_is_retried_and_waited_for_alone(beta):
    script = "echo {n}.$ONGPU_ATTEMPT; [ {n}$ONGPU_ATTEMPT = 22 ] || sleep 999"
    options = ("-d", "--gpus", "0", "--vary", "n=1..2", "--retries", "1")
    run = beta("sweep", *options, "sh", "-c", script).stdout.strip()
    until(lambda: beta("logs", run).stdout.split() == ["1.1", "2.1"])
    follows = beta.detach("--after", f"{run}_1", "true")
    beta.ssh(
        f"scontrol update job={beta.json('status', f'{run}_1')['scheduler_id']} endtime=now+1seconds"
    )
    beta("wait", follows)
    assert beta("logs", run).stdout.split() == ["1.1", "2.1", "2.2"]
    assert states(beta, run) == ["running", "succeeded"]


def test_the_grid():
    assert [one["n"] for one in sweep.grid([r"n=3..1, 08..10,a\,b,../x"])] == [
        *("3", "2", "1", "08", "09", "10", "a,b", "../x")
    ]


@pytest.mark.parametrize(
    "text",
    ["n", "n=", "n=1,,2", "n=1,1", "n=0.1..0.5", "n=1..99999999999", "n=[1,2", "gpus=1,2", "=1"],
)
def test_a_bad_grid(text):
    with pytest.raises(Error) as refusal:
        sweep.grid([text])
    assert refusal.value.findings[0].fix
