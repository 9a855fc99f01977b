"""A site's staged inputs: whether each is still whole, who uses it, and freeing it."""

import contextlib
import os
import stat
from typing import Dict, Iterator, List, Optional

from . import leases, lock, removal, store, trees
from .call import Call
from .folder import all_runs
from .store import Json
from .trees import scan

MOST_SIZED = 20_000  # files; of more, only the folders are listed, which Lustre minds less
CACHES = ("huggingface", "torch", "keras")
OWN_CACHES = ".ongpu-caches"  # among what `prepare` made, where the site's caches do not serve
SHELTER = "_/_/_/content"  # under read-only folders, so that a write beside an input fails
CLAIM_S = 3600  # for a client on another login node, between staging and submitting


class Staged:
    def __init__(self, root: str, key: str) -> None:
        self.root, self.key = root, key
        self.folder = os.path.join(root, "data", key)
        self.content = self.file("content")
        self.turns = os.path.join(root, "locks", "data-" + key)

    def file(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def read(self, name: str) -> Optional[Json]:
        found: Optional[Json] = store.read_json(self.file(name))
        return found

    def state(self) -> Json:
        """`ready`, `damaged` or `absent`, with what was noted when it was complete."""
        done = self.read("complete.json")
        if done is None:
            return {"state": "absent"}
        return dict(done, state="ready" if self._is_whole(done) else "damaged")

    def _is_whole(self, done: Json) -> bool:
        stock = self.read("stock.json")
        try:
            for folder, sizes in (stock or {}).items():
                path = os.path.join(self.content, folder)
                if not set(os.listdir(path)).issuperset(sizes):
                    return False
                sized = sizes.items() if done["files"] <= MOST_SIZED else ()
                if any(os.lstat(os.path.join(path, name)).st_size != size for name, size in sized):
                    return False
        except OSError:
            return False
        cached = (os.path.join(self.root, "cache", name) for name in done.get("cached", ()))
        return stock is not None and all(map(os.path.exists, cached))

    def seal(self, notes: Json) -> Json:
        """Make it read-only, and mark it complete last. Returns its state."""
        stock: Dict[str, Dict[str, int]] = {}
        pending = [""]
        for folder in pending:
            sizes = stock[folder] = {}
            for entry in list(os.scandir(os.path.join(self.content, folder))):
                info = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(info.st_mode):
                    pending.append(os.path.join(folder, entry.name))
                    continue
                sizes[entry.name] = info.st_size
                if stat.S_ISREG(info.st_mode) and info.st_mode & 0o222:
                    os.chmod(entry.path, info.st_mode & 0o555)
            os.chmod(os.path.join(self.content, folder), 0o555)
        counts = {
            "files": sum(map(len, stock.values())),
            "bytes": sum(sum(sizes.values()) for sizes in stock.values()),
        }
        self.shelter()
        store.write_json(self.file("stock.json"), stock)
        done = dict(notes, format=1, **counts)
        store.write_json(self.file("complete.json"), done)
        return dict(done, state="ready")

    def shelter(self) -> None:
        """Move the content under folders that no script can write to, and leave a link to it."""
        if os.path.islink(self.content):
            return
        os.chmod(self.content, 0o755)  # or it could not be moved
        trees.move(self.content, self.file(SHELTER))
        os.symlink(SHELTER, self.content)
        parts = SHELTER.split("/")
        for depth in range(len(parts), 0, -1):
            os.chmod(self.file("/".join(parts[:depth])), 0o555)

    def unseal(self) -> None:
        removal.remove(self.file("complete.json"), self.file(self.key + ".tar"))
        trees.make_readable(self.file("_"))
        if os.path.islink(self.content):
            removal.remove(self.content)
        if os.path.isdir(self.file(SHELTER)) and not os.path.exists(self.content):
            os.rename(self.file(SHELTER), self.content)
        removal.remove(self.file("_"))
        trees.make_readable(self.content)

    def claim(self) -> None:
        """Against `clean`, until this client has submitted its run."""
        with contextlib.suppress(OSError):
            store.write_json(self.file("used"), {"host": os.uname().nodename, "pid": os.getpid()})

    def is_claimed(self) -> bool:
        holder = self.read("used")
        if holder and holder["host"] == os.uname().nodename:
            with contextlib.suppress(OSError):
                os.kill(holder["pid"], 0)
                return bool(holder["pid"] != os.getpid())
            return False
        return bool(holder) and self.unused_s() < CLAIM_S

    def unused_s(self) -> float:
        return store.now(self.root) - (store.changed_at(self.file("used")) or 0)


def all_of(root: str) -> Iterator[Staged]:
    found = (Staged(root, key) for key in store.names_in(os.path.join(root, "data")))
    return (one for one in found if removal.is_ours(one.folder))


def cached_files(root: str) -> List[str]:
    names = (c + "/" + n for c in CACHES for n in scan(os.path.join(root, "cache", c)))
    passing = (".lock", ".incomplete", ".log", ".partial")
    return [
        n
        for n in names
        if not n.endswith(passing) and os.path.exists(os.path.join(root, "cache", n))
    ]


def state(call: Call, key: str) -> Json:
    """Of the copy to use or to make, with its `key`."""

    def of(key: str) -> Json:
        Staged(call.root, key).claim()
        return Staged(call.root, key).state()

    found = leases.current(call.root, key, of, "data/{}/content")
    one = Staged(call.root, found["key"])
    if found["state"] == "ready" and not os.path.islink(one.content):  # as format 1 left it
        with lock.hold(call, one.turns, "uses the same input"):
            one.shelter()
    return found


def unused(call: Call, seconds: float, free: bool) -> List[Json]:
    """What no live run needs, and none has for that long. Unfinished transfers count too."""
    needed = {key for _, plan in leases.live_plans(call.root) for key in leases.keys_of(plan)}
    found = []
    for one in all_of(call.root):
        if not any(map(removal.is_ours, map(one.file, os.listdir(one.folder)))):
            continue  # it has been freed, and only somebody else's files are left
        with lock.try_hold(call.root, one.turns) as held:
            if not held or one.key in needed or one.is_claimed() or one.unused_s() < seconds:
                continue
            size = (one.read("complete.json") or {}).get("bytes")
            size = sum(mark[0] for mark in scan(one.folder).values()) if size is None else size
            label = (one.read("about.json") or {}).get("label", one.key)
            found.append({"source": label, "bytes": size, "key": one.key})
            if free:
                removal.remove(one.folder)
    return found


def used_by(call: Call, keys: List[str]) -> Dict[str, List[str]]:
    """For each of those inputs, the runs whose `rerun` would take it."""
    found: Dict[str, List[str]] = {key: [] for key in keys}
    for run in (one for one in all_runs(call.root) if not one.group() and one.id[0] != "."):
        with contextlib.suppress(OSError, TypeError, AttributeError):  # a damaged one takes none
            for key in set(leases.keys_of(run.read("plan.json") or {})) & found.keys():
                found[key].append(run.id)
    return found
