"""Failures that real programs are made to have, named from end to end."""

import subprocess

import pytest

from lab import control, nodes
from lab.layout import ALPHA, BETA, POOL
from tests.support import until

lab, heavy = pytest.mark.lab, pytest.mark.heavy
TORCH = "[environment]\npackages = ['torch==2.13.0', 'numpy']"


def cause(laptop, *words, status=None, **options):
    """The code that an attached run, `why`, and `why --log` on its log all give."""
    run = laptop.json("run", *words, status=status, **options)
    first = laptop.json("why")["findings"][0]
    assert (run["state"], run["reason"]) == ("failed", first["code"]), first
    logs = laptop("logs")
    laptop.write({"../job.log": (logs.stdout + logs.stderr).encode()})
    assert laptop.json("why", "--log", "../job.log")["findings"][0]["code"] == first["code"]
    return first["code"]


@pytest.mark.parametrize(
    ("code", "name", "text"),
    [
        ("python-package-missing", "a.py", "__import__('no_such_package')"),
        ("disk-full", "a.py", "open('/dev/full', 'wb', 0).write(b'x')"),
        ("host-out-of-memory", "a.py", "bytearray(1 << 60)"),
        ("cuda-library-missing", "a.py", "import ctypes; ctypes.CDLL('libcudart.so.7.5')"),
        (
            "port-in-use",
            "a.py",
            "from socket import *\ns = create_server(('127.0.0.1', 0))\ncreate_server(s.getsockname())",
        ),
        ("windows-line-endings", "a.sh", b"set -e\r\n\r\npython3 a.py\r\n"),
        (
            "conda-not-initialised",
            "a.sh",
            "PATH=/usr/bin:/bin\nconda activate ml\npython3 -c 'import no_such_package'",
        ),
        ("script-error", "a.sh", "no-such-program --epochs 3"),
    ],
)
def test_on_this_machine(laptop, code, name, text):
    laptop.write({name: text})
    forced = ["--force"] if code == "windows-line-endings" else []
    assert cause(laptop, *forced, name) == code


def test_a_library_of_a_newer_linux(laptop):
    laptop.write(
        {"f.c": "int f(void) { return 0; }", "g.c": "int f(void); int main() { return f(); }"}
    )
    script = """for v in 9.99 2.17; do
        echo "GLIBCXX_$v { global: f; };" > v; cc -shared -o libf.so f.c -Wl,--version-script=v
        [ -e g ] || cc -o g g.c -L. -lf
    done"""
    subprocess.run(script, shell=True, cwd=laptop.project, check=True)
    assert cause(laptop, "-e", "LD_LIBRARY_PATH=.", "./g") == "system-library-too-old"


def test_a_plain_bug_shows_the_user_s_own_line_at_once(laptop):
    source = "import json, logging\ntry: 1 / 0\nexcept Exception: logging.exception('no matter')\n"
    source += "for n in range(5): logging.warning(f'x'); print(f'epoch {n}', file=__import__('sys').stderr)\nimport lib.load"
    laptop.write({"a.py": source, "lib/load.py": "import json\njson.loads('<b>')"})
    said = laptop("run", "a.py", status=1).stderr
    assert "why: lib/load.py:2: json.decoder.JSONDecodeError: Expecting value" in said
    assert "    | json.loads('<b>')\n" in said


def test_when_it_does_not_know_it_says_so(laptop):
    status = laptop.json(
        "run", "sh", "-c", "echo a; echo 'flux failure 7'; echo b; exit 3", status=3
    )
    (finding,) = laptop.json("why")["findings"]
    assert (status["reason"], finding["code"]) == ("script-error", "unknown")
    assert ("does not know" in finding["message"], finding["evidence"]) == (
        True,
        ["flux failure 7"],
    )


@lab
def test_a_kill_near_the_memory_limit(beta):
    beta.write(
        {"a.py": "import os, time\nx = b'1' * (95 << 20)\ntime.sleep(3)\nos.kill(os.getpid(), 9)"}
    )
    assert (
        beta.json("run", "--memory", "110M", "a.py", status=137)["reason"] == "host-out-of-memory"
    )
    assert beta.json("run", "--memory", "2G", "a.py", status=137)["reason"] == "killed"


