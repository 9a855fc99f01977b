"""A run on a node that shares no folder with the site's root: the submit host's side."""

import contextlib
import fcntl
import os
import re
import tarfile
import zlib
from typing import IO

from . import events, files, inputs, landing, mirror, packing, store, wire
from .folder import APPENDED, RunFolder
from .store import Json

# In HTCondor's event log: evicted, terminated, aborted, held, or lost to the submit host.
_GONE = re.compile(r"^(004|005|009|012|024) \(", re.MULTILINE)


def pack(run: RunFolder, name: str = "run.tar") -> None:
    """All that the job needs lies in, or is linked from, the run's folder."""
    plan = run.plan()
    listed: Json = {}
    for listing in ("code.json", "inherited.json"):
        if not os.path.islink(run.file(listing)):  # else its sweep's archive has them
            listed.update({to: kind for kind, to in (run.read(listing) or {}).values()})
    digests = [to for to, kind in listed.items() if kind in ("file", "program")]
    paths = [run.file(one) for one in store.names_in(run.path)]
    paths += [files.path_of(run.root, digest) for digest in digests]
    store.touch(run.file(name))  # as 0600, since it has the secrets
    with tarfile.open(run.file(name), "w", format=tarfile.GNU_FORMAT) as archive:
        for path in paths:
            archive.add(path, os.path.relpath(path, run.root))
        if not os.path.islink(run.file("code.json")):
            inputs.add_paths_of_the_site(archive, plan)
    inputs.pack(run.root, plan)
    store.remove(run.file("secrets.json"))
    if plan["team"]:  # each node has one, and the first speaks for all
        os.symlink("stream0", run.file("stream"))
    if name == "run.tar":
        store.touch(run.file("stream"))  # which is an input too, where there are retries
    store.remove(run.file("work"))
    os.mkdir(run.file("work"))
    for key in map(os.path.basename, filter(None, (plan["environment"], *plan["tools"]))):
        folder = os.path.join(run.root, "envs", key)
        packed = os.path.join(folder, key + ".tar")
        if not os.path.exists(packed):
            packing.pack(run.root, folder, packed)
        store.touch(os.path.join(folder, "used"))


def sync(run: RunFolder) -> None:
    """Make the run's folder say what has come home so far. Any client's agent may do it."""
    if not run.has("stream") or run.is_over():
        return
    with open(run.file("sync.lock"), "w") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        # Read before the frames, so that none is missed. A hold before its start does not count.
        gone = _GONE.search(events.since_the_last_start(run.events()))
        done = run.read("synced.json") or {"offset": 0}
        with contextlib.suppress(FileNotFoundError), open(run.file("stream"), "rb") as stream:
            if os.fstat(stream.fileno()).st_size > done["offset"]:
                take_frames(run, stream, done, "work")
                run.write("synced.json", done)
            if gone and "ending" in done:
                _finish(run, done["ending"])


def take_frames(run: RunFolder, stream: IO[bytes], done: Json, work: str) -> None:
    before, at = os.fstat(stream.fileno()), None  # it grows while it is read
    written_at = before.st_mtime
    stream.seek(done["offset"])
    while _seek_frame(stream):
        start = stream.tell()
        try:
            message, data = wire.receive(stream)
        except EOFError:
            if stream.tell() >= before.st_size:  # the rest is on its way
                break
            message, data = {}, b""
        if message.get("sum") != zlib.crc32(data):  # its node died as it wrote this
            stream.seek(start)
            continue
        _take(run, message, data, done, work)
        done["offset"], at = stream.tell(), message["at"]
    started, heartbeat = (run.file(run.its(name)) for name in ("started.json", "heartbeat"))
    if at is not None and os.path.exists(started):  # by this host's clock alone
        store.touch(heartbeat)
        os.utime(heartbeat, (written_at, written_at))
        os.utime(started, (written_at - at, written_at - at))
        if work == "work" and not run.has("before.json"):
            run.write("before.json", {})


def _take(run: RunFolder, message: Json, data: bytes, done: Json, work: str) -> None:
    whole = re.fullmatch(r"lock\.json|(attempt-\d+)/\w+\.json", message.get("whole", ""))
    if message.get("log") in APPENDED:
        piece = {"file": message["log"], "offset": message["offset"], "mode": 0}
        mirror.take_file(run.path, piece, data)
    elif whole:
        os.makedirs(run.file(whole.group(1) or ""), exist_ok=True)
        run.write(whole.group(), message["value"])
    elif "file" in message:
        with contextlib.suppress(ValueError):
            mirror.take_file(run.file("incoming"), message, data)
    elif message.get("files") == "begin":
        store.remove(run.file("incoming"))
        os.mkdir(run.file("incoming"))
    elif message.get("files") == "end":
        _swap_in(run, work)
    elif "ending" in message:
        folder = run.file("attempt-{:d}".format(message["attempt"] or run.attempt))
        os.makedirs(folder, exist_ok=True)
        if message["ending"].get("again"):
            store.write_json(os.path.join(folder, "exit.json"), message["ending"])
        else:  # it counts once the outputs are home
            done["ending"] = message["ending"]


def _swap_in(run: RunFolder, work: str) -> None:
    """Only a whole set of outputs replaces the last: half a checkpoint is worse than an old one."""
    if os.path.isdir(run.file("incoming")):
        store.remove(run.file(work))
        os.rename(run.file("incoming"), run.file(work))


def _seek_frame(stream: IO[bytes]) -> bool:
    size = len(landing.MARK)
    while True:
        seen = stream.read(size)
        if landing.MARK in seen:
            return bool(stream.seek(seen.index(landing.MARK) + len(landing.MARK) - len(seen), 1))
        if len(seen) < size:
            return False
        stream.seek(1 - len(landing.MARK), 1)
        size = 1 << 16


def _finish(run: RunFolder, ending: Json) -> None:
    path = run.file(landing.OUTPUTS)
    if ending.get("seconds") is not None and not ending.get("streamed"):
        try:
            store.remove(run.file("incoming"))
            os.mkdir(run.file("incoming"))
            _unpack_outputs(path, run.file("incoming"))
            _swap_in(run, "work")
        except (OSError, tarfile.TarError, ValueError, EOFError) as error:
            if getattr(error, "errno", None) and os.path.isfile(path):
                raise  # such as a full disk: the archive stays, for another try
            ending.setdefault("lost_outputs", "the archive did not arrive whole")
    if os.path.isdir(run.file("incoming")):
        ending.setdefault("lost_outputs", "its node was stopped before it had sent them all")
    run.wrap_up()
    run.write(run.its("exit.json"), ending)
    for name in (landing.OUTPUTS, "stream", "stream0", "incoming"):
        store.remove(run.file(name))


def _unpack_outputs(path: str, work: str) -> None:
    with tarfile.open(path) as archive:
        for member in archive:
            source = archive.extractfile(member) if member.isfile() else None
            message = {"file": member.name, "mode": member.mode & 0o777}
            if source:
                mirror.send_content(
                    lambda m, data: mirror.take_file(work, m, data), source, message
                )
            elif member.issym():
                mirror.take_file(work, dict(message, link=member.linkname), b"")
