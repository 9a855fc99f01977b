"""A folder on its way to a host of the lab, against `rsync -a` over the same kind of connection.

ongpu is timed until its run is submitted. Each round has a new folder on the site, and both have
a shared connection open already.
"""

import os
import shutil
from pathlib import Path

from bench.harness import (
    FAR,
    ONGPU,
    add_site,
    compare,
    far,
    interleaved,
    laptop,
    run,
    shared_ssh,
    with_memory,
)
from lab.layout import H1


def fill(folder: Path, small: int, megabytes: int) -> Path:
    for number in range(small):
        (folder / str(number % 100)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number % 100}/{number}.jpg").write_bytes(os.urandom(4096))
    folder.mkdir(exist_ok=True)
    with (folder / "large").open("wb") as file:
        file.writelines(os.urandom(1_000_000) for _ in range(megabytes))
    return folder


def against_rsync(folder: Path, shell: str, title: str, rounds: int) -> None:
    peaks = []

    def theirs() -> float:
        shutil.rmtree(far(H1) / "rsync", ignore_errors=True)
        os.sync()
        return with_memory("rsync", "-a", "-e", shell, f"{folder}/", f"h1:{FAR}/rsync")[0]

    def ours() -> float:
        os.sync()
        took, peak = with_memory(ONGPU, "run", "-d", "--gpus", "0", "--data", f"x={folder}", "true")
        peaks.append(peak)
        run(ONGPU, "wait")
        run(ONGPU, "clean", "--all")
        return took

    compare(title, interleaved({"rsync": theirs, "ongpu": ours}, rounds), ongpu=1.25)
    print(f"  ongpu's peak memory: {max(peaks):.0f} MB")


def main() -> None:
    with laptop(H1) as folder:
        add_site(H1.name)
        for small, megabytes in ((10_000, 0), (0, 1000), (10_000, 1000)):
            title = f"Staging {small:,} small files and {megabytes} MB"
            rounds = 5 if megabytes else 31  # a round of one second varies by a fifth
            shell = " ".join(shared_ssh(folder))
            against_rsync(fill(folder / "set", small, megabytes), shell, title, rounds)
            shutil.rmtree(folder / "set")
