"""The files that clients send, kept by their content's hash, and the trees made from them."""

import binascii
import contextlib
import functools
import itertools
import os
import shutil
import zlib
from typing import Iterable, List, Optional, Set

from . import store, wire
from .call import Call
from .folder import all_runs
from .store import Json, Refusal

HOUR = 3600


def path_of(root: str, digest: str) -> str:
    return root + "/files/" + digest[:2] + "/" + digest


def missing(call: Call, digests: List[str]) -> List[str]:
    now, absent = store.now(call.root), []
    for digest in digests:
        path = path_of(call.root, digest)
        try:
            if now - os.stat(path).st_mtime > HOUR:
                os.utime(path)  # claims it against `collect`
        except FileNotFoundError:
            absent.append(digest)
    return absent


def lost(call: Call, run_id: str) -> Optional[List[str]]:
    """What is missing of that run's code; None if the run is gone."""
    code = _code_of(call.root, run_id)
    if code is None:
        return None
    return missing(call, [x for kind, x in code.values() if kind in ("file", "program")])


@functools.lru_cache(maxsize=1)
def _code_of(root: str, run_id: str) -> Optional[Json]:
    code: Optional[Json] = store.read_json(os.path.join(root, "runs", run_id, "code.json"))
    return code


def changed(root: str, changes: Json) -> Json:
    """A run's code, from what differs from an earlier run's. Small files come along."""
    base = _code_of(root, changes["base"]) if changes["base"] else {}
    if base is None:
        message = "{} was cleaned while this run was being sent".format(changes["base"])
        raise Refusal("submit-failed", message, "run it again")
    for digest, text in changes["files"].items():
        os.makedirs(os.path.dirname(path_of(root, digest)), exist_ok=True)
        store.write(path_of(root, digest), binascii.a2b_base64(text), 0o700)
    code = dict(base)
    code.update(changes["new"])
    for name in changes["gone"]:
        code.pop(name, None)
    return code


def put(call: Call) -> None:
    """Take frames of [length, name] pieces. A piece with no name is continued by the next."""
    partial = store.spare_name(os.path.join(call.root, "upload"))
    failure = None
    try:
        while True:
            message, data = call.receive()
            if not message["pieces"]:
                break
            if failure is None:  # else read on, since the client is still writing
                try:
                    _store_pieces(call.root, partial, message["pieces"], zlib.decompress(data))
                except OSError as error:
                    failure = OSError(error.errno, error.strerror, call.root)
    finally:
        store.remove(partial)
    if failure:
        raise failure


def _store_pieces(root: str, partial: str, pieces: "list[tuple[int, str]]", data: bytes) -> None:
    offset = 0
    for length, name in pieces:
        with open(partial, "ab") as file:
            file.write(data[offset : offset + length])
        offset += length
        if name:
            path = os.path.join(root, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.chmod(partial, 0o700)
            os.replace(partial, path)


def exists(call: Call, paths: List[str]) -> List[bool]:
    return [os.path.exists(os.path.join(call.root, path)) for path in paths]


def read(call: Call, path: str, offset: int = 0, chunks: Optional[int] = None) -> bool:
    """Send one file or a part of it, if it is there."""
    try:
        with open(os.path.join(call.root, path), "rb") as file:
            file.seek(offset)
            for data in itertools.islice(iter(lambda: file.read(wire.CHUNK), b""), chunks):
                call.emit({}, data)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False
    return True


def lay_out(root: str, code: Json, folder: str) -> None:
    """Make a private copy of a snapshot. What is in the folder already stays."""
    # Links last, so that nothing is written through one.
    for name, (kind, content) in sorted(code.items(), key=lambda item: item[1][0] == "link"):
        path = os.path.join(folder, name)
        if os.path.lexists(path):
            continue
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if kind == "folder":
            os.mkdir(path)
        elif kind == "link":
            os.symlink(content, path)
        else:
            try:
                shutil.copyfile(path_of(root, content), path)
            except FileNotFoundError:
                message = "the site's copy of {} is gone, perhaps in a scratch purge".format(name)
                raise Refusal("file-not-shipped", message, "ongpu run, to send it again") from None
            if kind == "program":
                os.chmod(path, 0o755)


def copy(source: str, names: Iterable[str], folder: str) -> None:
    for name in names:
        path = os.path.join(folder, name)
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copy(os.path.join(source, name), path, follow_symlinks=False)


def collect(call: Call) -> None:
    """Remove what no run refers to. What is recent may be for a run that is on its way."""
    used: Set[str] = set()
    for run in all_runs(call.root):
        if os.path.islink(run.file("code.json")):  # to its sweep's
            continue
        for listing in ("code.json", "inherited.json"):
            code: Optional[Json] = run.read(listing)
            used.update(content for _, content in (code or {}).values())
    now = store.now(call.root)
    for parent, _, names in os.walk(os.path.join(call.root, "files")):
        for name in set(names) - used:
            with contextlib.suppress(FileNotFoundError):
                if now - os.stat(os.path.join(parent, name)).st_mtime > 2 * HOUR:
                    os.unlink(os.path.join(parent, name))
