import csv
import shlex
import statistics

import pytest

import ongpu
from ongpu.runs.context import multirun
from ongpu.studies import sweep
from ongpu.studies.table import Columns
from tests.layout import UNTIL_RELEASED

# `a` has the best single run, `b` the best mean, and `c` a better mean of the seeds that survive.
TRAIN = """
    import sys
    name = "".join(sys.argv[1:])
    loss = {"a1": 1, "a2": 9, "b1": 4, "b2": 2, "c1": 1.5, "c2": 0}[name]
    print(f"loss: {loss}\\naccuracy: {loss / 10}")
    open("model", "w").write(name)
    sys.exit(name == "c2")
"""


def column(points, name, kind=float):
    return [kind(point[name]) for point in points]


def test_samples_fill_their_ranges_and_a_seed_repeats_them():
    varied = ["lr=log:1e-5..1e-1", "p=0.1..0.5", "n=2..4", "w=log:1..1000000000", "o=adam,sgd"]
    points = sweep.sampled(varied, 2000, 7)
    rates, shares = column(points, "lr"), column(points, "p")
    assert 1e-5 <= min(rates) < 2e-5 < 0.05 < max(rates) <= 0.1
    assert 7e-4 < statistics.median(rates) < 1.4e-3
    assert 0.1 <= min(shares) < max(shares) <= 0.5
    assert statistics.mean(shares) == pytest.approx(0.3, abs=0.01)
    assert set(column(points, "n", str)) == {"2", "3", "4"}
    assert 1e4 < statistics.median(column(points, "w", int)) < 1e5
    assert set(column(points, "o", str)) == {"adam", "sgd"}
    assert all("." in rate for rate in column(points, "lr", str))
    assert sweep.sampled(varied[::-1], 5, 7) == points[:5] != sweep.sampled(varied, 5, 8)


def test_each_sample_differs_and_gets_every_seed():
    group = sweep.group_of(["seed=1..2", "n=1..5"], Columns(("loss",), ("seed",)), count=5)
    assert sorted(tuple(point.values()) for point in group.points) == [
        (seed, n) for seed in "12" for n in "12345"
    ]


@pytest.mark.parametrize(
    ("varied", "options", "said"),
    [
        ("a=log:1e-5..1e-2", {}, "--samples 20"),
        ("a=1,2", {"seed": 1}, "without --samples"),
        ("a=1,2", {"count": 3}, "only 2 combinations"),
        ("a=log:0..5", {"count": 2}, "above 0"),
        ("a=0..1", {"count": 2}, "0.0..1.0"),
        ("a=0.1..", {"count": 2}, "not a range"),
        ("a=0.1..1e999", {"count": 2}, "not a range"),
        ("a=0.5..0.50", {"count": 2}, "--set a=0.5"),
        ("a=0,0.1..0.5", {"count": 2}, "stands alone"),
        ("a=1,2", {"asked": Columns(("loss",), ("seed",))}, "does not vary"),
        ("a=1,2", {"asked": Columns((), ("a",))}, "add --metric"),
        ("a=1,2", {"asked": Columns(("loss", "max:loss"))}, "twice"),
        ("a=1,2", {"asked": Columns(("loss",), ("a",)), "count": 1}, "nothing to draw"),
    ],
)
def test_what_cannot_be_drawn_or_averaged_is_refused(varied, options, said):
    with pytest.raises(ongpu.Error) as caught:
        sweep.group_of([varied], **{"asked": Columns(), **options})
    assert said in f"{caught.value.findings[0].message} {caught.value.findings[0].fix}"


def test_the_seed_is_said_and_recorded(laptop):
    done = laptop("sweep", "--samples", "2", "--vary", "p=0.1..0.5", "echo", "{p}")
    status = laptop.json("status")
    assert f"--sample-seed {status['sample_seed']} " in done.stderr
    drawn = sweep.sampled(["p=0.1..0.5"], 2, status["sample_seed"])
    assert tuple(run["values"] for run in status["runs"]) == drawn
    assert laptop.refusal("run", "--from", f"{status['id']}:best", "true")["code"] == "no-metric"


