"""Bare SSH hosts, and runs on several nodes."""

import contextlib
import json

import pytest

from lab import control, nodes
from lab.layout import ALPHA, BETA, H1, H2
from ongpu import Error
from ongpu.sites import hostfile
from tests import layout
from tests.layout import UNTIL_RELEASED
from tests.support import until

HOLD = ("bash", "-c", f"echo $CUDA_VISIBLE_DEVICES; {UNTIL_RELEASED}")
lab = pytest.mark.lab


@contextlib.contextmanager
def crashed(name, cluster):
    nodes.stop(name)
    try:
        yield
    finally:
        control.boot(name)
        control.wait_until_ready(cluster)


def gpu_of(laptop, run):
    return until(lambda: laptop("logs", run).stdout).strip()


def test_hostfiles_as_mpi_and_horovod_users_have_them(tmp_path):
    text = "\ufeff# mine\r\na slots=2 max_slots=4\r\nme@b:4  # big\r\n\r\nc\r\nd\r\nd\r\n10.0.0.5:1,f:2"
    (tmp_path / "hosts").write_text(text, newline="")
    found = hostfile.read(str(tmp_path / "hosts"))
    assert {name: one.get("slots") for name, one in found.items()} == {
        "a": 2,
        "b": 4,
        "c": None,
        "d": 2,
        "10.0.0.5": 1,
        "f": 2,
    }
    assert found["b"]["ssh"] == "me@b"


@pytest.mark.parametrize(
    "text", ["a slot=2", "a slots=two", "a b", "a:0", "# none", "-oProxyCommand"]
)
def test_a_bad_hostfile(tmp_path, text):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(Error, match="hosts"):
        hostfile.read(str(tmp_path / "hosts"))


@lab
def test_fresh_vms_by_address_and_slots_against_the_gpus(laptop):
    laptop.reserve(H1)
    laptop.write({"hosts": "h1 slots=1\nh2 slots=8"})
    done = laptop(
        "site", "add", "vms", "--hostfile", "hosts", "--host", "new=noisy@10.77.0.52,192.0.2.7"
    )
    assert "h2 has 2 GPUs, not the 8 of its slots" in done.stderr
    found = laptop.json("site show", "vms")["hosts"]
    assert [one["address"] for one in found.values()] == ["10.77.0.51", "10.77.0.52", "192.0.2.7"]
    assert [row["total"] for row in laptop.json("gpus", "--on", "vms")["gpus"]] == [1, 2, 2]
    assert laptop.json("run", "--on", "vms", "--gpus", "2", "true")["node"] == "h2"


@lab
def test_four_runs_on_two_gpus_go_two_at_a_time(hosts):
    runs = [hosts.detach("--on", "vms/h1", *HOLD) for _ in range(4)]
    assert {gpu_of(hosts, run) for run in runs[:2]} == {"0", "1"}
    assert [run["state"] for run in hosts.json("ls")["runs"]] == ["running"] * 2 + ["queued"] * 2
    row = hosts.json("gpus", "--on", "vms/h1")["gpus"][0]
    assert (row["free"], row["total"], row["waiting"]) == (0, 2, 2)
    for run in runs[:2]:
        hosts.release(run)
    assert {gpu_of(hosts, run) for run in runs[2:]} == {"0", "1"}


@lab
def test_runs_go_to_the_host_that_has_free_gpus(hosts):
    runs = [hosts.detach(*HOLD) for _ in range(4)]
    assert len({(hosts.reaches(run, "running")["node"], gpu_of(hosts, run)) for run in runs}) == 4
    refusal = hosts.refusal("run", "--nodes", "2", "true")
    assert refusal["code"] == "gpus-busy"
    assert all(f"run {run} of plain" in " ".join(refusal["evidence"]) for run in runs)


@lab
def test_two_accounts_never_share_a_gpu(hosts, second_laptop):
    run = hosts.detach("--on", "vms/h1", "--gpus", "2", *HOLD)
    gpu_of(hosts, run)
    second_laptop("site", "add", "theirs", "--ssh", "noisy@h1", "--default")
    waiting = second_laptop.detach("true")
    until(lambda: f"run {run} of plain" in (second_laptop.json("status")["detail"] or ""))
    hosts.release(run)
    second_laptop("wait", waiting)


@lab
def test_one_dead_host_does_not_stop_the_others(hosts):
    with crashed("h2", H2):
        done = hosts("run", "hostname")
        assert (done.stdout, "cannot reach vms/h2" in done.stderr) == ("h1\n", True)
        rows = {line.split()[0]: line.split()[1] for line in hosts("gpus").stdout.splitlines()}
        assert rows == {"SITE": "GPU", "local": "none", "vms/h1": "Tesla", "vms/h2": "unreachable"}
        assert hosts.refusal("run", "--nodes", "2", "true")["fix"] == "--nodes 1"


