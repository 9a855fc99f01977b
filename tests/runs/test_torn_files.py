"""A torn file never replaces a good one, nor is it handed on as good."""

import io
import json
import struct
import zipfile

import numpy as np
import pytest

from lab.layout import BETA, POOL
from ongpu.agent import checkpoints
from tests.support import here_and_on, until

GOOD, TABLE = b"G" * 1000, b"id,y\n1,0.5\n2,0.7\n"
# It saves in place, as torch.save does, and is cut off in its second save.
SAVER = """
    import os, signal, sys, time
    if os.environ["ONGPU_ATTEMPT"] == "2":
        sys.exit(print("found", sorted(x for x in os.listdir() if x != "a.py")))
    open("ckpt.pt", "wb").write(b"G" * 1000), open("preds.csv", "w").write("id,y\\n1,0.5\\n2,0.7\\n")
    open("done.pt", "w").write("whole"), os.utime("done.pt", (1e9, 1e9))
    log = open("train.log", "w", 1)
    print("saved", file=log), print("saved")
    while sys.argv[1] != "at-once" and not os.path.exists("../.go"):
        time.sleep(0.1)
    f, g = open("ckpt.pt", "wb", 0), open("preds.csv", "wb", 0)
    f.write(b"T" * 10), g.write(b"id,y\\n1,0."), print("saving")
    if sys.argv[1] == "quota":
        raise OSError(122, "Disk quota exceeded")
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)
"""


def pulled(laptop, run):
    folder = laptop.project / "ongpu-runs" / run
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def cut_in_mid_save(laptop, how):
    laptop.write({"a.py": SAVER})
    run = laptop.detach("a.py", how)
    until(lambda: laptop("logs").stdout)
    laptop("pull")
    laptop.release(run)
    until(lambda: "saving" in laptop("logs").stdout)
    if how == "cancel":
        laptop("cancel", run)
    elif how == "time-limit":
        laptop.ssh(
            f"scontrol update job={laptop.json('status')['scheduler_id']} endtime=now+1seconds"
        )
    laptop("wait", status=None)
    return run


@pytest.mark.parametrize(
    ("where", "how"),
    [
        *(("local", how) for how in ("cancel", "quota", "killed")),
        pytest.param(BETA, "cancel", marks=pytest.mark.lab),
        pytest.param(BETA, "time-limit", marks=[pytest.mark.lab, pytest.mark.heavy]),
    ],
)
def test_the_good_copy_stays_and_the_torn_one_is_not_handed_on(laptop, where, how):
    run = cut_in_mid_save(laptop if where == "local" else laptop.add(where), how)
    assert "half-written" in laptop("pull").stderr
    found = pulled(laptop, run)
    assert (found["ckpt.pt"], found["preds.csv"], found[f"ckpt.{run}.pt"]) == (
        GOOD,
        TABLE,
        b"T" * 10,
    )
    done = laptop("run", "--from", run, "ls")
    assert (done.stdout.split(), "left out" in done.stderr) == (
        ["a.py", "done.pt", "train.log"],
        True,
    )
    named = ("run", "--data", f"c=run:{run}/ckpt.pt", "true")
    assert laptop.refusal(*named)["code"] == "unfinished-output"


@pytest.mark.parametrize("where", here_and_on(BETA, POOL))
def test_a_retry_does_not_get_a_torn_file(laptop, where):
    laptop.add(where) if where != "local" else None
    laptop.write({"a.py": SAVER})
    run = laptop.detach(
        "--retries", "1", "--time", "2m" if where is BETA else "2s", "a.py", "at-once"
    )
    if where is BETA:
        until(lambda: "saving" in laptop("logs").stdout)
        laptop.ssh(f"scontrol requeue {laptop.json('status')['scheduler_id']}")
        until(lambda: laptop.json("status")["state"] == "queued")
        laptop.ssh(f"scontrol update job={laptop.json('status')['scheduler_id']} starttime=now")
    status = laptop.json("wait")
    assert laptop("logs").stdout.splitlines()[-1] == "found ['done.pt', 'train.log']"
    assert [(x["code"], x["evidence"]) for x in status["findings"]] == [
        ("unfinished-output", ["ckpt.pt", "preds.csv"])
    ]
    laptop("pull")
    assert sorted(pulled(laptop, run)) == [
        "attempt-1/ckpt.pt.torn",
        "attempt-1/preds.csv.torn",
        "done.pt",
        "train.log",
    ]


def test_an_attempt_that_starts_afresh_overwrites_nothing(laptop):
    script = "echo $ONGPU_ATTEMPT | tee best.pt >> history.csv; [ $ONGPU_ATTEMPT = 2 ] || { touch once; sleep 99; }"
    run = laptop.json("run", "--retries", "1", "--time", "1s", "sh", "-c", script)["id"]
    assert pulled(laptop, run) == {
        "best.pt": b"2\n",
        "attempt-1/best.pt": b"1\n",
        "history.csv": b"1\n2\n",
        "once": b"",
    }


def test_the_pull_of_a_failed_run_destroys_no_earlier_copy(laptop):
    script = "echo good > model; echo up; until [ -e ../.go ]; do sleep 0.1; done; echo diverged > model; exit 1"
    run = laptop.detach("sh", "-c", script)
    until(lambda: laptop("logs").stdout)
    laptop("pull")
    laptop.release(run)
    laptop("wait", status=1)
    laptop("pull")
    assert pulled(laptop, run) == {"model": b"diverged\n", "model.earlier": b"good\n"}


def as_a_zip():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", bytes(5000))
    return data.getvalue()


def as_an_array():
    np.save(data := io.BytesIO(), np.zeros((30, 20), "float32"))
    return data.getvalue()


HEADER = json.dumps({"w": {"dtype": "F32", "shape": [100], "data_offsets": [0, 400]}}).encode()
FORMATS = {
    "model.pt": as_a_zip(),
    "w.npy": as_an_array(),
    "model.safetensors": struct.pack("<Q", len(HEADER)) + HEADER + bytes(400),
    "state.json": json.dumps({"loss": [0.5] * 100}).encode(),
    "state.pkl": b"\x80\x04" + b"K\x01" * 100 + b".",
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_that_shows_its_end(tmp_path, name):
    def verdict(size):
        (tmp_path / name).write_bytes(FORMATS[name][:size])
        return checkpoints.is_whole(str(tmp_path / name), name)

    assert verdict(None) is not False
    assert [verdict(size) for size in (0, 150, len(FORMATS[name]) - 30)] == [False] * 3


def test_a_checkpoint_folder_goes_as_a_whole():
    names = [
        "out/checkpoint-5/a",
        "out/checkpoint-5/b",
        "out/checkpoint-4/a",
        "epoch10_lr3/a",
        "epoch10_lr3/b",
    ]
    torn = ["out/checkpoint-5/a", "epoch10_lr3/a"]
    assert checkpoints.with_their_folders(torn, names) == ["epoch10_lr3/a", *names[:2]]