def test_means_rank_the_settings_and_choose_the_best_run(laptop, monkeypatch):
    laptop.write({"a.py": TRAIN})
    grid = ("--vary", "m=a,b,c", "--vary", "seed=1..2", "--mean-over", "seed")
    metrics = ("--metric", "loss", "--metric", "accuracy")
    whole = laptop.json("sweep", *grid, *metrics, "a.py", "{m}", "{seed}", status=1)
    run = whole["id"]
    assert [(one["values"], one["metrics"]["loss"]) for one in whole["means"]] == [
        ({"m": "b"}, {"mean": 3, "std": pytest.approx(2**0.5), "count": 2}),
        ({"m": "a"}, {"mean": 5, "std": pytest.approx(32**0.5), "count": 2}),
        ({"m": "c"}, {"mean": 1.5, "std": None, "count": 1}),
    ]
    assert whole["runs"][0]["metric_values"] == {"loss": 2, "accuracy": 0.2}
    assert "3 ± 1.41" in laptop("status").stdout

    def first_row():
        text = (laptop.project / "ongpu-runs" / run / "results.csv").read_text()
        return next(csv.DictReader(text.splitlines()))

    assert (first_row()["loss_mean"], first_row()["accuracy_mean"]) == ("3", "0.3")
    laptop("pull", run, "--metric", "accuracy", "--mean-over", "m")
    assert (first_row()["run"], first_row()["accuracy_count"]) == (f"{run}_2", "3")
    assert "whole sweep" in laptop.refusal("status", f"{run}_0", "--mean-over", "m")["message"]

    best = ("--from", f"{run}:best", "--data", f"m=run:{run}:best/model")
    assert laptop("run", *best, "cat", "model", "m").stdout == "b2b2"
    assert laptop.json("status", f"{run}:best")["id"] == f"{run}_3"
    laptop("pull", f"{run}:best", "--to", "../best")
    assert (laptop.project.parent / "best/model").read_text() == "b2"
    assert "not a sweep" in laptop.refusal("status", f"{run}_3:best")["message"]
    monkeypatch.setenv("ONGPU_HOME", str(laptop.home))
    job = ongpu.Job("true", folder=laptop.project, from_run=f"{run}:best")
    assert ongpu.submit(job).parents == [f"{run}_3"]


def test_the_best_so_far_stays_the_parent_of_a_rerun(laptop):
    script = f"[ {{n}} = 2 ] || {UNTIL_RELEASED}; echo loss: {{n}} | tee model"
    options = ("--vary", "n=2,1", "--metric", "loss", "--gpus", "0")
    run = laptop("sweep", "-d", *options, "sh", "-c", script).stdout.strip()
    laptop("wait", f"{run}_0")
    taking = ("--gpus", "0", "--from", f"{run}:best", "cat", "model")
    assert laptop.refusal("run", "--after", run, *taking)["code"] == "run-is-live"
    done = laptop("run", *taking)
    assert done.stdout == "loss: 2\n" and "yet to end" in done.stderr
    laptop.release(f"{run}_1")
    laptop("wait", run)
    assert laptop("rerun").stdout == "loss: 2\n"
    assert laptop("rerun", "--from", f"{run}:best").stdout == "loss: 1\n"


def test_hydras_multirun_gets_the_sweep_that_replaces_it(laptop):
    laptop.write({"a.py": "import hydra\n", "hydra.py": "", "b.py": ""})

    def fixes(line):
        found = multirun.hint(line.split(), {"a.py": "import hydra"})
        return [shlex.split(one.fix.partition("ongpu ")[2]) for one in found]

    assert fixes("python -m a -m +db/x=p,q w=[1,2]") == [
        ["sweep", "--vary", "db_x=p,q", "python", "-m", "a", "+db/x={db_x}", "w=[1,2]"]
    ]
    assert fixes("python -m a x=1") == fixes("a.py -m hydra/launcher=joblib x=1,2") == []
    for script, is_said in (("a.py", True), ("b.py", False)):
        found = laptop.json("check", script, "--multirun", "lr=1,2")["findings"]
        assert ("one-job" in [one["code"] for one in found]) is is_said
