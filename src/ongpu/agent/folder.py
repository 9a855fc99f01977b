"""A run's folder on the site, which is the truth about that run."""

import contextlib
import fcntl
import os
import re
import stat
from typing import Any, Dict, Iterable, List, Optional

from . import events, store
from .store import Json, Refusal

FORMAT = 1
OUTSIDE = "outside"
# Whatever else lies in a run's folder, its command has put there by way of `..`.
_OURS = """
    work stdout stderr job.sh job.sub start.sh scheduler.log events.log cancel missed
    alive.lock stream run.tar group.tar outputs.tar run.json job.json plan.json code.json
    inherited.json secrets.json intent.json submitted.json waiting.json verdict.json count.json
    pulled.json outputs.json before.json lock.json errand.json answer.json synced.json sync.lock
    incoming carried gate.sub gate.sh member.sh samples why.json
"""
LOGS, SAMPLES = ("stdout", "stderr"), "samples"
APPENDED = (*LOGS, SAMPLES)
NOT_OUTPUTS = ("__pycache__", ".git")


def scan(folder: str) -> Dict[str, List[int]]:
    """Every file and link under a folder, with its size and time."""
    found, pending = {}, [""]
    while pending:
        prefix = pending.pop()
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(os.path.join(folder, prefix))):
                with contextlib.suppress(FileNotFoundError):
                    info = entry.stat(follow_symlinks=False)
                    if stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
                        found[prefix + entry.name] = [info.st_size, info.st_mtime_ns]
                    elif stat.S_ISDIR(info.st_mode) and entry.name not in NOT_OUTPUTS:
                        pending.append(prefix + entry.name + "/")
    return found


def selected(names: Iterable[str], rules: "list[tuple[str, bool]]") -> List[str]:
    """The last rule that matches decides. With none, all are."""
    compiled = [(re.compile(text), keep) for text, keep in reversed(rules)]
    return [n for n in names if next((keep for x, keep in compiled if x.search(n)), not rules)]


