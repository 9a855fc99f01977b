"""How many calls ongpu makes to a shared file system, and what it makes of late files."""

import errno
import json
import os
import subprocess
import time

import pytest

from lab import slow
from ongpu.agent.control import facts, following
from ongpu.agent.record import pulse
from ongpu.agent.record.run_folder import RunFolder
from tests.conftest import lacking
from tests.layout import UNTIL_RELEASED

FORGETFUL = slow.Settings(delay=0, entries=0.3, misses=0.3, attributes=0.3)
FOR_GOOD = slow.Settings(delay=0, entries=600, misses=600, attributes=600)


@pytest.fixture
def disk(laptop, tmp_path):
    if not slow.is_possible():
        lacking("root, /dev/fuse and libfuse3-dev")
    with slow.mounted(tmp_path / "disk", FORGETFUL) as (disk, path):
        laptop("site", "set", "local", f"root={path}/root")
        laptop.root = path / "root"
        laptop("run", "true")
        yield disk
        laptop.disk.cancel_all()
        laptop.root = laptop.home / "local"


def touched(disk, action, part):
    """The calls that it makes for paths with that part."""
    time.sleep(FORGETFUL.attributes)
    with disk.traced() as calls:
        action()
    return [call for call in calls if part in call.path]


def test_unchanged_code_is_neither_copied_nor_removed(laptop, disk):
    laptop.write({f"part{n % 5}/module{n}.py": f"# {n}" for n in range(200)})
    first = touched(disk, lambda: laptop("run", "true"), "/module")
    assert sum(call.kind == "create" for call in first) == 200
    again = touched(disk, lambda: laptop("run", "true"), "/module")
    assert {call.kind for call in again} <= {"lookup", "getattr"}
    assert 200 <= len(again) <= 6 * 200


def test_a_sweep_costs_nothing_for_runs_that_wait_or_have_ended(laptop, disk):
    words = ("--vary", "n=1..30", "--max-parallel", "1", "sh", "-c", UNTIL_RELEASED + " # {n}")
    sweep = laptop("sweep", "-d", *words).stdout.strip()
    laptop.reaches(f"{sweep}_0", "running")

    def runs_read():
        calls = touched(disk, lambda: laptop("ls"), f"runs/{sweep}_")
        return {call.path.partition(f"{sweep}_")[2].partition("/")[0] for call in calls}

    assert runs_read() == {"0"}
    laptop("cancel", sweep)
    assert laptop.json("wait", sweep, status=143)["detail"] == "30 cancelled"
    laptop("ls")
    assert runs_read() <= {"0"}  # of which the scheduler may yet have something to say


class Client:
    """In the place of the agent's client: each time that it waits, the next step is taken."""

    def __init__(self, root, *steps):
        self.root, self.steps, self.sent = str(root), iter(steps), b""

    def emit(self, message, data):
        self.sent += data

    def sleep(self, seconds):
        next(self.steps)()


def test_a_quiet_follower_reads_only_the_pulse_and_remembers_no_miss(laptop, disk, tmp_path):
    node = RunFolder(str(laptop.root), "late-aaaaaa")
    os.mkdir(node.path)
    node.write("run.json", {"format": 1, "id": node.id})
    with open(node.file(pulse.NAME), "wb") as file:
        file.write(pulse.BLANK)

    def start():
        assert node.claim()
        node.write(node.its("started.json"), {"job": "1"})

    def speak():
        with open(node.file("stdout"), "w") as log, pulse.PulseFile(node.path) as file:
            log.write("first line\n")
            file.tell_sizes([11, 0])

    counts = []
    with disk.behaving(FOR_GOOD), disk.mount(tmp_path / "login") as login:
        count = [lambda: counts.append(disk.calls().total())] * 11
        client = Client(login / "root", *count, start, speak)
        answer = following.follow(client, node.id, [0, 0], "0000", wait=60)
        assert answer["facts"]["started"] == {"job": "1"}, json.dumps(answer)
    assert client.sent == b"first line\n"  # with the news of the start, and no round trip later
    assert 10 <= counts[-1] - counts[0] <= 20


def test_a_sweep_waits_for_room_on_a_full_disk(laptop, disk):
    script = f"[ {{n}} != 1 ] || {{ {UNTIL_RELEASED}; }}"
    words = ("--vary", "n=1..3", "--max-parallel", "1", "sh", "-c", script)
    sweep = laptop("sweep", "-d", *words).stdout.strip()
    laptop.reaches(f"{sweep}_0", "running")
    with disk.failing(errno.EDQUOT, "mkdir", path="*/.member.*", times=2):
        laptop.release(f"{sweep}_0")
        assert laptop.json("wait", sweep)["detail"] == "3 succeeded"


def test_a_later_run_gets_an_output_whose_old_size_this_node_remembers(laptop, disk):
    laptop.write({"model": "old"})
    with disk.behaving(slow.Settings(delay=0, entries=600, misses=0, attributes=600)):
        first = laptop.json("run", "sh", "-c", "echo 1 > model")["id"]
        work = laptop.work(first)
        assert (work / "model").stat().st_size == 2
        behind = disk.backing / "root"  # as another node would write
        (behind / work.relative_to(laptop.root) / "model").write_text("trained\n")
        (behind / "runs" / first / "ended.json").write_text('{"model": 8}')
        assert laptop("run", "--from", first, "cat", "model").stdout == "trained\n"


def waiting_sweep(laptop):
    """Each of its runs waits to be released."""
    words = ("--vary", "n=1..3", "--max-parallel", "1", "sh", "-c", UNTIL_RELEASED + " # {n}")
    sweep = laptop("sweep", "-d", *words).stdout.strip()
    laptop.reaches(f"{sweep}_0", "running")
    return sweep


def test_a_run_whose_folder_this_node_has_missed_still_counts(laptop, disk, tmp_path):
    sweep = waiting_sweep(laptop)
    with disk.mount(tmp_path / "login") as login:
        seen = RunFolder(str(login / "root"), sweep)
        with disk.behaving(slow.Settings(delay=0, entries=0, misses=600, attributes=0)):
            assert not any(os.path.isdir(seen.member(n).path) for n in (1, 2))
        disk.set(FORGETFUL)
        laptop.release(f"{sweep}_0")
        laptop.reaches(f"{sweep}_1", "running")
        assert len(facts.of(seen, time.time())["members"]) == 3
        laptop("status", f"{sweep}_2")
        assert len(seen.members()) == 3
    laptop("cancel", sweep)


def test_a_sweep_is_cancelled_with_no_room_for_its_waiting_runs(laptop, disk):
    sweep = waiting_sweep(laptop)
    with disk.failing(errno.EDQUOT, "mkdir", path="*/runs/*"):
        assert laptop.json("status", f"{sweep}_2")["state"] == "queued"
        laptop("cancel", sweep)
        assert laptop.json("wait", sweep, status=143)["detail"] == "3 cancelled"
    late = laptop.disk.record(sweep) / "member.sh"
    subprocess.run(["sh", late, "2"], timeout=60)
    assert laptop.json("status", f"{sweep}_2")["node"] is None
    laptop("pull", sweep)
    laptop("clean", sweep)
    assert laptop.json("status", sweep)["detail"] == "3 cancelled"
