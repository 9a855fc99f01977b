"""Bring one input onto the site. Whatever the site cannot fetch, it asks the client to send.

An order has a `key`, a `label`, and one of `url`, `git` and `manifest`, which has for each name
`[kind, size, tag]`. With no `setting`, the site does not try the network itself.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Dict, Iterable, List, Optional

from . import download, leases, lock, removal, shell, store, trees, wire
from .call import Call
from .staged import Staged, all_of, cached_files
from .store import Json, Refusal

SIGNED_AT_ONCE, THREADS = 256, 8
DOWNLOAD = "../download"  # beside the content


def take(call: Call, order: Json) -> Json:
    one = Staged(call.root, order["key"])
    with lock.hold(call, one.turns, "stages " + order["label"]):
        found = one.state()
        if found["state"] == "ready":
            return found
        if os.path.exists(one.content) and leases.is_running_in(call.root, one.key):
            message = "a run has just started on the site's copy of " + order["label"]
            raise Refusal("run-is-live", message, "try again")
        return _Staging(call, one, order).carry_out()


def sha256_of(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for data in iter(lambda: file.read(wire.CHUNK), b""):
            digest.update(data)
    return digest.hexdigest()


class _Staging:
    def __init__(self, call: Call, one: Staged, order: Json) -> None:
        self.call, self.one, self.order = call, one, order
        self.notes: Json = {"inner": order["inner"]}
        self.told_at, self.has, self.total = 0.0, 0, None  # type: float, int, Optional[int]

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.one.content, name))

    def carry_out(self) -> Json:
        one, order = self.one, self.order
        try:
            one.unseal()
            os.makedirs(one.content, exist_ok=True)
            one.claim()
            store.write_json(one.file("about.json"), {k: order[k] for k in ("label", "family")})
            if "manifest" in order:
                self._of_a_manifest(order["manifest"])
            elif "url" in order:
                self._of_a_url()
            else:
                from .repository import fetch

                env = self._environment()
                removal.remove(one.content)
                self.notes.update(
                    fetch(order["git"], order["ref"], one.content, env, order["label"])
                )
            if order.get("notes_caches"):
                self.notes["cached"] = cached_files(self.call.root)
            return one.seal(dict(self.notes, **order.get("notes", {})))
        except (Refusal, OSError) as error:
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if is_full or (isinstance(error, Refusal) and error.finding["code"] == "bad-data"):
                removal.remove(one.folder)
            if is_full:
                raise self._no_room(str(getattr(error, "strerror", ""))) from None
            raise

    def _no_room(self, why: str) -> Refusal:
        message = "there is no room for {} under {}: {}".format(
            self.order["label"], self.call.root, why
        )
        return Refusal(
            "disk-full", message, "ongpu clean --data; or choose a larger root for the site"
        )

    def _environment(self) -> Dict[str, str]:
        return shell.variables_for_uv(self.order["setting"])

    def _tell(self, **news: Optional[int]) -> None:
        if time.monotonic() > self.told_at + 0.2:
            self.told_at = time.monotonic()
            self.call.emit(news or {"has": self.has, "total": self.total})

    def _of_a_url(self) -> None:
        order, path = self.order, self.path(DOWNLOAD)
        with contextlib.suppress(download.Failed):
            if order["setting"]:
                source = download.Download(
                    download.opener_for(self._environment()), order["url"], self._version()
                )
                for offset, data in self._written(
                    path, source.pieces(_size(path), self.call.sleep)
                ):
                    if not data:
                        store.write_json(self.one.file("version.json"), {"is": source.version})
                    self.has, self.total = offset + len(data), source.size
                    self._tell()
                self._finish_download(path)
                return
        self._receive({"relay": {"offset": _size(path), "version": self._version()}})
        self._finish_download(path)

    def _version(self) -> Optional[str]:
        known = (self.one.read("version.json") or {}).get("is")
        return download.ANY if self.order["sha256"] and not known else known

    def _written(self, path: str, pieces: Iterable[download.Piece]) -> Iterable[download.Piece]:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            for offset, data in pieces:
                if not data:
                    file.truncate(file.seek(offset))
                file.write(data)
                yield offset, data

    def _finish_download(self, path: str) -> None:
        order = self.order
        found = self.notes["sha256"] = sha256_of(path)
        if order["sha256"] not in (None, found):
            message = "{} does not match its checksum".format(order["label"])
            said = [
                "expected " + order["sha256"],
                "received {} ({:,} bytes)".format(found, _size(path)),
            ]
            raise Refusal(
                "bad-data", message, "check the address, and the sha256 against its makers'", said
            )
        removal.remove(self.one.content)
        os.mkdir(self.one.content)
        if order["extract"]:
            self._unpack(path)
        else:
            os.rename(path, self.path(order["inner"]))

    def _unpack(self, path: str) -> None:
        from .archives import Unpacker

        name = os.path.splitext(self.order["inner"])[0]
        unpacker = Unpacker(self.one.content, self.order["label"], lambda n: self._tell(unpacked=n))
        self.notes["inner"] = "" if unpacker.unpack(path, name) else name
        removal.remove(path)

    def _of_a_manifest(self, manifest: Json) -> None:
        store.write_json(self.one.file("manifest.json"), manifest)
        folders = {
            os.path.dirname(n + "/" * (kind == "folder")) for n, (kind, _, _) in manifest.items()
        }
        for folder in folders:
            os.makedirs(self.path(folder), exist_ok=True)
        files = {n: entry for n, entry in manifest.items() if entry[0] in ("file", "program")}
        wanted = self._less_what_the_family_has(files, self._missing(files))
        self.total = sum(files[name][1] - offset for name, offset in wanted.items())
        free = shutil.disk_usage(self.one.folder).free
        if self.total > free:
            raise OSError(
                errno.ENOSPC, "it needs {:,} bytes, and {:,} are free".format(self.total, free)
            )
        if self.order.get("copy"):
            for name in wanted:
                shutil.copyfile(os.path.join(self.order["copy"], name), self.path(name))
                self.has += files[name][1]
                self._tell()
        elif wanted:
            if self.order["setting"]:
                self._fetch_signed(files, wanted)
                wanted = self._missing(files)
            if wanted:
                begun = {n: [at, sha256_of(self.path(n))] for n, at in wanted.items() if at}
                self._receive({"send": list(wanted), "begun": begun})
        stats = self.order.get("stats", {})  # each file's mode and time
        for name, (kind, _, target) in manifest.items():
            if name in stats:
                trees.stamp(self.path(name), stats[name][0] & 0o555 | 0o400, stats[name][1])
            elif kind == "program":
                os.chmod(self.path(name), 0o555)
            elif kind == "link" and not os.path.lexists(self.path(name)):
                os.symlink(target, self.path(name))
        trees.date_folders(self.one.content, {name: one[1] for name, one in stats.items()})
        if self.order.get("extract") or self.order.get("sha256"):
            os.rename(self.path(self.order["inner"]), self.path(DOWNLOAD))
            self._finish_download(self.path(DOWNLOAD))

    def _missing(self, files: Json) -> Dict[str, int]:
        """Each with how much of it is here. A read-only one was whole once, and is damaged."""
        if not any(names for _, _, names in os.walk(self.one.content)):
            return dict.fromkeys(files, 0)
        found = {}
        for name, (_, size, _) in files.items():
            try:
                info = os.lstat(os.path.join(self.one.content, name))
            except FileNotFoundError:
                found[name] = 0
                continue
            if info.st_size != size:
                found[name] = info.st_size if info.st_size < size and info.st_mode & 0o200 else 0
                if not found[name]:
                    removal.remove(self.path(name))
        return found

    def _less_what_the_family_has(self, files: Json, wanted: Dict[str, int]) -> Dict[str, int]:
        """Earlier states of the same folder share their unchanged files with this one."""
        others = (x for x in all_of(self.call.root) if x.key != self.one.key)
        family = [
            x for x in others if (x.read("about.json") or {}).get("family") == self.order["family"]
        ]
        for other in sorted(family, key=Staged.unused_s)[:3]:
            theirs = other.read("manifest.json") or {}
            for name in [n for n, at in wanted.items() if not at and theirs.get(n) == files[n]]:
                source = os.path.join(other.content, name)
                if os.path.exists(source) and _size(source) == files[name][1]:
                    try:
                        os.link(source, self.path(name))
                    except OSError:  # as on BeeGFS
                        shutil.copyfile(source, self.path(name))
                    del wanted[name]
        return wanted

    def _fetch_signed(self, files: Json, wanted: Dict[str, int]) -> None:
        """Until something fails; the client then sends the rest."""
        opener, failed = download.opener_for(self._environment()), threading.Event()

        def fetch(name: str, url: str) -> None:
            if failed.is_set():
                return
            try:
                pieces = download.Download(opener, url, download.ANY).pieces(wanted[name])
                for _, data in self._written(self.path(name), pieces):
                    self.has += len(data)
                    if failed.is_set():
                        return
            except download.Failed:
                failed.set()

        names: List[str] = list(wanted)
        with ThreadPoolExecutor(THREADS) as pool, contextlib.ExitStack() as stack:
            stack.callback(failed.set)
            while names and not failed.is_set():
                batch = _some(names, files)
                self.call.emit({"sign": batch})
                urls = self.call.receive()[0]["urls"]
                if not urls:
                    return
                pending = [pool.submit(fetch, *pair) for pair in zip(batch, urls)]
                while wait(pending, 0.2).not_done:
                    self._tell()
                for done in pending:
                    done.result()

    def _receive(self, request: Json) -> None:
        """Frames of `[name, offset, length]` pieces, until one with none."""
        self.call.emit(request)
        failure, file, current = None, -1, None
        try:
            for message, data in iter(self.call.receive, ({"pieces": []}, b"")):
                view, at = memoryview(data), 0
                try:
                    if "version" in message:
                        store.write_json(self.one.file("version.json"), {"is": message["version"]})
                    for name, offset, length in () if failure else message["pieces"]:
                        if name != current or not offset:
                            closing, file = file, -1
                            if closing >= 0:
                                os.close(closing)
                            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC * (not offset)
                            file, current = os.open(self.path(name), flags, 0o644), name
                        end = at + length
                        while at < end:
                            at += os.pwrite(file, view[at:end], offset + length - (end - at))
                except OSError as error:  # read on, since the client is still writing
                    failure = error
                    self.call.emit({"stop": True})
        finally:
            if file >= 0:
                os.close(file)
        if failure:
            raise failure


def _some(names: List[str], files: Json) -> List[str]:
    """Taken from the list: as many as can begin well before their signatures expire."""
    batch, size = [], 0  # type: List[str], int
    while names and len(batch) < SIGNED_AT_ONCE and (size < 1 << 30 or len(batch) < THREADS):
        batch.append(names.pop())
        size += files[batch[-1]][1]
    return batch


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0
