"""Bring one input onto the site. Whatever the site cannot fetch, it asks the client to send.

An order has a `key`, a `label`, and one of `url`, `git` and `manifest`. A manifest has
`[kind, size, tag]` for each name. With no `setting`, the site does not try the network itself.
"""

import errno
import os
import shutil
import time
from typing import TYPE_CHECKING, Dict, Set

from ..base import errors, fs, removal, trees
from ..base.call import Call
from ..base.encoding import Json
from ..base.errors import Refusal
from ..store import latest, quota, stock
from ..store.files import digest_of
from ..store.staged import MOST_CHECKED, Staged, all_of, cached_files
from .transfer import DOWNLOAD, Transfer

if TYPE_CHECKING:
    from ..schema.channel_messages import Part
    from .one_file import OneFile


def take(call: Call, order: Json) -> Json:
    """Stage the input unless it is there already, and return its state."""
    entry = Staged(call.root, order["key"])
    label = order["label"]
    with entry.making(call, "stages " + label, "on the site's copy of " + label) as is_due:
        if not is_due:
            state = dict(entry.read("complete.json") or {}, state="ready", key=entry.key)
        else:
            state = _Staging(call, entry, order).carry_out()
            if order.get("follows"):
                earlier = Staged(call.root, order["follows"], MOST_CHECKED)
                state = _keep_one_copy(earlier, entry, state)
        if order.get("latest_of"):
            latest.note(call, order["latest_of"], {"key": state["key"]})
        return state


def _keep_one_copy(earlier: Staged, entry: Staged, state: Json) -> Json:
    """Remove the new copy if the earlier one is the same. Return the kept copy's state."""
    before = earlier.state()
    is_same = all(before.get(key) == state.get(key) for key in ("sha256", "commit", "inner"))
    if before["state"] != "ready" or not is_same or earlier.key == entry.key:
        return state
    news = {key: state.get(key) for key in ("tag", "staged_at", "fetched_by_site")}
    fs.write_json(earlier.file("complete.json"), dict(earlier.read("complete.json") or {}, **news))
    removal.remove(entry.folder)
    return dict(before, **news)