@lab
def test_gpus_counts_what_is_free_and_who_waits_on_slurm(beta):
    beta.reaches(beta.detach("--gpus", "3", *HOLD), "running")
    beta.detach("--gpus", "2", "true")
    rows = {
        row["type"]: (row["free"], row["total"], row["waiting"])
        for row in beta.json("gpus", "--on", "beta")["gpus"]
    }
    assert rows == {"a100": (1, 4, 1), "k20": (1, 1, 1)}
    until(lambda: "a100  40G" in beta("gpus", "--on", "beta").stdout)  # which that run has seen


@pytest.fixture(params=["hosts", ALPHA, BETA], ids=["hosts", "slurm-22.05", "slurm-24.11"])
def two_nodes(request, laptop):
    return (
        request.getfixturevalue("hosts") if request.param == "hosts" else laptop.add(request.param)
    )


@lab
@pytest.mark.heavy_on(ALPHA)
def test_code_environment_and_inputs_reach_every_node_and_they_reach_each_other(two_nodes):
    program = """
        import os, six, socket, time
        rank, place = os.environ["NODE_RANK"], (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        link = socket.socket()
        if rank == "0":
            link = socket.create_server(("", place[1])).accept()[0]
        while rank == "1" and link.connect_ex(place):
            link = socket.socket()
        link.send(rank.encode())
        print(six.__version__, open("input").read().strip(), "heard", link.recv(1).decode())
        open("from-" + rank, "w").close()
    """
    first = two_nodes.json("run", "sh", "-c", "echo given > input")["id"]
    two_nodes.write({"a.py": program, "requirements.txt": "six==1.16.0"})
    assert "--launcher none" in two_nodes.refusal("run", "--nodes", "2", "a.py")["fix"]
    done = two_nodes("run", "--nodes", "2", "--launcher", "none", "--from", first, "a.py")
    assert sorted(done.stdout.splitlines()) == [
        "[node 0] 1.16.0 given heard 1",
        "[node 1] 1.16.0 given heard 0",
    ]
    run = two_nodes.json("status")["id"]
    assert sorted(path.name for path in (two_nodes.project / "ongpu-runs" / run).iterdir()) == [
        "from-0",
        "from-1",
    ]
    assert len(two_nodes.json("ls")["runs"]) == 2


@lab
@pytest.mark.parametrize("rank", [0, 1])
def test_the_first_failure_stops_the_rest_and_is_the_one_reported(two_nodes, rank):
    script = f"[ $NODE_RANK = {rank} ] && exit 7; trap 'exit 1' TERM; sleep 999 & wait"
    status = two_nodes.json("run", "--nodes", "2", "bash", "-c", script, status=7)
    assert status["detail"] == f"node {rank}: the command exited with status 7"


@lab
def test_outputs_that_cannot_reach_the_first_host_are_no_success_and_are_kept(hosts):
    script = "if [ $NODE_RANK = 0 ]; then touch $RUNS/$ONGPU_RUN_ID/attempt-1/node-1; else sleep 1; touch model; fi"
    assert (
        hosts.json(
            "run",
            "--nodes",
            "2",
            "-e",
            f"RUNS={hosts.site_root}/{layout.RECORDS}",
            "bash",
            "-c",
            script,
            status=125,
        )["reason"]
        == "file-transfer-failed"
    )
    assert until(lambda: hosts("pull") and list(hosts.project.glob("ongpu-runs/*/node-1/model")))


@lab
def test_a_host_that_dies_or_a_cancellation_frees_the_others(hosts):
    def started():
        run = hosts.detach("--nodes", "2", "--gpus", "2", *HOLD)
        until(lambda: hosts("logs").stdout.count("\n") == 2)
        return run

    def free():
        return [row["free"] for row in hosts.json("gpus", "--on", "vms")["gpus"]]

    hosts("cancel", started())
    until(lambda: free() == [2, 2])
    started()
    with crashed("h2", H2):
        assert hosts.json("wait", status=137)["reason"] == "node-failure"
    assert free() == [2, 2]


@lab
def test_the_first_host_listens_only_on_its_own_address(hosts):
    hosts("run", "--nodes", "2", "true")
    (path,) = hosts.disk.find("record", "attempt-1/team.json")
    assert json.loads(path.read_text())["address"] == H1.login.address
    agent = f"{hosts.site_root}/{layout.PLACES['agent']}"
    listens = "import sys; __file__ = sys.argv[1] + '/__main__.py'; exec(open(__file__).read().partition('from ongpu_agent.main')[0]); from ongpu_agent.supervisor.handshake import Gate; print(Gate('h1', '').listener.getsockname()[0])"
    assert hosts.ssh(f'python3 -c "{listens}" {agent}') == H1.login.address + "\n"
