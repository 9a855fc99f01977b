"""A torn file never replaces a good one, nor is it handed on as good."""

import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest

from lab.layout import BETA, POOL
from ongpu.agent.workspace import checkpoints
from tests.layout import GATE, UNTIL_RELEASED
from tests.support import here_and_on, start_soon, until

GOOD, TABLE = b"G" * 1000, b"id,y\n1,0.5\n2,0.7\n"
# It saves in place, as torch.save does, and is cut off in its second save.
SAVER = f"""
    import os, signal, sys, time
    if os.environ["ONGPU_ATTEMPT"] == "2":
        sys.exit(print("found", sorted(x for x in os.listdir() if x != "a.py")))
    open("ckpt.pt", "wb").write(b"G" * 1000), open("preds.csv", "w").write("id,y\\n1,0.5\\n2,0.7\\n")
    open("done.pt", "w").write("whole"), os.utime("done.pt", (1e9, 1e9))
    log = open("train.log", "w", 1)
    print("saved", file=log), print("saved")
    while sys.argv[1] != "at-once" and not os.path.exists("{GATE}"):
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
        start_soon(laptop, laptop.json("status")["scheduler_id"])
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


def test_a_save_that_stalls_just_after_two_quick_lines_is_seen(laptop):
    script = """
        import os, time
        costly_to_look_at = [os.dup(0) for _ in range(900)]
        for _ in range(6):  # which uses up what may be spent on looks that no line calls for
            time.sleep(0.3), print("step")
        time.sleep(0.05)
        file = open("ckpt.bin", "wb", 0)
        file.write(b"T"), print("saving"), time.sleep(2.5), os.kill(os.getpid(), 9)
    """
    laptop.write({"a.py": script})
    assert "half-written\n    | ckpt.bin\n" in laptop("run", "a.py", status=137).stderr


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
    script = f"echo good > model; echo up; {UNTIL_RELEASED}; echo diverged > model; exit 1"
    run = laptop.detach("sh", "-c", script)
    until(lambda: laptop("logs").stdout)
    laptop("pull")
    laptop.release(run)
    laptop("wait", status=1)
    laptop("pull")
    assert pulled(laptop, run) == {"model": b"diverged\n", "model.earlier": b"good\n"}


def test_a_pipe_that_hides_a_death_hands_on_nothing_torn(laptop):
    laptop.write({"whole": FORMATS["model.pt"] * 3})
    save = "head -c $1 whole > a.pt; tail -c $1 whole | tr P Q > b.bin"
    wait = f"echo up; {UNTIL_RELEASED}"
    run = laptop.detach("sh", "-c", f"s() {{ {save}; }}; s 99999; {wait}; (s 999; false) | cat")
    until(lambda: laptop("logs").stdout)
    laptop("pull")
    good = pulled(laptop, run)
    laptop.release(run)
    laptop("wait")
    assert "half-written" in laptop("pull").stderr
    found = pulled(laptop, run)
    assert (found["a.pt"], found["b.earlier.bin"]) == (good["a.pt"], good["b.bin"])
    assert "a.pt" not in laptop("run", "--from", run, "ls").stdout


@pytest.mark.parametrize(("handler", "found"), [("sys.exit(0)", []), ("None", ["w.bin"])])
def test_a_handler_either_cuts_the_save_short_or_lets_it_finish(laptop, handler, found):
    script = f"""
        import os, signal, sys, time
        if os.environ["ONGPU_ATTEMPT"] == "2":
            sys.exit(print(sorted(os.listdir("out"))))
        os.mkdir("out")
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append({handler}))
        with open("out/w.bin", "wb") as file, open("out/stdout", "w"), open("out/h.json", "w", 1) as h:
            h.write('{{"a": 1}}\\n{{"a": 2}}\\n')
            while len(told) < 20:
                file.write(bytes(5000)), time.sleep(0.05), told.extend(told[:1])
    """
    laptop.write({"a.py": script})
    done = laptop("run", "--retries", "1", "--time", "1s", "a.py")
    assert done.stdout == f"{['h.json', 'stdout', *found]}\n"


@pytest.mark.parametrize(
    ("name", "content", "is_torn"),
    [
        ("a.json", b'{"i": 0}\n{"i": 1}', False),
        ("a.json", b'{"i": 0},\n{"i": 1},\n', False),
        ("a.json", b"{'lr': 0.1}", False),
        ("a.json", b"", False),
        ("a.json", b'{"i": 0}\n{"i": ', True),
        ("a.json", b'{"a": [1], "b": "x]', True),
        ("a.pt", pickle.dumps(list(range(99)), 2)[:-9], True),
        ("a.pt", pickle.dumps(0x1950A86A20F9469CFC6C, 2) + bytes(9), False),  # torch before 1.6
    ],
)
def test_what_only_looks_torn(tmp_path, name, content, is_torn):
    (tmp_path / name).write_bytes(content)
    assert (checkpoints.is_whole(str(tmp_path / name), name) is False) == is_torn


@pytest.mark.parametrize("written", range(4))
def test_a_torch_file_that_was_closed_before_its_last_tensor(tmp_path, written):
    class Saver(pickle.Pickler):  # as torch.save's
        def persistent_id(self, one):
            return ("storage", float, str(int(one)), "cuda:0", 300) if type(one) is float else None

    Saver(pickled := io.BytesIO(), 2).dump({"w": [0.0, 1.0, 2.0], "3": "3"})
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickled.getvalue())
        for number in range(written):
            archive.writestr(f"a/data/{number}", bytes(1200))
    assert checkpoints.is_whole(str(tmp_path / "a.pt"), "a.pt") == (written == 3)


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
    assert [verdict(size) for size in (150, -30)] == [False] * 2
    assert name.endswith(".json") or verdict(0) is False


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
