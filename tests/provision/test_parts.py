import json
import re
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ongpu.model.findings import Error
from ongpu.model.progress import Progress
from ongpu.provision import cudnn, cudnn_archive, docker, htcondor, operations
from ongpu.provision.engine import Deployment
from ongpu.provision.machine import Machine
from ongpu.sites import config
from ongpu.sites.connection import Answer, Connection
from tests.provision import archives


@pytest.mark.parametrize(
    ("version", "cuda"), [("7.6.4", "10.1"), ("8.9.7", "12"), ("8.3.2", "11.5")]
)
def test_both_layouts_are_read(tmp_path, version, cuda):
    path = archives.cudnn(tmp_path, version, cuda)
    # As browsers save them.
    found = cudnn_archive.read(path.rename(tmp_path / f"{path.stem} (1).solitairetheme8"))
    assert (found.version, found.cuda, len(found.content)) == (version, cuda, 4)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "no whole tar"),
        (lambda path: path.write_text("<html>Log in first</html>"), "no whole tar"),
        (lambda path: path.unlink(), "cannot be read"),
        (lambda path: path.rename(path.with_name("cudnn.tgz")), "which CUDA"),
        ({"cuda/../../etc/x": b""}, "NVIDIA's archives do not"),
        ({"cuda/lib64/libcudnn_x.so": "/etc/shadow"}, "NVIDIA's archives do not"),
        ({"cuda/lib64": ".."}, "NVIDIA's archives do not"),
        ({"cuda/include/cudnn.h": b""}, "does not hold"),
    ],
)
def test_what_is_no_cudnn_is_refused(tmp_path, change, said):
    path = archives.cudnn(tmp_path, "7.6.4", "10.1", () if callable(change) else change)
    if callable(change) and hasattr(moved := change(path), "name"):
        path = moved
    with pytest.raises(Error, match=said):
        cudnn_archive.read(path)


def test_which_cuda_a_cudnn_goes_into():
    found = [cudnn.Cuda(x, "", "") for x in ((12, 4), (10, 0), (11, 8), (11, 2))]
    chosen = [cudnn.matching(x, found) for x in ("10.1", "10.0", "11.2", "11.5", "12", "13")]
    assert [x and x.version for x in chosen] == [None, (10, 0), (11, 2), (11, 8), (12, 4), None]


@given(st.text("ab #\r\n"), st.booleans())
def test_a_block_leaves_the_rest_as_it_is(old, first):
    once = operations.block(["one"], "b", first)(operations.block(["x"], "a", first)(old))
    assert operations.block(["one"], "b", first)(once) == once
    assert operations.block(["two"], "b", first)(once) == once.replace("\none\n", "\ntwo\n")
    assert old in once and "\nx\n" in once


def test_hosts_that_share_a_home_never_tear_a_file(laptop):
    machines = [Machine(Connection(config.load("local"))) for _ in range(4)]
    paths = [laptop.project / str(number) for number in range(12)]
    for path in paths:
        path.write_text("mine\n")
    steps = [operations.file("", str(x), operations.block([x.name], "a"), own=True) for x in paths]
    deployment = Deployment(dict.fromkeys(machines, steps))
    deployment.plan()
    assert deployment.carry_out(Progress())[1] == []
    assert [x.read_text().splitlines()[::2] for x in paths] == [["mine", x.name] for x in paths]
    assert [x.read_text() for x in laptop.project.glob("*.before-*")] == ["mine\n"] * 12


def test_docker_versions():
    wanted = ("", "26", "26.1", "26.1.4", "2", "5", "26.10")
    assert [docker.is_of("5:26.1.4-1~debian.12", x) for x in wanted] == [True] * 4 + [False] * 3


class Rocky(Machine):
    """No RHEL can be had, so this one says that it has nothing, and notes what it is told."""

    def __init__(self):
        self.name = self.hostname = "r1"
        self.cpus = 4
        self.system, self.version, self.family, self.kin = "rocky", "9.4", "rhel", ["rocky"]
        self.gpus = SimpleNamespace(cards=[SimpleNamespace(uuid="GPU-1")], condor=[])
        self.told, self.last_words = [], []

    def run(self, script, as_root=True, given=None):
        assert subprocess.run(["sh", "-n", "-c", script]).returncode == 0, script
        self.told.append(script)
        so_far = "\n".join(self.told)
        if script.startswith("[ -e /"):
            return Answer(44, "", "")
        if listed := re.search(r"showduplicates.* (docker-\S+)", script):
            rows = (f"{listed[1]}.x86_64  3:{x}-1.el9  stable\n" for x in ("26.1.4", "27.0.1"))
            return Answer(0, "".join(rows) * ("docker-ce.repo" in so_far), "")
        if script.startswith("rpm -q --qf") and "docker-ce" in script and "docker-ce-3:" in so_far:
            return Answer(0, "26.1.4", "")
        lacks = r"rpm -q --qf|test |command -v docker|docker comp|grep|firewall|systemctl is-|id -"
        return Answer(int(bool(re.match(lacks, script))), "", "")


def test_the_commands_for_the_rhel_family():
    rocky = Rocky()
    deployment = Deployment({rocky: docker.steps(rocky, "26") + htcondor.steps([rocky])[rocky]})
    deployment.plan()
    assert not [x for x in rocky.told if " install " in x]
    assert deployment.carry_out(Progress())[1] == []
    in_order = (
        "linux/centos/docker-ce.repo",
        "docker-ce-3:26.1.4-1.el9 docker-ce-cli-3:26.1.4-1.el9",
        "docker-compose-plugin",
        "versionlock add docker-ce docker-ce-cli",
        "nvidia-container-toolkit.repo",
        "epel-release",
        "htcondor-release-current.el9",
        "dnf install -y condor",
    )
    assert re.search(".*".join(map(re.escape, in_order)), "\n".join(rocky.told), re.S), rocky.told


def test_dockers_own_settings_stay():
    def edited(old):
        return docker._settings(SimpleNamespace(name="a", gpus=SimpleNamespace(cards=[])), old)

    assert edited(own := '{ "log-driver":"journald" }') == own
    assert json.loads(edited('{"log-opts": {"max-size": "1g"}}'))["log-opts"] == {
        "max-size": "1g",
        "max-file": "5",
    }
    for broken in ("{", "[]", '{"log-opts": 1}'):
        with pytest.raises(Error, match="not as Docker reads it"):
            edited(broken)


def test_refusals_that_need_no_host(laptop):
    for words, fix in (("--mesh", "--hostfile"), ("--docker latest", "26.1")):
        assert fix in laptop.refusal("hosts setup", "local", *words.split())["fix"]
    (finding,) = laptop.json("hosts setup", "local")["findings"]
    assert (finding["code"], "nvidia-driver" in finding["fix"]) == ("driver-missing", True)
