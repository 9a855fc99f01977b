"""Logins as centres really have them."""

import json
import os
import subprocess
import sys
import tomllib

import pytest

from lab import nodes
from lab.layout import ALPHA, BETA, POOL
from lab.logins import STRICT_PORT
from ongpu.environments import tools
from ongpu.sites import config, ssh
from tests.layout import UNTIL_RELEASED
from tests.support import REPOSITORY, until

pytestmark = pytest.mark.lab


def test_site_add_finds_slurm_its_gpus_and_a_scratch_folder(laptop):
    laptop.reserve(BETA)
    site = laptop.json("site add", "iris", "--ssh", "beta")
    assert (site["scheduler"], site["root"]) == ("slurm", "/scratch/plain/ongpu")
    found = {
        part["name"]: [(g["type"], g["count"]) for node in part["nodes"] for g in node["gpus"]]
        for part in site["partitions"]
    }
    assert found["gpu"] == [("a100", 4)]
    assert found["old"] == [("k20", 1)]
    assert (BETA.shared / "scratch/plain/ongpu").stat().st_mode & 0o777 == 0o700


def test_root_takes_the_sites_variables(laptop):
    site = laptop.json(
        "site add", "m3", "--ssh", "noisy@alpha", "--root", "/scratch/science/$USER/x"
    )
    assert site["root"] == "/scratch/science/noisy/x"
    assert (
        "cannot write"
        in laptop.refusal("site add", "no", "--ssh", "alpha", "--root", "/opt/x")["message"]
    )
    assert [site["name"] for site in laptop.json("site ls")["sites"]] == ["local", "m3"]


@pytest.mark.parametrize("where", [ALPHA, BETA], ids=["22.05", "24.11"])
def test_an_awkward_root(laptop, where):
    laptop.add(where, root=f'/scratch/plain/my é "run\'s" 50%j #{os.urandom(3).hex()}')
    laptop.write({"requirements.txt": "six", "a.py": "import six; print(six.PY3)"})
    assert laptop("run", "a.py").stdout == "True\n"
    assert len(laptop.disk.find("record", "scheduler.log")) == 1


@pytest.mark.parametrize(("user", "host"), [("noisy", None), ("plain", "behind-jump")])
def test_tcsh_noisy_start_up_files_and_jump_hosts(laptop, user, host):
    laptop.add(ALPHA, user, host)
    assert laptop("run", "echo", "a!b").stdout == "a!b\n"


def test_an_unknown_host_key_is_not_accepted(laptop):
    refusal = laptop.refusal("site add", "x", "--ssh", "unknown-key")
    assert (refusal["code"], "host key" in refusal["message"]) == ("login-needed", True)


def test_one_code_serves_many_commands(laptop):
    root = f"/scratch/otp/{os.urandom(4).hex()}"
    laptop.with_a_code(
        "alpha", "site", "add", "safe", "--ssh", "otp@alpha", "--root", root, "--default"
    )
    assert laptop("run", "whoami").stdout == "otp\n"
    ssh.log_out(config.load("safe"))
    assert laptop.refusal("run", "true")["fix"] == "ongpu site login safe"
    listing = laptop.json("ls")
    assert [finding["code"] for finding in listing["findings"]] == ["login-needed"]
    assert [run["state"] for run in listing["runs"]] == ["succeeded"]
    laptop.with_a_code("alpha", "site", "login", "safe")
    assert laptop("logs").stdout == "otp\n"


def test_following_goes_on_after_the_link_drops(beta):
    script = f"seq 3; {UNTIL_RELEASED}; seq 4 6"
    client = beta.start("run", "bash", "-c", script)
    assert client.stdout.readline() == b"1\n"
    run = beta.json("status")["id"]
    control_path = f"ControlPath={ssh.socket_path(config.load('beta'))}"
    subprocess.run(["ssh", "-o", control_path, "-O", "exit", "beta"], check=True)
    beta.release(run)
    assert client.stdout.read() == b"2\n3\n4\n5\n6\n"
    assert client.wait() == 0


def test_an_unreachable_site_gives_unknown(beta):
    run = beta.detach("sleep", "99")
    beta.reaches(run, "running")
    beta("site", "set", "beta", "ssh=beta:1")
    status = beta.json("status")
    assert (status["state"], status["reason"]) == ("unknown", "site-unreachable")
    assert "last seen running" in status["detail"]
    assert [(one["id"], one["state"]) for one in beta.json("ls")["runs"]] == [(run, "unknown")]
    beta("site", "set", "beta", "ssh=plain@beta")


@pytest.mark.parametrize(
    ("where", "account"), [(ALPHA, "physics"), (POOL, None)], ids=["slurm", "htcondor"]
)
def test_only_slurm_takes_its_defaults_from_the_profile(laptop, where, account):
    laptop.reserve(where)
    profile = where.shared / "home/plain/.bash_profile"
    profile.write_text("export SBATCH_ACCOUNT=physics\n")
    try:
        laptop.add(where)
    finally:
        profile.unlink()
    stored = tomllib.loads((laptop.home / f"config/sites/{where.name}.toml").read_text())
    assert stored.get("resources", {}).get("account") == account


