"""Real packages, sudo and sshd, on hosts that are made anew for each test."""

import io
import json
import re

import numpy as np
import pexpect
import pytest

from lab import bare, control, nodes
from lab.layout import BETA, V1, V2
from lab.shell import STATE
from tests.provision import archives
from tests.support import ONGPU, until
from tests.web.platform import Platform, digit_images

pytestmark = pytest.mark.lab
SOFTMAX = """
    import pathlib, sys
    import numpy as np
    from PIL import Image
    paths = sorted(pathlib.Path("images").glob("*/*.png"))
    x = np.stack([np.asarray(Image.open(p)).ravel() / 255 for p in paths])
    y, w = np.eye(10)[[int(p.parent.name) for p in paths]], np.zeros((x.shape[1], 10))
    for _ in range(int(sys.argv[1])):
        p = np.exp(x @ w)
        w += x.T @ (y - p / p.sum(1, keepdims=True)) / len(x)
    np.save("model.npy", w)
"""


def changes(document):
    assert document["ok"], document
    return [len(host["changed"]) for host in document["hosts"]]


@pytest.mark.heavy
def test_bare_hosts_become_a_pool_that_a_platform_trains_on(vms):
    setup = ("hosts setup", "vms", "--htcondor")
    assert "--yes" in vms.refusal(*setup)["fix"]
    planned = vms.json(*setup, "--dry-run")
    assert (changes(planned), nodes.on("v2", "ls /usr/sbin /etc/condor/*").count("ongpu")) == (
        [0, 0],
        0,
    )
    done = vms.json(*setup, "--yes")
    assert [x["changed"] for x in done["hosts"]] == [x["plan"] for x in planned["hosts"]]
    assert (done["findings"], done["site"]) == ([], "vms-pool")
    assert changes(vms.json(*setup)) == [0, 0]
    assert vms.refusal("run", "true")["fix"] == "--on vms-pool"
    told = "echo $CUDA_VISIBLE_DEVICES $GPU_DEVICE_ORDINAL; python3 -c 'import os; print(len(os.sched_getaffinity(0)))'"
    seen = vms(
        "run", "--on", "vms-pool", "--gpus", "k20m:1", "--cpus", "1", "sh", "-c", told
    ).stdout
    assert re.fullmatch(r"(GPU-\w+) \1\n1\n", seen), seen
    assert "Failed to authenticate" in nodes.on(
        "h2", f"! condor_status -pool {V1.login.address} 2>&1"
    )

    hold = ("--on", "vms-pool", "--gpus", "0", "--cpus", "1", "--constraint", 'Machine == "v2"')
    peek = "id -un; echo $PWD; ls /var/lib/condor/execute/*/root/runs 2>&-; sleep 99"
    first = vms.detach(*hold, "sh", "-c", peek)
    until(lambda: first in vms("logs", first).stdout.split())
    second = vms.detach(*hold, "sh", "-c", peek)
    seen = until(lambda: second in (words := vms("logs", second).stdout.split()) and words)
    accounts = {seen[0], vms("logs", first).stdout.split()[0]}
    assert (len(accounts), all("condor-slot" in x for x in accounts), first in seen) == (
        2,
        True,
        False,
    )
    vms("cancel", first, second)

    vms.add(BETA)
    job = "command = 'train.py {steps}'\nparameters.steps = 1\nuploads = ['images']\nresources.gpus = 2\n"
    vms.write({"ongpu.toml": job, "train.py": SOFTMAX, "requirements.txt": "numpy\npillow"})
    images, x, y = digit_images()
    with Platform(vms, "--job", "classify=.", "--on", "vms-pool,beta") as platform:
        platform.upload("set", images)
        for busy, gpus, free in (("beta", 4, "vms-pool"), ("vms-pool", 2, "beta")):
            hog = vms.detach("--on", busy, "--gpus", gpus, "--file", "/dev/null", "sleep", "600")
            vms.reaches(hog, "running")
            until(lambda: not vms.json("gpus", "--on", busy)["gpus"][0]["free"])  # noqa: B023
            run = platform.submit(busy, parameters={"steps": 300}, uploads={"images": "set"})
            assert (run["site"], platform.ended(run["id"])["state"]) == (free, "succeeded")
            model = platform.get(f"runs/{run['id']}/outputs/model.npy").content
            assert ((x @ np.load(io.BytesIO(model))).argmax(1) == y).mean() > 0.75
            vms("cancel", hog)


@pytest.mark.heavy
def test_digits_trains_on_that_pool_also_after_a_reboot(vms):
    vms("hosts", "setup", "vms", "--htcondor", "--yes")
    for name in ("v1", "v2"):
        nodes.stop(name)
        control.boot(name)
    control.wait_until_ready(V1)
    control.wait_until_ready(V2)
    until(lambda: len(vms.json("gpus", "--on", "vms-pool")["gpus"]) == 2)
    assert changes(vms.json("hosts setup", "vms", "--htcondor")) == [0, 0]
    assert vms("run", "--on", "vms-pool", "--nodes", "2", "hostname").stdout.count(" v") == 2
    vms("example", "digits")
    vms("run", "--on", "vms-pool", "--gpus", "0", cwd="digits")  # the lab's GPUs compute nothing
    (metrics,) = vms.project.glob("digits/ongpu-runs/*/metrics.json")
    assert json.loads(metrics.read_text())["test_accuracy"] >= 0.97


