import csv

import pytest

from lab.layout import BETA
from ongpu.model.job import Request
from ongpu.model.status import Status
from ongpu.studies import speedup
from tests.support import until


def ran(gpus, seconds, state="succeeded"):
    return Status(
        id="",
        site="",
        state=state,
        elapsed_s=seconds,
        request=Request(gpus),
        values={"gpus": str(gpus)},
    )


def test_the_table_and_the_size_worth_asking_for():
    times = {0: [7200], 1: [3500, 3600, 9000], 2: [2000], 4: [1500]}
    runs = [ran(size, one) for size, taken in times.items() for one in taken]
    rows = speedup.table([*runs, ran(2, 1, "failed"), ran(8, 1, "failed")])
    assert rows == [
        speedup.Row(0, 1, 7200, 7200, 7200, 0.5, None, 0),
        speedup.Row(1, 3, 3600, 3500, 9000, 1, 1, 1),
        speedup.Row(2, 1, 2000, 2000, 2000, 1.8, 0.9, 4000 / 3600),
        speedup.Row(4, 1, 1500, 1500, 1500, 2.4, 0.6, 6000 / 3600),
        speedup.Row(8, 0),
    ]
    steady = speedup.table([ran(size, max(taken[:2])) for size, taken in times.items()] * 2)
    assert (speedup.worth_asking(steady).size, speedup.worth_asking(steady[:2])) == (2, None)


def test_sizes_take_turns_on_one_machine_and_set_up_is_not_counted(laptop, fit_gpus):
    fit_gpus(*["v100"] * 4)
    turn = f"mkdir {laptop.home}/turn && sleep 0.2 && rmdir {laptop.home}/turn"
    script = f"{turn} && echo $CUDA_VISIBLE_DEVICES"
    study = laptop.json("scale", "--gpus", "4,1,2", "--repeat", "2", "sh", "-c", script)
    assert laptop("logs").stdout.split() == ["0", *["0", "0,1", "0,1,2,3"] * 2]
    assert [(row["size"], row["runs"]) for row in study["sizes"]] == [(1, 2), (2, 2), (4, 2)]
    ones = [one["elapsed_s"] for one in study["runs"][1:] if one["request"]["gpus"] == 1]
    assert study["sizes"][0]["time_s"] == pytest.approx(sum(ones) / 2)
    folder = laptop.project / "ongpu-runs" / study["id"]
    rows = list(csv.DictReader((folder / "scale.csv").read_text().splitlines()))
    assert (rows[0]["gpus"], rows[0]["speedup"], len(rows)) == ("1", "1", 3)
    assert (folder / "scale.png").read_bytes().startswith(b"\x89PNG")


def test_a_size_that_cannot_run_stops_all_before_any_starts(laptop, fit_gpus):
    fit_gpus("v100", "v100")
    assert laptop.refusal("scale", "--gpus", "1,2,4", "true")["code"] == "impossible-request"
    assert laptop.refusal("scale", "--gpus", "1,2", "--cpus", "1,2", "true")["code"] == "bad-option"
    assert "cannot be timed" in laptop.refusal("scale", "--cpus", "1,9999", "true")["message"]
    assert "launcher" in laptop.refusal("scale", "--procs", "1,2", "true")["fix"]
    assert laptop.json("ls")["runs"] == []


def test_a_cancelled_size_does_not_let_the_next_one_in(laptop):
    hold = ("sh", "-c", "until [ -e ../.go ]; do sleep 0.1; done")
    study = laptop("scale", "-d", "--cpus", "1,2", "--repeat", "2", *hold).stdout.strip()
    laptop("cancel", f"{study}_1")
    until(lambda: laptop.json("status", f"{study}_2")["detail"] == f"waiting for {study}_0")
    states = [one["state"] for one in laptop.json("status", study)["runs"]]
    assert states == ["running", "cancelled", "queued", "queued", "queued"]


@pytest.mark.lab
@pytest.mark.parametrize("where", ["hosts", BETA, "pool"], ids=["hosts", "slurm", "htcondor"])
def test_over_nodes(laptop, where, request):
    laptop.add(where) if where is BETA else request.getfixturevalue(where)
    study = laptop.json("scale", "--nodes", "1,2", "--repeat", "1", "sh", "-c", "echo $NNODES")
    assert [row["runs"] for row in study["sizes"]] == [1, 1]
    assert sorted(laptop("logs").stdout.splitlines()) == ["1", "1", "[node 0] 2", "[node 1] 2"]