class _Staging:
    def __init__(self, call: Call, entry: Staged, order: Json) -> None:
        self.call, self.entry, self.order = call, entry, order
        self.notes: Json = {"inner": order["inner"]}  # for `complete.json`
        self.transfer = Transfer(call, entry)
        self.path = self.transfer.path
        self.stats: Json = order.get("stats", {})  # each file's mode and time
        self.stamped: Set[str] = set()

    def carry_out(self) -> Json:
        entry, order = self.entry, self.order
        try:
            entry.unseal()
            os.makedirs(entry.content, exist_ok=True)
            entry.claim()
            fs.write_json(
                entry.file("about.json"), {"label": order["label"], "family": order["family"]}
            )
            if "manifest" in order:
                self._stage_manifest(order["manifest"])
            elif "url" in order:
                self._one_file().fetch()
            else:
                self._stage_repository()
            if order.get("notes_caches"):
                self.notes["cached"] = cached_files(self.call.root)
            return entry.seal(dict(self.notes, **order.get("notes", {})))
        except Refusal as error:
            if error.finding["code"] == "bad-data":
                removal.remove(entry.folder)
            raise
        except OSError as error:
            if error.errno not in errors.NO_ROOM:
                raise
            quota.note_what_ran_out(self.call.root)
            removal.remove(entry.folder)
            raise self._no_room(str(error.strerror)) from None

    def _no_room(self, why: str) -> Refusal:
        message = f"there is no room for {self.order['label']} under {self.call.root}: {why}"
        fix = "ongpu clean --data; or choose a larger root for the site"
        return Refusal("disk-full", message, fix)

    def _environment(self) -> Dict[str, str]:
        from ..host import shell

        return shell.variables_for_uv(self.order["setting"])

    def _one_file(self) -> "OneFile":
        from .one_file import OneFile  # slow to import

        return OneFile(self.transfer, self.order, self.notes)

    def _stage_repository(self) -> None:
        from .repository import fetch

        order, folder = self.order, self.entry.content
        env = self._environment()
        removal.remove(folder)
        self.notes["fetched_by_site"] = True
        self.notes.update(fetch(order["git"], order["ref"], folder, env, order["label"]))

    def _stage_manifest(self, manifest: Json) -> None:
        fs.write_json(self.entry.file("manifest.json"), manifest)
        folders = {
            name if kind == "folder" else os.path.dirname(name)
            for name, (kind, _, _) in manifest.items()
        }
        for folder in folders:
            os.makedirs(self.path(folder), exist_ok=True)
        files = {name: row for name, row in manifest.items() if row[0] in ("file", "program")}
        self._get_files(files)
        self._set_attributes_and_links(manifest)
        if self.order.get("extract") or self.order.get("sha256"):
            os.rename(self.path(self.order["inner"]), self.path(DOWNLOAD))
            self._one_file().finish()

    def _get_files(self, files: Json) -> None:
        """Get each file from an earlier copy, a folder on the site, a signed link or the client."""
        wanted = self._reuse_earlier_copies(files, self._missing(files))
        total = sum(files[name][1] - offset for name, offset in wanted.items())
        self.transfer.total = total
        free = shutil.disk_usage(self.entry.folder).free
        if total > free:
            raise OSError(errno.ENOSPC, f"it needs {total:,} bytes, and {free:,} are free")
        if self.order.get("copy"):
            for name in wanted:
                shutil.copyfile(os.path.join(self.order["copy"], name), self.path(name))
                self.transfer.received += files[name][1]
                self.transfer.report()
            return
        if wanted and self.order["setting"]:
            from . import signed_links  # slow to import

            signed_links.fetch(self.transfer, self._environment(), files, wanted)
            wanted = self._missing(files)
        if wanted:
            begun = {
                name: [offset, digest_of(self.path(name))]
                for name, offset in wanted.items()
                if offset
            }
            asked: Part = {"type": "send-files", "names": list(wanted), "begun": begun}
            self.transfer.receive(asked, self._stamp_if_whole)

    def _stamp_if_whole(self, name: str, size: int, file: int) -> None:
        """Give a file its mode and time while it is open, which saves looking it up twice more."""
        if size == self.order["manifest"][name][1] and name in self.stats:
            mode, mtime_ns = self.stats[name]
            os.fchmod(file, _read_only(mode))
            now_ns = int(time.time() * 1e9)  # scratch purges go by the access time
            os.utime(file, ns=(now_ns, mtime_ns))
            self.stamped.add(name)

    def _set_attributes_and_links(self, manifest: Json) -> None:
        stats = self.stats
        for name, (kind, _, target) in manifest.items():
            if name in self.stamped:
                continue
            if name in stats:
                trees.stamp(self.path(name), _read_only(stats[name][0]), stats[name][1])
            elif kind == "program":
                os.chmod(self.path(name), 0o555)
            elif kind == "link" and not os.path.lexists(self.path(name)):
                os.symlink(target, self.path(name))
        trees.date_folders(self.entry.content, {name: row[1] for name, row in stats.items()})

    def _missing(self, files: Json) -> Dict[str, int]:
        """Return the files that are not whole, each with the number of its bytes that are here.

        A short file that is read-only was whole once. So it is damaged, and is fetched anew.
        """
        if not any(names for _, _, names in os.walk(self.entry.content)):
            return dict.fromkeys(files, 0)
        offsets = {}
        for name, (_, size, _) in files.items():
            try:
                info = os.lstat(os.path.join(self.entry.content, name))
            except FileNotFoundError:
                offsets[name] = 0
                continue
            if info.st_size == size:
                continue
            if 0 < info.st_size < size and info.st_mode & 0o200:
                offsets[name] = info.st_size
            else:
                offsets[name] = 0
                removal.remove(self.path(name))
        return offsets

    def _reuse_earlier_copies(self, files: Json, wanted: Dict[str, int]) -> Dict[str, int]:
        """Link unchanged files from earlier copies of the same folder, and return those left."""
        family = [
            other
            for other in all_of(self.call.root)
            if other.key != self.entry.key
            and (other.read("about.json") or {}).get("family") == self.order["family"]
        ]
        for other in sorted(family, key=Staged.idle_s)[:3]:
            theirs = other.read("manifest.json") or {}
            sealed = stock.read(other.file("stock.json"))
            for name, offset in list(wanted.items()):
                if offset or theirs.get(name) != files[name]:
                    continue
                source = os.path.join(other.content, name)
                folder, base = os.path.split(name)
                mark = [files[name][1]] if sealed is None else sealed.get(folder, {}).get(base)
                if mark and stock.matches(source, mark):
                    try:
                        os.link(source, self.path(name))
                    except OSError:  # as on BeeGFS
                        shutil.copyfile(source, self.path(name))
                    del wanted[name]
        return wanted


def _read_only(mode: int) -> int:
    return mode & 0o555 | 0o400
