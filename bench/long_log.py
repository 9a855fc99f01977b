"""`why --log` on a log of 1 GB whose cause lies in its middle, against one of 10 MB and `grep`."""

import json
import random
import tempfile
from pathlib import Path

from bench.harness import ONGPU, held, run, timed, with_memory

CAUSE = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
AFTER = "[W socket.cpp:426] waiting for a peer, for {} s by now, since {:.6f} on this clock\n"
STEP = "epoch 3 step {} loss {:.6f} lr 0.0003 grad_norm 1.25 tokens/s 48211 memory 31.2 GB\n"


def write(path: Path, megabytes: int) -> None:
    pick = random.Random(0).random
    before, after = ("".join(x.format(n, pick()) for n in range(12_000)) for x in (STEP, AFTER))
    with path.open("w") as file:
        for block, end in ((before, CAUSE), (after, "RuntimeError: Connection reset by peer\n")):
            file.writelines([block] * round(megabytes * 500_000 / len(block)) + [end])


def main() -> None:
    peaks = []
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "job.log")
        for megabytes in (10, 1000):
            write(path, megabytes)
            why = (ONGPU, "why", "--json", "--log", path)
            assert json.loads(run(*why))["findings"][0]["code"] == "gpu-out-of-memory"
            seconds, peak = with_memory(*why)
            grep = timed("grep", "-ciE", "error|fail|killed|out of memory", path)
            said = f"{seconds:.1f} s, {seconds / grep:.1f} × grep; {peak:.0f} MB"
            print(f"why --log, {megabytes} MB: {said}")
            peaks.append(peak)
    print(f"  the larger one's memory, {held('memory of why', peaks[1] / peaks[0], 1.25)}")
