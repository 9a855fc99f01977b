"""Each fault starts its runs, does its harm, and mends what it broke."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator

from drill.ground import Ground, Trial
from lab import control, nodes
from lab.shell import wait_for

EACH = 6  # runs
_SUBMITS = {"slurm": "sbatch", "htcondor": "condor_submit"}
_TIMED_OUT = {
    "slurm": "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation",
    "htcondor": "ERROR: Failed to commit job submission into the queue.",
}
_STOP_AND_START = {
    "slurm": ("pkill -{} -x slurmctld; while pgrep -x slurmctld; do sleep 0.1; done", "slurmctld"),
    "htcondor": (
        "pkill -{} -x 'condor_(master|schedd|shadow)'; sleep 1; pkill -9 ^condor_",
        "condor_master",
    ),
    None: ("pkill -{} ^sshd", "/usr/sbin/sshd -E /var/log/sshd.log"),
}
_USE_UP_IDS = "for n in $(seq 30); do runuser -u plain -- sbatch --test-only --wrap : || :; done"


def _some(ground: Ground, count: int, seconds: float = 3) -> list[Trial]:
    """Some are still being submitted when this returns."""
    trials = []
    for _ in range(count):
        trials.append(ground.start(seconds=seconds))
        time.sleep(ground.draw.uniform(0, 0.8))
    return trials


def _await(trial: Trial, word: str) -> None:
    wait_for(word, lambda: word in trial.said or trial.client.poll() is not None, pause=0.005)


def _under_way(ground: Ground) -> None:
    trials = _some(ground, 3, seconds=8)
    wait_for("a run to start", lambda: any(map(ground.witnessed, trials)))
    _some(ground, 1)


def killed(ground: Ground) -> None:
    for _ in range(EACH - 2):
        ground.start(killed_at_step=ground.draw.randrange(ground.draw.choice((12, 60))))
        time.sleep(0.3)
    for _ in range(2):
        client = ground.start().client
        time.sleep(ground.draw.uniform(0.2, 2))
        client.kill()


def cut(ground: Ground) -> None:
    for _ in range(EACH):
        _await(
            ground.start(), ground.draw.choice(("asking", "sending", "submitted", "err 0", "err 3"))
        )
        for link in ground.links:
            link.cut()


def _stalled(ground: Ground, seconds: float) -> None:
    _under_way(ground)
    for link in ground.links:
        link.flows.clear()
    _some(ground, 2)
    time.sleep(seconds)
    for link in ground.links:
        link.flows.set()


def stalled(ground: Ground) -> None:
    _stalled(ground, 8)


def stalled_until_ssh_gives_up(ground: Ground) -> None:
    _stalled(ground, 80)


@contextlib.contextmanager
def _instead_of_submitting(ground: Ground, lines: str) -> Iterator[None]:
    program = _SUBMITS[str(ground.scheduler)]
    path = ground.clusters[0].shared / "home/plain/.lab" / program
    real = f'/usr/bin/{program} "$@"'
    path.write_text(f'#!/bin/sh\n[ "$1" = --test-only ] && exec {real}\n{lines.format(real)}\n')
    path.chmod(0o755)
    try:
        yield
    finally:
        path.unlink()


def _submit_all(ground: Ground, count: int) -> None:
    for trial in _some(ground, count):
        _await(trial, "submitted")


def falsely_refused(ground: Ground) -> None:
    """The job is queued at once, or only after the client has looked for it."""
    failure = f"echo '{_TIMED_OUT[str(ground.scheduler)]}' >&2; exit 1"
    for way in ("{} >/dev/null", "(sleep 2; {}) >/dev/null 2>&1 & true"):
        with _instead_of_submitting(ground, f"{way}; {failure}"):
            _submit_all(ground, EACH // 2)
    time.sleep(3)


def queued_twice(ground: Ground) -> None:
    """As by a site's wrapper that tries again."""
    with _instead_of_submitting(ground, "{0} >/dev/null; exec {0}"):
        _submit_all(ground, EACH)


def _scheduler_gone(ground: Ground, seconds: float) -> None:
    """On bare hosts, their sshd."""
    stop, start = _STOP_AND_START[ground.scheduler]
    _under_way(ground)
    for cluster in ground.clusters:
        nodes.on(cluster.login.name, stop.format(ground.draw.choice(("KILL", "TERM"))) + " || true")
    _some(ground, 2)
    time.sleep(seconds)
    for cluster in ground.clusters:
        nodes.on(cluster.login.name, start)
    ground.await_recovery()
    if ground.scheduler == "slurm":  # or the ids that it reuses would harm the next fault's runs
        nodes.on(ground.nodes[0].name, _USE_UP_IDS)


def scheduler_away(ground: Ground) -> None:
    _scheduler_gone(ground, 30)


def scheduler_restarted(ground: Ground) -> None:
    _scheduler_gone(ground, 0)


def node_crashed(ground: Ground) -> None:
    _under_way(ground)
    busy = [
        x
        for x in ground.nodes
        if any((x.files / "witness" / t.name).exists() for t in ground.trials[-4:])
    ]
    node = ground.draw.choice(busy)
    nodes.stop(node.name)
    _some(ground, 2)
    time.sleep(ground.draw.choice((1, 25)))
    control.boot(node.name)
    ground.await_recovery()


def disk_full(ground: Ground) -> None:
    _under_way(ground)
    fillers = [cluster.shared / "scratch/small/filler" for cluster in ground.clusters]
    try:
        for path in fillers:
            with path.open("wb", 0) as file, contextlib.suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(path).free - (1 << 20))
                file.seek(0, os.SEEK_END)
                while file.write(bytes(4096)):
                    pass
        _some(ground, 2)
        time.sleep(ground.draw.uniform(5, 15))
    finally:
        for path in fillers:
            path.unlink(missing_ok=True)


def crowd(ground: Ground) -> None:
    """More than the ten that one login carries."""
    for _ in range(14):
        ground.start(seconds=1)


FAULTS: dict[str, Callable[[Ground], None]] = {
    one.__name__.replace("_", "-"): one
    for one in (
        *(killed, cut, stalled, falsely_refused, queued_twice, scheduler_restarted),
        *(node_crashed, disk_full, crowd, scheduler_away, stalled_until_ssh_gives_up),
    )
}
ONLY_WITH_A_SCHEDULER = ("falsely-refused", "queued-twice")


def may_end_runs(fault: str, scheduler: str | None) -> bool:
    """A scheduler that is killed may forget its newest jobs, and HTCondor's leases run out."""
    return fault in ("node-crashed", "disk-full") or bool(scheduler and "scheduler" in fault)
