"""A sweep: many runs from one set of papers, each in a folder of its own beside the sweep's."""

import os
import subprocess
import time
from typing import List

from . import attempts, programs, removal, store
from .call import Call
from .folder import RunFolder
from .store import Json

_SHARED = ("job.json", "code.json", "stats.json", "submitted.json")
_INHERITED = ("inherited.json", "inherited-stats.json")


def make_members(group: RunFolder, members: Json) -> None:
    """`members` has papers in which a mark stands for the number, and what differs besides."""

    def put(name: str, data: bytes) -> None:
        """In one step, since nothing lists the sweep yet."""
        with open(os.open(run.file(name), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(data.replace(mark, b"%d" % number))

    secrets, travels = group.read("secrets.json"), group.plan()["travels"]
    removal.remove(group.file("secrets.json"))  # each run's goes when that run ends
    mark, start = members["mark"].encode(), os.fsencode(members["start.sh"])
    inherits = group.has("inherited.json")
    for number, own in enumerate(members["each"]):
        run = RunFolder(group.root, "{}_{}".format(group.id, number))
        removal.make_folder(run.path, 0o700)
        put("start.sh", start)
        for name in ("plan.json", "run.json"):
            put(name, store.dumps(dict(members[name], **own[name])))
        links = {name: name for name in _SHARED + (_INHERITED if inherits else ())}
        links.update({"scheduler.log": own["log"]} if own["log"] else {})
        for name, target in links.items():
            os.symlink("../{}/{}".format(group.id, target), run.file(name))
        if secrets:
            run.write("secrets.json", secrets)
    if travels:
        from .transfer import pack

        pack(group, "group.tar")
        for run in group.members():
            pack(run)


def submit_more(call: Call, run_id: str, argv: List[str]) -> Json:
    """A further part of a sweep that is larger than the site's arrays."""
    return programs.run(
        argv, programs.environment_for(argv[0]), 120, RunFolder(call.root, run_id).path
    )


def call_off(call: Call, run_id: str, first: int) -> None:
    for run in RunFolder(call.root, run_id).members()[first:]:
        run.call_off("cancel")


def dispatch(group: RunFolder, most: int) -> int:
    """With no scheduler: start each run's supervisor, only so many at a time."""
    from .runs import detach

    if group.plan()["after"]:
        attempts.wait_for_turn(group, lambda: group.has("cancel") or group.is_over())
    running: List[subprocess.Popen[bytes]] = []
    for run in group.members():
        while len(running) >= most:
            time.sleep(0.05)
            running = [one for one in running if one.poll() is None]
        if not run.is_over():
            running.append(detach(run, group.file("member.sh"), run.id.rpartition("_")[2]))
            time.sleep(0.02)  # so that they join the line in order
    for one in running:
        one.wait()
    return 0
