"""Fetch a container's image from its registry."""

import os
import re
import tempfile
from typing import Callable, Dict, List, Optional, Tuple

from ..base.errors import Refusal
from ..host import machine

# Runs a program with these further variables, and returns its output.
Run = Callable[[List[str], Dict[str, str]], str]


def pull(run: Run, runtime: str, name: str, archive: Optional[str]) -> Tuple[str, Optional[str]]:
    """Pull an image into the runtime's own store, and return its id and its digest."""
    run([runtime, "pull", name], {})
    inspect = [runtime, "image", "inspect", "--format={{.Id}} {{.RepoDigests}}", name]
    image_id, digests = run(inspect, {}).strip().splitlines()[-1].split(" ", 1)
    if archive:
        run([runtime, "save", "--output", archive, image_id], {})
    first = re.search(r"[^][ ]+", digests)
    return image_id, first.group() if first else None


def convert(
    run: Run,
    say: Callable[[str], None],
    env: Dict[str, str],
    runtime: str,
    name: str,
    sif: str,
    scratch: str,
) -> None:
    """Convert an image to a SIF file, on a local disk if there is room.

    Converting unpacks every file of the image, which a shared disk does slowly, or refuses.
    """
    os.mkdir(scratch)

    def build(folder: str) -> None:
        places = {"CACHEDIR": scratch, "TMPDIR": folder}
        variables = {
            f"{runtime.upper()}_{kind}": place
            for kind, place in places.items()
            if not any(env.get(x + kind) for x in (runtime.upper() + "_", "SINGULARITY_"))
        }
        run([runtime, "build", "--force", sif, name], variables)

    local = machine.roomiest_local_folder(env)
    if local:
        try:
            with tempfile.TemporaryDirectory(prefix="ongpu-", dir=local) as folder:
                return build(folder)
        except Refusal as refusal:
            output = str(refusal.finding["evidence"])
            if not re.search(r"(?i)no space left|quota exceeded", output):
                raise
            say(f"{local} is too small, so the image is unpacked in the site's root")
    build(scratch)