@pytest.mark.parametrize(
    ("line", "ignored"),
    [
        ("open('data/my set.csv')", "data/"),
        ("import os; open(os.path.abspath('data/my set.csv'))", "*.csv"),
        ("import subprocess; exit(subprocess.call(['cat', 'data/my set.csv']))", "data/*"),
        ("import local_settings", "local_*"),
    ],
)
def test_a_file_that_the_ignore_rules_kept_at_home(laptop, line, ignored):
    laptop.write(
        {"a.py": line, "data/my set.csv": "1", "local_settings.py": "", ".ongpuignore": ignored}
    )
    status = laptop.json("run", "a.py", status=1)
    assert status["reason"] == "file-not-shipped"
    lines = status["findings"][0]["fix"].removesuffix(" in .ongpuignore").partition("!")[2]
    laptop.write({".ongpuignore": f"{ignored}\n!" + lines.replace(" and ", "\n")})
    laptop("run", "a.py")
    laptop.write({"a.py": "open('data/never.csv')"})
    assert laptop.json("run", "a.py", status=1)["reason"] == "script-error"


def test_a_run_that_was_cut_short_is_told_how_to_go_on(laptop):
    laptop.write(
        {
            "a.py": "import sys, time\n"
            "if sys.argv[1:]: sys.exit(print('from', open('saved/step').read()))\n"
            "import os; os.mkdir('saved'); print(7, file=open('saved/step', 'w')); time.sleep(99)"
        }
    )
    first = laptop.json("run", "--time", "2s", "a.py", status=143)
    run = first["id"]
    assert first["findings"][0]["fix"].endswith(f"among its outputs, add --from {run}")
    missed = laptop.json("rerun", run, "--", "--resume", status=1)["findings"][0]
    assert missed["message"].startswith(f"saved/step is an output of {run}")
    assert missed["fix"] == f"run it again with --from {run}"
    assert laptop("rerun", run, "--from", run, "--", "--resume").stdout.split() == ["from", "7"]


def test_another_experiments_checkpoint_is_not_offered(laptop):
    script = "import sys; open('ckpt', 'r' if '--resume' in sys.argv else 'w')"
    laptop.write({"a.py": script})
    mine, other = (laptop.json("run", "a.py", lr)["id"] for lr in ("0.1", "0.001"))
    for again in ((mine, "--", "--resume"), ()):  # the second repeats the first
        missed = laptop.json("rerun", *again, status=1)["findings"][0]
        assert missed["fix"] == f"run it again with --from {mine}"
    missed = laptop.json("run", "a.py", "--resume", status=1)["findings"][0]
    assert missed["message"].startswith(f"ckpt is an output of each of {other}, {mine}")
    assert other not in missed["fix"]


def test_a_crash_that_left_it_hanging_until_its_time_limit(laptop):
    laptop("run", "--time", "2s", "sh", "-c", "python3 -c 'import no_such'; sleep 99", status=143)
    found = laptop.json("why")["findings"]
    assert [one["code"] for one in found] == ["time-limit", "python-package-missing"]


def test_a_run_that_waits(laptop, fit_gpus):
    fit_gpus("v100")
    first = laptop.detach("sleep", "999")
    laptop.reaches(first, "running")
    second = laptop.detach("true")
    found = until(lambda: [x for x in laptop.json("why", second)["findings"] if x["fix"]])
    assert [(x["code"], x["severity"]) for x in found] == [
        ("queued", "info"),
        ("gpus-held", "info"),
    ]
    assert found[1]["message"].endswith(first)


def test_bad_input(laptop):
    laptop.write({"empty.log": "", "a.zip": b"PK\x03\x04", "cut.gz": b"\x1f\x8b\x08\0"})
    for words in (["nowhere.log"], ["."], ["empty.log"], ["a.zip"], ["cut.gz"], ["a.zip", "run"]):
        assert laptop.refusal("why", "--log", *words)["fix"]
    assert laptop.refusal("why", "empty.log")["fix"] == "ongpu why --log empty.log"


@lab
def test_a_module_that_did_not_load_is_the_cause_of_a_missing_package(cluster):
    assert (
        cause(cluster, "bash", "-lc", "module load nope; python3 -c 'import no_such'")
        == "module-not-found"
    )


@lab
def test_the_network_of_a_compute_node(beta):
    assert cause(beta, "ssh", "-o", "BatchMode=yes", "b2", "true") == "ssh-between-nodes"
    beta.write({"a.py": "import urllib.request\nurllib.request.urlopen('http://data.invalid/a')"})
    assert cause(beta, "a.py") == "no-internet"


