"""What ongpu costs the job."""

import json
import os
import statistics
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.harness import (
    FAR,
    ONGPU,
    add_site,
    compare,
    far,
    held,
    interleaved,
    laptop,
    run,
    spread,
    with_memory,
    workstation,
)
from lab.layout import H1
from ongpu.agent.workspace.work_folder import WORK

# A perceptron in plain Python: all CPU, with a line for each hundredth of a second or so.
# It changes between two cores 20 times a second, at the same instants as its twin.
TRAIN = """
import os, random, signal, sys, time
cores = sys.argv[1:]
def change(*_):
    os.sched_setaffinity(0, [int(cores[round(time.time() * 20) % 2])])
signal.signal(signal.SIGALRM, change)
signal.setitimer(signal.ITIMER_REAL, 0.05 - time.time() % 0.05, 0.05)
random.seed(0)
rows = [[random.gauss(0, 1) for _ in range(100)] for _ in range(1000)]
weights = [0.0] * 100
for epoch in range(1000):
    for row in rows:
        error = (row[0] > 0) - (sum(w * x for w, x in zip(weights, row)) > 0)
        if error:
            weights = [w + error * x for w, x in zip(weights, row)]
    print("epoch", epoch, flush=True)
signal.setitimer(signal.ITIMER_REAL, 0)
"""
PRINT = """
import sys, time
began, block = time.monotonic(), (b"step 1234567 loss 0.123456 " * 4)[:99] + b"\\n"
for _ in range(int(sys.argv[1]) * 100):
    sys.stdout.buffer.write(block * 100)
    time.sleep(0.0001)
sys.stdout.flush()
open("seconds", "w").write(str(time.monotonic() - began))
"""
TIMED = "began=$(date +%s%N); python3 train.py $1 $2; echo $(($(date +%s%N) - began))"


def training() -> None:
    """From the interpreter's start to its end, with a GPU sampled and a client following.

    A machine's speed drifts by more than 1%, and so does one core's against another's. So the two
    start together, and keep swapping cores. The supervisor and the client take from either core.
    `supervisor` measures its share.
    """
    cores, ratios = sorted(os.sched_getaffinity(0))[:2], []
    with workstation(1) as (folder, there), ThreadPoolExecutor(2) as threads:

        def seconds(core: int, launcher: Sequence[str], script: str) -> float:
            order = sorted(cores, key=lambda one: one != core)
            return int(there(*launcher, "sh", "-c", script, "sh", *order).split()[-1]) / 1e9

        (folder / "project/train.py").write_text(TRAIN)
        os.mkfifo(gate := folder / "gate")
        bare = f"cat {gate}; ({TIMED}) > {folder}/log; tail -1 {folder}/log"
        scripts = (bare, f": > {gate}; {TIMED}")
        for _ in range(int(os.environ.get("ROUNDS", 60)) + 1):
            cores.reverse()
            theirs, ours = threads.map(seconds, cores, ((), (ONGPU, "run")), scripts)
            ratios.append(ours / theirs)
    verdict = held("a training run", statistics.median(ratios[1:]), 1.01)
    print(f"A training run of {theirs:.0f} s takes {spread(ratios[1:], '× bare', 4)}, {verdict}")


def long_log() -> None:
    def took(run_id: str) -> float:
        assert json.loads(run(ONGPU, "wait", "--json", run_id))["state"] == "succeeded"
        seconds = float((far(H1) / f"root/workspaces/{run_id}/{WORK}/seconds").read_text())
        run(ONGPU, "clean", "--yes", run_id)
        return seconds

    def start(megabytes: int) -> str:
        return run(ONGPU, "run", "-d", "print.py", megabytes).strip()

    def followed(megabytes: int) -> float:
        run_id = start(megabytes)
        peaks[megabytes] = with_memory(ONGPU, "logs", "-f", run_id)[1]
        return took(run_id)

    def tailed() -> float:
        run_id = start(1000)
        words = ["ssh", H1.name, f"tail -c +1 -F {FAR}/root/runs/{run_id}/stdout"]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen(words, **quiet):
            seconds = took(run_id)
            run("ssh", H1.name, "pkill -u plain -x tail")
        return seconds

    def stuck() -> float:
        run_id = start(1000)
        words = [ONGPU, "logs", "-f", run_id]
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL):
            return took(run_id)

    peaks: dict[int, float] = {}
    with laptop(H1):
        add_site(H1.name)
        Path("print.py").write_text(PRINT)
        followed(20)
        contenders = {
            "nobody follows": lambda: took(start(1000)),
            "followed": lambda: followed(1000),
            "its follower reads nothing": stuck,
            "followed by `ssh tail -F`": tailed,
        }
        results = interleaved(contenders, 3)
    compare("A job that prints 1 GB", results, **dict.fromkeys(list(contenders)[1:3], 1.05))
    verdict = held("memory while following", peaks[1000] / peaks[20], 1.1)
    print(f"  the follower's peak: {peaks[1000]:.0f} MB, and {peaks[20]:.0f} for 20 MB; {verdict}")