def test_mesh_and_cudnn(vms, tmp_path):
    cuda = "mkdir -p /usr/local/cuda-{0}/lib64; touch /usr/local/cuda-{0}/lib64/libcudart.so.{0}.1"
    nodes.on("v1", cuda.format("10.1") + "; su plain -c 'echo Compression yes > ~/.ssh/config'")
    nodes.on("v2", cuda.format("10.0"))
    newer, wanted = (archives.cudnn(tmp_path, x, "10.1") for x in ("7.6.5", "7.6.4"))
    setup = ("hosts setup", "vms", "--mesh", "--yes", "--cudnn")
    refusal = vms.refusal(*setup, wanted)
    assert refusal["message"].endswith("is for CUDA 10.1, and gpu2 has CUDA 10.0")
    assert "gpu" not in nodes.on("v1", "cat /etc/hosts")
    nodes.on("v2", cuda.format("10.1"))
    assert all(changes(vms.json(*setup, newer)))
    assert changes(vms.json(*setup, wanted)) == [1, 1]
    assert changes(vms.json(*setup, wanted)) == [0, 0]
    load = "python3 -c \"import ctypes; print(ctypes.CDLL('libcudnn.so.7').cudnnGetVersion())\""
    assert vms("run", "--on", "vms/gpu1", "ssh", "gpu2", f"hostname; {load}").stdout == "v2\n764\n"
    kept = nodes.on(
        "v1",
        "cat /var/backups/ongpu/*/etc/hosts ~plain/.ssh/config.before-*; ls /var/backups/ongpu/*/usr/local/*/lib64",
    )
    assert (
        kept.startswith("127.0.0.1 localhost\n127.0.1.1 v1\nCompression yes\n")
        and "libcudnn.so.7.6.5" in kept
    )
    own_key = (STATE / "user_key").read_text().splitlines()[3]
    assert not nodes.on("v2", f"grep -rlF '{own_key}' /home /scratch /etc /root /tmp || true")
    assert "ongpu-vms" not in str(
        [path.read_bytes() for path in vms.home.rglob("*") if path.is_file()]
    )


@pytest.mark.heavy
def test_cudnn_in_its_new_layout(vms, tmp_path):
    nodes.on(
        "v1",
        "cd /usr/local; mkdir -p cuda-12.4/targets/x/lib; ln -s targets/x/lib cuda-12.4/lib64; ln -s cuda-12.4 cuda; touch cuda/lib64/libcudart.so.12.4.127; echo /usr/local/cuda/targets/x/lib > /etc/ld.so.conf.d/000_cuda.conf",
    )
    setup = ("hosts setup", "vms/gpu1", "--yes", "--cudnn")
    assert (
        "aarch64"
        in vms.refusal(*setup, archives.cudnn(tmp_path, "8.9.6", "12", machine=b"\xb7\0"))[
            "message"
        ]
    )
    path = archives.cudnn(tmp_path, "8.9.7", "12")
    assert all(changes(vms.json(*setup, path))) and changes(vms.json(*setup, path)) == [0]
    assert (
        nodes.on("v1", "cd /usr/local/cuda; stat -Lc '%U %a' lib64/libcudnn.so include/*")
        == "root 644\n" * 2
    )


@pytest.mark.heavy
def test_docker(vms):
    failed = vms.json("hosts setup", "vms/gpu2", "--yes", "--docker", "19.03", status=125)
    assert failed["findings"][0]["fix"].startswith("--docker 26.")
    setup = ("hosts setup", "vms", "--yes", "--docker", "26", "--htcondor")
    # The lab's cgroups are read-only, so no container starts.
    assert {one["code"] for one in vms.json(*setup)["findings"]} == {"no-container-runtime"}
    for words in (setup, setup[:-1], (*setup[:3], "--htcondor")):
        assert changes(vms.json(*words)) == [0, 0]
    said = nodes.on("v2", "apt-mark showhold; docker compose version; sudo -u condor docker info")
    assert re.search(
        r"docker.io\nDocker Compose.*Server Version: 26.*Runtimes:[^\n]*nvidia", said, re.S
    )
    settings = json.loads(nodes.on("v2", "cat /etc/docker/daemon.json"))
    assert settings.items() > bare.DOCKER.items() and settings["log-opts"]["max-file"] == "5"


def test_sudo_with_a_password_and_without_the_right(vms):
    for user in ("limited", "noisy"):
        vms("site", "add", user, "--host", f"a={user}@v1", "--host", f"b={user}@v2")
        assert vms.refusal("hosts setup", user, "--mesh")["code"] == "no-root"
    nodes.on("v2", "rm /etc/fake-nvml")
    child = pexpect.spawn(
        ONGPU, ["hosts", "setup", "noisy", "--mesh"], env=vms.env, encoding="utf-8", timeout=60
    )
    for password in ("wrong", bare.SUDO_PASSWORD):
        child.expect("sudo password of noisy on a")
        child.sendline(password)
    child.expect(r"(?s)b has no NVIDIA card.*nvidia-driver.*Go ahead")
    child.sendline("y")
    child.expect("made 10 changes")
    assert "ecret" not in nodes.on("v2", "cat /etc/hosts ~noisy/.ssh/*")
