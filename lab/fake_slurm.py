"""An imitation of Slurm's programs on this machine, which needs no root and starts a job at once.

It knows one partition with one node and no GPU, and no arrays, dependencies or steps. A job's
time is up when `scontrol update` gives it an end time. It imports nothing of ours.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

NODE = os.uname().nodename
_SHOWN = {
    "config": "ClusterName = fake\nSLURM_VERSION = 24.11.0\n",
    "partition": "PartitionName=main Default=YES MaxTime=1-00:00:00 State=UP TotalNodes=1\n",
    "node": f"NodeName={NODE} CPUTot=2\n",
}


def install(folder: Path) -> None:
    """Put the programs in that folder, for the PATH. Their jobs are kept there too."""
    folder.mkdir(parents=True)
    for name in ("sbatch", "squeue", "scancel", "scontrol", "sinfo", "sacct"):
        words = shlex.join([sys.executable, "-IS", __file__, str(folder), name])
        (folder / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (folder / name).chmod(0o755)


def _options(script: str) -> dict[str, str]:
    lines = [line for line in Path(script).read_text().splitlines() if line.startswith("#SBATCH")]
    words = (word.partition("=") for line in lines for word in shlex.split(line)[1:])
    return {name: value for name, _, value in words}


def _note(job: Path, name: str, state: str) -> None:
    (job / "next").write_text(json.dumps({"name": name, "state": state}))
    (job / "next").replace(job / "state")


def _jobs(folder: Path) -> dict[Path, dict[str, str]]:
    return {path.parent: json.loads(path.read_text()) for path in folder.glob("[0-9]*/state")}


def sbatch(folder: Path, words: list[str]) -> None:
    if "--test-only" in words:
        print(f"sbatch: Job 1 to start at {int(time.time())} using 1 processors", file=sys.stderr)
        return
    job, options = folder / str(time.time_ns() // 1000), _options(words[-1])
    job.mkdir()
    _note(job, options["--job-name"], "RUNNING")
    own = [sys.executable, "-IS", __file__, str(folder), "run", job.name, words[-1]]
    with open(Path(options["--chdir"], options["--output"]), "ab") as log:
        runner = subprocess.Popen(
            own, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    print(job.name)
    if "--wait" in words:
        sys.exit(runner.wait())


def run(folder: Path, words: list[str]) -> None:
    job, options = folder / words[0], _options(words[1])
    env = {**os.environ, "SLURM_JOB_ID": job.name, "SLURMD_NODENAME": NODE}
    script = subprocess.Popen([words[1]], cwd=options["--chdir"], env=env, start_new_session=True)
    stopped = None
    while script.poll() is None:
        if not stopped and ((job / "cancel").exists() or (job / "timeout").exists()):
            stopped = "CANCELLED" if (job / "cancel").exists() else "TIMEOUT"
            why = " DUE TO TIME LIMIT" if stopped == "TIMEOUT" else ""
            said = f"slurmstepd: error: *** JOB {job.name} ON {NODE} CANCELLED AT now{why} ***"
            print(said, flush=True)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGTERM)
        time.sleep(0.02)
    ended = {0: "COMPLETED", -signal.SIGKILL: "NODE_FAIL"}.get(script.returncode, "FAILED")
    _note(job, options["--job-name"], stopped or ended)
    sys.exit(script.returncode)


def squeue(folder: Path, words: list[str]) -> None:
    if "--states=all" in words:
        for job, about in _jobs(folder).items():
            print(f"{job.name}|{about['state']}|N/A|None|{about['name']}||")


def scancel(folder: Path, words: list[str]) -> None:
    for job, about in _jobs(folder).items():
        if f"--name={about['name']}" in words:
            (job / "cancel").touch()


def scontrol(folder: Path, words: list[str]) -> None:
    if words[0] == "update" and words[2].startswith("endtime="):
        time.sleep(1)
        (folder / words[1].removeprefix("job=") / "timeout").touch()
    print(_SHOWN.get(words[-1], ""), end="")


def sinfo(folder: Path, words: list[str]) -> None:
    print(f"{NODE}|main|2|4000|(null)|gpu:0|idle|(null)|")


def sacct(folder: Path, words: list[str]) -> None:
    sys.exit("Slurm accounting storage is disabled")


if __name__ == "__main__":
    programs = (sbatch, run, squeue, scancel, scontrol, sinfo, sacct)
    {one.__name__: one for one in programs}[sys.argv[2]](Path(sys.argv[1]), sys.argv[3:])
