"""Cut jobs as they save, and look whether the good checkpoint at home outlives that."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from drill.ground import Ground
from drill.saver import WHOLE
from lab import control, nodes
from lab.shell import wait_for


def cut_in_mid_save(ground: Ground) -> Iterator[str]:
    for how in ("cancel", "kill"):
        yield from _trial(ground, how)


def crashed_in_mid_save(ground: Ground) -> Iterator[str]:
    yield from _trial(ground, "crash")


def _trial(ground: Ground, how: str) -> Iterator[str]:
    shutil.copy(Path(__file__).with_name("saver.py"), ground.project)
    name, on_a_pool = (
        f"s{ground.mark}{how}{ground.draw.randrange(999)}",
        ground.scheduler == "htcondor",
    )
    words = [
        "--retries",
        str(int(on_a_pool)),
        "saver.py",
        name,
        str(ground.draw.randrange(len(WHOLE))),
    ]
    run = ground.ongpu("run", "-d", "--time", "10m", *words).stdout.strip()
    path = ground.project / "ongpu-runs" / run / "ckpt.pt"

    def has_printed(text: str) -> None:
        wait_for(text, lambda: text in ground.ongpu("logs", run).stdout, 120)

    has_printed("saved 1")
    if on_a_pool:  # where outputs come only as an attempt ends
        job = ground.json("status", run)["scheduler_id"]
        nodes.on(ground.nodes[0].name, f"su plain -c 'condor_vacate_job {job}'")
        has_printed("saved 2")
    ground.ongpu("pull", run)
    if not path.exists() or path.read_bytes() != WHOLE:
        yield f"{run}: its first checkpoint did not come home"
    node = ground.json("status", run)["node"]
    nodes.on(node, f"touch /witness/{name}.go")
    has_printed("saving")
    _cut(ground, run, node, name, how)
    for moment in ("as it ended", "after its end"):
        ground.ongpu("pull", run)
        if not path.exists() or path.read_bytes() != WHOLE:
            yield f"{run}: after a {how}, the good checkpoint at home was lost {moment}"
        ground.ongpu("wait", run)
    size = ground.ongpu("run", "--from", run, "sh", "-c", "cat ckpt.pt 2>&- | wc -c").stdout.strip()
    if size not in ("", "0", str(len(WHOLE))):
        yield f"{run}: after a {how}, --from handed on a checkpoint of {size!r} bytes"


def _cut(ground: Ground, run: str, node: str, name: str, how: str) -> None:
    if how == "cancel":
        ground.ongpu("cancel", run)
    elif how == "kill":
        nodes.on(node, f"pkill -9 -f '[s]aver.py {name}'")
    else:
        time.sleep(3)  # a supervisor notes what is open once a second
        nodes.stop(node)
        control.boot(node)
        ground.await_recovery()