class RunFolder:
    def __init__(self, root: str, run_id: str) -> None:
        self.root, self.id = root, run_id
        self.path = os.path.join(root, "runs", run_id)
        self.claimed: Optional[int] = None

    @property
    def attempt(self) -> int:
        """The latest that has been claimed, or else the first."""
        number = self.claimed or 1
        while not self.claimed and os.path.isdir(self.file("attempt-{}".format(number + 1))):
            number += 1
        return number

    @property
    def shown_id(self) -> str:
        """As the user knows it: a hidden folder is part of another run."""
        return self.id.strip(".").partition(".")[0]

    def its(self, name: str) -> str:
        """A file of that attempt."""
        return "attempt-{}/{}".format(self.attempt, name)

    def group(self) -> "Optional[RunFolder]":
        """The sweep or scaling study that it is one of."""
        found = re.fullmatch(r"(.*-[a-z0-9]{6})_\d+", self.id)
        return RunFolder(self.root, found.group(1)) if found else None

    def members(self) -> "List[RunFolder]":
        """Those that are there: a study's are submitted one by one."""
        count = len(((self.read("run.json") or {}).get("group") or {}).get("points", ()))
        found = (RunFolder(self.root, "{}_{}".format(self.id, n)) for n in range(count))
        return [member for member in found if os.path.isdir(member.path)]

    def file(self, name: str) -> str:
        return self.path + "/" + name

    def read(self, name: str) -> Any:
        return store.read_json(self.file(name))

    def write(self, name: str, value: Any) -> None:
        store.write_json(self.file(name), value)

    def has(self, name: str) -> bool:
        return store.changed_at(self.file(name)) is not None

    def plan(self) -> Json:
        plan: Optional[Json] = self.read("plan.json")
        if plan is None:
            message = "run {} is no longer on the site".format(self.id)
            raise Refusal("no-such-run", message, "ongpu ls")
        if plan["format"] > FORMAT:
            message = "run {} was made by a newer ongpu".format(self.id)
            raise Refusal("newer-format", message, "upgrade ongpu")
        return plan

    def work(self) -> str:
        plan = self.plan()
        return str(plan["work"]) if plan["in_place"] else self.file("work")

    def claim(self, attempt: int = 1) -> bool:
        """Take the right to start the command. Only one caller ever gets it."""
        try:
            os.mkdir(self.file("attempt-{}".format(attempt)))
        except (FileExistsError, FileNotFoundError):
            return False
        self.claimed = attempt
        return True

    def call_off(self, why: str) -> None:
        """End it if it has not started, or is between two attempts."""
        for member in self.members():
            member.call_off(why)
        between = (self.read(self.its("exit.json")) or {}).get("again")
        if (
            not self.members()
            and not self.is_over()
            and self.claim(self.attempt + 1 if between else 1)
        ):
            self.wrap_up()
            self.write(self.its("exit.json"), {"code": None, "stopped": why})

    def is_over(self) -> bool:
        members = self.members()
        if members:
            return all(member.is_over() for member in reversed(members))
        ending = self.read(self.its("exit.json"))
        return bool(ending and not ending.get("again")) or self.has("verdict.json")

    def events(self) -> str:
        return events.read(self.file(events.NAME))

    def has_left_htcondor(self) -> bool:
        logs = (one.events() for one in self.members() or [self])
        return all(re.search(r"(?m)^(005|009) \(", log) for log in logs)

    def scheduler_log(self, start: int) -> str:
        try:
            size = os.path.getsize(self.file("scheduler.log"))
        except OSError:
            return ""
        return store.tail(self.file("scheduler.log"), max(0, min(2000, size - start)))

    def is_alive(self) -> Optional[bool]:
        """Whether its supervisor still holds its lock; None under a scheduler."""
        try:
            with open(self.file("alive.lock")) as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            group = self.group()  # whose dispatcher has yet to start it
            return group.is_alive() if group else None
        return False

    def catch_up(self) -> None:
        """Take in what a node that shares no folder with us has sent."""
        if os.path.exists(self.file("stream")):
            from .transfer import sync

            sync(self)
        for member in self.members():
            member.catch_up()

    def outputs(self) -> Dict[str, List[int]]:
        """What the run created or changed."""
        before = self.read("before.json")
        if before is None:
            return {}
        present = scan(self.work())
        made = {name: mark for name, mark in present.items() if before.get(name) != mark}
        # A folder used in place lives on, and later changes to it are not this run's.
        final = self.read("outputs.json")
        return (
            made if final is None else {n: mark for n, mark in made.items() if final.get(n) == mark}
        )

    def wanted(self, names: "dict[str, Any]") -> List[str]:
        """The outputs that the job's `outputs` patterns select."""
        return selected(names, self.plan()["outputs"])

    def count_outputs(self) -> None:
        """Note how much there is to pull, so that a list of runs need not look."""
        outputs, pulled = self.outputs(), self.read("pulled.json") or {}
        wanted = self.wanted(outputs)
        waiting = [name for name in wanted if pulled.get(name) != outputs[name]]
        self.write(
            "count.json",
            {
                "files": len(wanted),
                "unpulled_files": len(waiting),
                "unpulled_bytes": sum(outputs[name][0] for name in waiting),
            },
        )

    def wrap_up(self) -> None:
        """Drop what an ended run no longer needs: its secrets, and its unchanged code."""
        for name in ("secrets.json", "run.tar"):
            store.remove(self.file(name))
        with contextlib.suppress(OSError):  # a full disk must not cost the run its exit status
            names = set(store.names_in(self.path)) - set(_OURS.split())
            for name in (name for name in names if not re.fullmatch(r"(attempt-|stream)\d+", name)):
                os.makedirs(os.path.join(self.work(), OUTSIDE), exist_ok=True)
                os.rename(self.file(name), os.path.join(self.work(), OUTSIDE, name))
            plan, outputs = self.plan(), self.outputs()
            if plan["in_place"]:
                self.write("outputs.json", outputs)
            else:
                _drop_all_but(
                    self.work(), outputs, self.read("before.json") or {}, plan["keeps_folders"]
                )
            self.count_outputs()


def all_runs(root: str) -> List[RunFolder]:
    """With the hidden ones: those of `prepare`, and those that another host leads."""
    with contextlib.suppress(FileNotFoundError):
        return [RunFolder(root, name) for name in os.listdir(os.path.join(root, "runs"))]
    return []


def _drop_all_but(work: str, outputs: Json, before: Json, keeps_folders: bool) -> None:
    # An output may be a link to a file that came with the code.
    links = (os.path.join(work, name) for name in outputs)
    targets = tuple(os.path.realpath(link) + "/" for link in links if os.path.islink(link))
    real_work = os.path.realpath(work)
    for name in scan(work):
        unchanged = name in before and name not in outputs
        if unchanged and not "{}/{}/".format(real_work, name).startswith(targets):
            store.remove(os.path.join(work, name))
    for parent, _, _ in os.walk(work, topdown=False):
        if os.path.basename(parent) == "__pycache__":
            store.remove(parent)
        elif parent != work and not keeps_folders:
            with contextlib.suppress(OSError):
                os.rmdir(parent)
