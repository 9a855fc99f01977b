"""A run on a node that shares no folder with the site's root: the node's side.

The run is unpacked into a root of its own. All that the supervisor writes there goes home over
stdout, which the scheduler streams, and the outputs follow as one archive.
"""

import contextlib
import os
import sys
import tarfile
import threading
import time
import zlib
from typing import Dict

from . import chirp, events, mirror, packing, store, wire
from .folder import APPENDED, RunFolder
from .store import Json

MARK = b"\n\0ongpu-frame\0"  # a site's job wrapper may print to the same stream
OUTPUTS = "outputs.tar"
WHOLE = ("started.json", "gpus.json")  # of each attempt
PIPE_PAGES = 16  # what a pipe holds on Linux


def land(run_id: str) -> int:
    from .supervise import supervise

    root = os.path.abspath("root")
    run, homeward = RunFolder(root, run_id), _Homeward()
    if events.is_a_duplicate():
        os.unlink(OUTPUTS)  # which would take the place of the other's; it is held for that
        return 1
    try:
        _unpack(run)
    except Exception as error:
        problem = store.explain(error)
        ending = {"code": None, "stopped": None, "problem": problem}
        homeward.send({"attempt": None, "ending": ending}, b"")
        homeward.push_through()
        return 1
    if chirp.node():
        return supervise(run)
    if events.has_started_before() and not run.plan()["retries"]:  # with those, the stream tells
        return 1
    ended = threading.Event()
    sent = {name: os.path.getsize(run.file(name)) for name in APPENDED if run.has(name)}
    relay = threading.Thread(target=homeward.relay, args=(run, sent, ended), daemon=True)
    relay.start()
    status = supervise(run)
    ended.set()
    relay.join()
    if not run.claimed:
        return status
    ending, work = run.read(run.its("exit.json")), run.plan()["work"]
    # Of a job that it stops or queues again, the scheduler takes no files; nor here of several.
    ending["streamed"] = bool(
        ending["stopped"] == "signal" or ending["again"] or run.plan()["team"]
    )
    told, names = {"attempt": run.attempt, "ending": ending}, sorted(run.outputs())
    homeward.send(told, b"")  # first, so that no trouble with outputs hides a crash
    if ending["streamed"]:
        homeward.send({"files": "begin"}, b"")
        mirror.send_files(homeward.send, work, names)
        homeward.send({"files": "end"}, b"")
    else:
        try:
            trouble = _pack_outputs(work, names)
        except OSError as error:
            trouble = error.strerror or str(error)
        if trouble:
            homeward.send(dict(told, ending=dict(ending, lost_outputs=trouble)), b"")
    homeward.push_through()
    return status


def _unpack(run: RunFolder) -> None:
    for name in filter(os.path.exists, ("group.tar", "run.tar")):
        packing.unpack_own(name, run.root)
    os.makedirs(run.file("work"), exist_ok=True)
    os.mkdir(os.path.join(run.root, "agent"))
    os.symlink(store.AGENT, os.path.join(run.root, "agent", os.path.basename(store.AGENT)))
    stand_in = run.plan()["travels"].encode()
    for name in ("plan.json", "start.sh"):
        with open(run.file(name), "rb") as file:
            store.write(run.file(name), file.read().replace(stand_in, os.fsencode(run.root)))
    if os.path.exists("stream") and os.path.getsize("stream"):
        from .transfer import take_frames

        # All that the earlier attempts sent home. The zeros end any frame that one left torn.
        sys.stdout.buffer.write(bytes(wire.CHUNK + 8192))
        with open("stream", "r+b") as stream:
            stream.truncate(os.path.getsize("stream") + wire.CHUNK + 8192)
            take_frames(run, stream, {"offset": 0}, "carried")
        os.unlink("stream")
    for name in filter(os.path.exists, (one["key"] + ".tar" for one in run.plan()["data"])):
        packing.unpack_own(name, run.root)
    for folder in filter(None, (run.plan()["environment"], *run.plan()["tools"])):
        packing.unpack(os.path.basename(folder) + ".tar", run.root)
        packing.check_python(os.path.join(folder, "env"))
    if not os.access(os.environ.get("HOME") or "/nonexistent", os.W_OK):
        os.environ["HOME"] = run.root


def _pack_outputs(work: str, names: "list[str]") -> str:
    """Returns which could not be read; the rest still go."""
    unreadable = []
    with tarfile.open(OUTPUTS, "w", format=tarfile.GNU_FORMAT) as archive:
        for name in names:
            path = os.path.join(work, name)
            member = archive.gettarinfo(path, name)
            if member.issym():
                member.linkname = mirror.link_target(path, work)
                archive.addfile(member)
            elif os.access(path, os.R_OK):
                member.type, member.size = tarfile.REGTYPE, os.path.getsize(path)  # no hard link
                with open(path, "rb") as file:
                    archive.addfile(member, file)
                with contextlib.suppress(OSError):
                    os.unlink(path)  # so that the node needs room for only one more file
            else:
                unreadable.append(name)
    return "{} cannot be read".format(", ".join(unreadable[:3])) if unreadable else ""


class _Homeward:
    def __init__(self) -> None:
        self.began = time.monotonic()

    def send(self, message: Json, data: bytes) -> None:
        sys.stdout.buffer.write(MARK)
        added = {"at": time.monotonic() - self.began, "sum": zlib.crc32(data)}
        wire.send(sys.stdout.buffer, dict(message, **added), data)

    def push_through(self) -> None:
        """HTCondor drops what its pipe still holds when a job exits: let that be only zeros."""
        sys.stdout.buffer.write(bytes(PIPE_PAGES * os.sysconf("SC_PAGE_SIZE")))
        sys.stdout.buffer.flush()

    def relay(self, run: RunFolder, sent: Dict[str, int], ended: threading.Event) -> None:
        while True:
            last = ended.wait(0.2)
            for name in ("lock.json", *map(run.its, WHOLE)) if run.claimed else ():
                if name not in sent and run.has(name):
                    self.send({"whole": name, "value": run.read(name)}, b"")
                    sent[name] = 0
            for name in filter(run.has, APPENDED):
                with open(run.file(name), "rb") as file:
                    file.seek(sent.get(name, 0))
                    for data in iter(lambda: file.read(wire.CHUNK), b""):
                        self.send({"log": name, "offset": sent.get(name, 0)}, data)
                        sent[name] = sent.get(name, 0) + len(data)
            if last:
                return
