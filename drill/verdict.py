"""What ongpu says of its runs, against what the witness and the schedulers saw."""

import contextlib
import re
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

from drill import slurm_faults
from drill.ground import Ground, Trial
from drill.trial import piece
from lab import nodes
from lab.shell import LabError, wait_for

OWN_FAILURE = 125
_QUEUE = {"slurm": "squeue -h", "htcondor": "condor_q -allusers -af ClusterId", None: ""}


def violations(
    ground: Ground, trials: Sequence[Trial], may_end: bool, seen: Sequence[dict[str, Any]]
) -> Iterator[str]:
    """`seen` is all that `ls` showed meanwhile."""
    for trial in trials:
        try:
            trial.client.wait(240)
        except subprocess.TimeoutExpired:
            trial.client.kill()
            yield f"{trial.name}: its client hangs: {trial.said[-500:]}"
    listed = {run["name"]: run for run in ground.json("ls")["runs"]}
    ended = {}
    for name in dict.fromkeys(one.submission for one in trials if one.submission in listed):
        try:
            ended[name] = ground.json("wait", listed[name]["id"])
        except subprocess.TimeoutExpired:
            yield f"{name}: lost, since it never ends: {listed[name]}"
    ground.give_the_shell_back()
    yield from _still_held(ground)
    for trial in trials:
        whole = ended.get(trial.submission)
        earlier = [_its_run(trial, one) for one in seen if one["name"] == trial.submission]
        for said in _of_a_trial(ground, trial, whole, may_end, list(filter(None, earlier))):
            what = f"{trial.name} ({trial.payload})"
            yield f"{what}: {said}\n    its client ended with: {trial.said[-400:]!r}"


def _its_run(trial: Trial, submitted: Any) -> Any:
    if submitted and trial.payload == "packed":
        return submitted["runs"] and submitted["runs"][trial.place]
    return submitted


def _still_held(ground: Ground) -> Iterator[str]:
    told: set[str] = set()  # a fault that mending does not end is a violation

    def held() -> str:
        ground.resume_drained()
        queue = nodes.on(ground.nodes[0].name, _QUEUE[ground.scheduler])
        alive = (
            nodes.on(x.name, "pgrep -af 'trial[.]py|supervis[e]' || true") for x in ground.nodes
        )
        taken = [
            x for x in ground.json("gpus", "--on", ground.name)["gpus"] if x["free"] != x["total"]
        ]
        return queue + "".join(alive) + str(taken or "")

    def is_free() -> bool:
        with contextlib.suppress(LabError):
            wait_for("the GPUs", lambda: not held(), 100)
        return not held()

    while not is_free():
        evidence = list(slurm_faults.mend(ground)) if ground.scheduler == "slurm" else []
        if not (news := [one for one in evidence if one not in told]):
            yield f"a GPU is still held: {held()}"
            return
        told.update(news)
        print(*(f"{ground.name}, a fault of Slurm's own: {x}" for x in news), sep="\n", flush=True)


def _of_a_trial(
    ground: Ground, trial: Trial, whole: Any, may_end: bool, earlier: Sequence[dict[str, Any]]
) -> Iterator[str]:
    """`whole` is the last status of its run, or of its sweep."""
    told, status, run = ground.witnessed(trial), trial.client.returncode, _its_run(trial, whole)
    is_packed = trial.payload == "packed"
    if told.count("start") > 1:
        yield "executed twice"
    if "Traceback" in trial.said or "internal-error" in trial.said:
        yield "ongpu crashed"
    is_promised = bool(re.search(r"submitted t\w+-", trial.said))
    is_denied = status == OWN_FAILURE and not is_promised and "ongpu status" not in trial.said
    if run is None:
        if told or is_promised:
            yield "lost: it was submitted, and is not listed"
        return
    if is_denied and told:
        yield "it ran, though its client said that it was not submitted"
    right = ("failed" if trial.status else "succeeded", trial.status)
    is_right = (run["state"], run["exit_code"]) == right
    is_cut_short = run["state"] == "failed" and run["reason"] != "script-error"
    if run["state"] == "cancelled" and not told:
        is_cut_short = _has_slurm_cancelled(ground, run["scheduler_id"] or whole["scheduler_id"])
    if not (is_right and "end" in told) and not (is_cut_short and (may_end or is_denied)):
        yield f"wrong state: {run['state']}, {run['exit_code']}, {run['detail']}; witnessed {told}"
    for one in earlier:
        if one["state"] in ("succeeded", "failed", "cancelled") and one["state"] != run["state"]:
            yield f"wrong state: {one['state']} ({one['detail']}) at first, and then {run['state']}"
    stayed = status >= 0 and status != OWN_FAILURE
    if is_packed:  # a sweep's client shows no logs, and exits with 0 only if all runs succeeded
        agrees, stayed = not stayed or (status == 0) == all(map(_succeeded, whole["runs"])), False
    else:
        agrees = not stayed or (status == trial.status) == is_right
    if not agrees:
        yield f"wrong state: its client exited with {status}"
    logs = ground.ongpu("logs", run["id"])
    for where, word, text, is_whole in (
        ("its stdout", "out", logs.stdout, is_right),
        ("its stderr", "err", logs.stderr, is_right),
        ("the client's stdout", "out", trial.printed.read_text(), is_right and stayed),
        ("the client's stderr", "err", trial.said, is_right and stayed),
    ):
        numbers = [int(x) for x in re.findall(rf"(?m)^{word} (\d+)(?: x{{500}})?\n", text)]
        if numbers != list(range(trial.lines if is_whole else len(numbers))):
            yield f"lines are missing or doubled in {where}: {numbers} of {trial.lines}"
    is_lost = may_end and any(one["code"] == "file-transfer-failed" for one in run["findings"])
    yield from _of_its_output(ground, trial, run["id"], is_right and not is_lost)


def _has_slurm_cancelled(ground: Ground, job: str | None) -> bool:
    if ground.scheduler != "slurm" or not job:
        return False
    log = nodes.on(ground.nodes[0].name, "cat /var/log/slurmctld.log")
    if evidence := slurm_faults.cancelled_as_a_duplicate(log, job):
        print(f"{ground.name}, a fault of Slurm's own: it cancelled job {job}:\n{evidence}")
    return bool(evidence)


def _succeeded(run: Any) -> bool:
    return bool(run["state"] == "succeeded")


def _of_its_output(ground: Ground, trial: Trial, run_id: str, is_whole: bool) -> Iterator[str]:
    said = trial.said + ground.ongpu("pull", run_id).stderr
    sweep = run_id.rpartition("_")[0]
    path = ground.project / "ongpu-runs" / sweep / run_id / "model.bin"
    whole = b"".join(piece(trial.name, n) for n in range(trial.lines))
    if not path.exists():
        yield from [f"its output is missing: {said[-300:]}"] * is_whole
    elif path.read_bytes() != whole and (is_whole or "half-written" not in said):
        yield "its output is torn, and nothing says so"