def scheduler_s_word(site, run, log="scheduler.log"):
    site("wait", run, status=None)
    path = site.disk.record(run) / log
    codes = [site.json("why", run)["findings"][0]["code"]]
    return codes + [
        x["code"] for x in until(lambda: site.json("why", "--log", path)["findings"])[:1]
    ]


@lab
def test_slurm_s_queue_and_time_limit(beta):
    first = beta.detach("--gpus", "a100:4", "sleep", "999")
    job = beta.reaches(first, "running")["scheduler_id"]
    second = beta.detach("--gpus", "a100:4", "true")
    until(lambda: "come free (Resources)" in beta("why", second).stdout)
    assert f"your own runs have GPUs on beta: {first}" in beta("why", second).stdout
    beta.ssh(f"scontrol update job={job} endtime=now+1seconds")
    assert scheduler_s_word(beta, first) == ["time-limit"] * 2


@lab
@heavy
def test_slurm_s_preemption_and_lost_node(alpha):
    run = alpha.detach("--partition", "low", "--gpus", "2", "sleep", "999")
    alpha.reaches(run, "running")
    alpha("run", "--gpus", "2", "--nodes", "2", "true")
    assert scheduler_s_word(alpha, run) == ["preempted"] * 2
    run = alpha.detach("--nodes", "2", "sleep", "999")
    until(lambda: alpha.json("status", run)["gpus"][1:])
    nodes.stop("a2")
    try:
        alpha("wait", run, status=None)
    finally:
        control.boot("a2")
        control.wait_until_ready(ALPHA)
    assert alpha.json("why", run)["findings"][0]["code"] == "node-failure"


@lab
def test_htcondor_s_own_log_of_a_missing_file(pool):
    job = "executable=/bin/true\\ntransfer_input_files=nope\\nshould_transfer_files=yes\\nlog=held.log\\nqueue"
    pool.ssh(f"rm -f held.log; printf '{job}' | condor_submit -disable")
    until(lambda: "Job was held" in pool.ssh("cat held.log"))
    found = pool.json("why", "--log", POOL.shared / "home/plain/held.log")["findings"]
    assert found[0]["code"] == "file-transfer-failed"


DIST = "import datetime, os, time, torch, torch.distributed as dist\nsoon = datetime.timedelta(seconds=3)\n"
JOINED = DIST + "dist.init_process_group('gloo')\ngroup = dist.new_group(timeout=soon)\n"
LOADER = """
import torch
class Data(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, n): {}
list(torch.utils.data.DataLoader(Data(), num_workers=1))
"""


@heavy
@pytest.mark.parametrize(
    ("code", "text", "words"),
    [
        ("cpu-only-build", "import torch; torch.ones(1).cuda()", "a.py"),
        ("rendezvous-failed", DIST + "dist.init_process_group('gloo')", "--launcher none a.py"),
        (
            "rendezvous-failed",
            DIST + "dist.init_process_group('gloo', rank=0, world_size=2, timeout=soon)",
            "a.py",
        ),
        (
            "collective-timeout",
            JOINED + "time.sleep(99 * dist.get_rank())\ndist.barrier(group)",
            "--procs 2 a.py",
        ),
        ("script-error", JOINED + "1 / dist.get_rank()\ndist.barrier()", "--procs 2 a.py"),
        ("host-out-of-memory", "import torch; torch.ones(1 << 50)", "a.py"),
        ("host-out-of-memory", LOADER.format("import os; os.kill(os.getpid(), 9)"), "a.py"),
        ("disk-full", "import torch; torch.save(torch.ones(1 << 20), '/dev/full')", "a.py"),
        (
            "shared-memory-full",
            LOADER.format("return torch.ones(1 << 22)"),
            "unshare -rm sh small.sh",
        ),
    ],
)
def test_with_pytorch(laptop, code, text, words):
    small = "mount -t tmpfs -o size=1m none /dev/shm && python a.py"
    laptop.write({"a.py": text, "ongpu.toml": TORCH, "small.sh": small})
    assert cause(laptop, "--gpus", "0", *words.split()) == code


@lab
@heavy
def test_a_script_s_own_port_does_not_hang_its_ranks(laptop):
    laptop.add(BETA).write(
        {
            "ongpu.toml": TORCH,
            "a.py": JOINED.replace("soon =", "os.environ['MASTER_PORT'] = '12355'\nsoon ="),
        }
    )
    laptop("run", "--gpus", "0", "--nodes", "2", "--time", "2m", "a.py")