@pytest.mark.parametrize("where", [ALPHA, POOL], ids=["slurm", "htcondor"])
def test_on_the_login_node_itself(laptop, where):
    laptop.add(where)
    version = nodes.on(
        where.name, "python3 -c 'import sys; print(*sys.version_info[:2], sep=\".\")'"
    )
    install = ["pip", "install", "--python-version", version.strip(), "--python", sys.executable]
    done = tools.uv_here(
        *install, "--target", str(laptop.root / "client"), str(REPOSITORY), index=True
    )
    assert done.returncode == 0, done.stderr
    setting = f"export PYTHONPATH={laptop.site_root}/client ONGPU_HOME={laptop.site_root}/home"
    # What an enclosing shell has set must not override the job's own lines.
    setting += "; export SBATCH_JOB_NAME=x SBATCH_TIMELIMIT=bad; mkdir -p ~/empty; cd ~/empty"

    def there(words):
        return json.loads(laptop.ssh(f"{setting}; python3 -m ongpu {words}"))

    assert there("run --json true")["findings"][0]["code"] == "login-node"
    assert there(f"site add --json here --root {laptop.site_root}")["ssh"] is None
    run = there("run --json --on here true")
    assert (run["state"], run["node"] in [node.name for node in where.compute]) == (
        "succeeded",
        True,
    )
    assert laptop.json("status", run["id"])["state"] == "succeeded"
    if where is ALPHA:
        inside = f"{setting}; srun --gres=gpu:1 python3 -m ongpu run --json true"
        assert json.loads(laptop.ssh(inside))["request"]["gpus"] == 1


@pytest.mark.parametrize("host", ["behind-code", "behind-command", "behind-two"])
def test_a_jump_host_that_wants_a_code_gets_no_empty_one_and_waits_for_a_person(laptop, host):
    def wrong_answers():
        return nodes.on("beta", "grep -c 'PAM: Authentication failure' /var/log/sshd.log || true")

    laptop.reserve(ALPHA), laptop.reserve(BETA)
    before, root = wrong_answers(), f"/scratch/plain/{os.urandom(4).hex()}"
    # A host of a list gets 4 s to connect.
    words = ("site", "add", "far", "--host", f"far={host}", "--root", root)
    laptop.with_a_code("beta", *words, seconds_to_type=5 * (host == "behind-code"))
    assert laptop.json("ls", "--on", "far")["findings"] == []
    ssh.log_out(config.load("far/far"))
    findings = laptop.json("ls")["findings"]
    assert [x["fix"] for x in findings] == ["ongpu site login far"], findings
    assert laptop.refusal("run", "--on", "far", "true")["code"] == "login-needed"
    assert wrong_answers() == before


@pytest.fixture
def strict(laptop):
    """An sshd that bans an address after failed logins, as it does by default. Returns its log."""
    laptop.reserve(ALPHA), laptop.reserve(BETA)
    options = f"-p {STRICT_PORT} -o PerSourcePenalties=yes -o PidFile=/run/strict.pid"
    nodes.on("beta", f"rm -f /run/strict.*; /usr/sbin/sshd {options} -E /run/strict.log")
    until(lambda: nodes.on("beta", "cat /run/strict.pid || true"))
    yield lambda: nodes.on("beta", "cat /run/strict.log")
    nodes.on("beta", "p=$(cat /run/strict.pid); kill $p; while [ -e /run/strict.pid ]; do :; done")


def test_commands_that_cannot_ask_for_a_code_do_not_get_the_address_banned(laptop, strict):
    root = f"/scratch/otp/{os.urandom(4).hex()}"
    laptop.with_a_code("beta", "site", "add", "safe", "--ssh", "otp@strict", "--root", root)
    ssh.log_out(config.load("safe"))
    together = [laptop.start("run", "--json", "--on", "safe", "true") for _ in range(5)]
    answers = [json.loads(one.communicate()[0]) for one in together]
    answers += [laptop.json("ls") for _ in range(5)]
    assert {x["fix"] for one in answers for x in one["findings"]} == {"ongpu site login safe"}
    assert "does not try again" in answers[-1]["findings"][0]["evidence"][-1]
    assert "penalty" not in strict()
    laptop.with_a_code("beta", "site", "login", "safe")
    assert laptop.json("ls")["findings"] == []


def test_hosts_behind_one_jump_host_do_not_each_try_it(laptop, strict):
    hosts = {f"h{n}": {"ssh": f"behind-strict-{n}", "root": "/scratch/plain/x"} for n in range(6)}
    config.update("far", {("hosts", n, key): h[key] for n, h in hosts.items() for key in h})
    for _ in range(2):
        findings = laptop.json("ls")["findings"]
        assert {x["fix"] for x in findings} == {"ongpu site login far"}, findings
    assert "penalty" not in strict()


def test_a_key_that_works_again_is_tried_at_once_by_site_login(laptop):
    laptop.add(ALPHA, "limited")
    keys = laptop.site_home / ".ssh/authorized_keys"
    ssh.log_out(config.load("alpha"))
    keys.rename(keys.with_suffix(".off"))
    try:
        fixes = [laptop.refusal("run", "true")["fix"] for _ in range(3)]
    finally:
        keys.with_suffix(".off").rename(keys)
    assert ["work, in a terminal" in fix for fix in fixes] == [True, True, False]
    laptop(*fixes[-1].split()[1:])
    assert laptop.json("ls")["findings"] == []
