import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from lab import control, fake_slurm, gpus, nodes, slow
from lab.layout import ALPHA, BETA, H1, H2, POOL, TOWER, V1, V2
from lab.shell import STATE
from lab.software import REGISTRY
from tests import layout
from tests.support import CACHE, Laptop, from_conda, wheel

# A shell's background job ignores Ctrl-C, and so would every command that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")
# Each `python3` through pyenv's shims costs a tenth of a second, and the tests start thousands.
os.environ["PATH"] = re.sub(r"[^:]*/shims(?=:|$)", f"{sys.base_prefix}/bin", os.environ["PATH"])
# A site whose scheduler the quicker tests meet on another one.
TWIN = [pytest.mark.lab, pytest.mark.heavy]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests take turns at a cluster, so each cluster's tests go to one worker."""
    for item in filter(lambda item: item.get_closest_marker("lab"), items):
        values = getattr(item, "callspec", None) and item.callspec.params.values()
        named = [getattr(value, "name", value) for value in values or ()] + list(item.fixturenames)
        if any(mark.args[0].name in named for mark in item.iter_markers("heavy_on")):
            item.add_marker(pytest.mark.heavy)
        named += ["beta"] if "slow-slurm" in named else []
        group = next(
            (n for n in ("beta", "pool", "tower", "h1", "hosts", "vms") if n in named), "alpha"
        )
        item.add_marker(
            pytest.mark.xdist_group("hosts" if group in ("tower", "h1", "vms") else group)
        )


def lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this needs {what}")


@pytest.fixture(scope="session")
def _home_without_a_profile(tmp_path_factory):
    """Tests kill login shells, and a profile that is cut short can leave a lock, as pyenv's does."""
    home = tmp_path_factory.mktemp("user")
    for name in (".config", ".cache"):  # for the developer's package index, and for speed
        (Path.home() / name).mkdir(exist_ok=True)
        (home / name).symlink_to(Path.home() / name)
    return home


@pytest.fixture(autouse=True)
def _own_world(tmp_path, monkeypatch, request, _home_without_a_profile):
    monkeypatch.setenv("HOME", str(_home_without_a_profile))
    monkeypatch.setenv("ONGPU_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("UV_CACHE_DIR", str(CACHE / "uv"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    for name in [name for name in os.environ if name.startswith(("AWS_", "OCI_"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "OCI_CLI_CONFIG_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the same on a machine that has GPUs
    if request.node.get_closest_marker("lab"):
        if not nodes.is_up("alpha"):
            pytest.fail("the lab is not up: run `make test-lab`, or `python -m lab up`")
        monkeypatch.setenv("PATH", f"{STATE}/bin:{os.environ['PATH']}")


@pytest.fixture
def laptop(_own_world, tmp_path, request):
    # What every kind of site must do is shown with the installed command.
    is_installed = request.node.get_closest_marker("lab") and request.path.stem == "test_contract"
    one = Laptop(tmp_path, may_fork=not is_installed)
    if not request.node.get_closest_marker("new_root"):
        one.disk.seed_bytecode()
    yield one
    one.close()
    if request.node.get_closest_marker("heavy"):  # a framework takes up to 6 GB in each root
        for root in {one.root, one.home / "local"}:
            shutil.rmtree(root / layout.ENVIRONMENTS, ignore_errors=True)


@pytest.fixture
def second_laptop(_own_world, tmp_path):
    one = Laptop(tmp_path / "second")
    yield one
    one.close()


@pytest.fixture
def alpha(laptop):
    return laptop.add(ALPHA)


@pytest.fixture
def beta(laptop):
    return laptop.add(BETA)


@pytest.fixture(params=[ALPHA, BETA], ids=["slurm-22.05", "slurm-24.11"])
def cluster(request, laptop):
    return laptop.add(request.param)


SITES = [
    "local",
    "python-3.6",
    pytest.param(ALPHA, id="slurm-22.05", marks=TWIN),
    pytest.param(BETA, id="slurm-24.11", marks=pytest.mark.lab),
    pytest.param(H1, id="ssh-host", marks=pytest.mark.lab),
    pytest.param(TOWER, id="htcondor-shared", marks=TWIN),
    pytest.param(POOL, id="htcondor-transfer", marks=pytest.mark.lab),
]


@pytest.fixture(params=SITES)
def anywhere(request, laptop):
    """A laptop whose default site is each kind in turn."""
    if request.param == "python-3.6":
        python = request.getfixturevalue("python36")
        # Under the C locale, where 3.6 takes every name for ASCII.
        wrapper = laptop.home.parent / "python3.6"
        wrapper.write_text(f'#!/bin/sh\nLC_ALL=C exec {python} "$@"\n')
        wrapper.chmod(0o755)
        laptop("site", "set", "local", f"python={wrapper}")
    elif request.param == "fake-slurm":
        fake_slurm.install(laptop.home.parent / "slurm")
        laptop.env["PATH"] = f"{laptop.home.parent}/slurm:{laptop.env['PATH']}"
        laptop.root = laptop.home.parent / "scratch"
        laptop("site", "add", "fake", "--root", laptop.root, "--default")
        laptop("site", "set", "fake", "gpus=0")
        assert laptop.json("site show")["scheduler"] == "slurm"
    elif request.param == "slow-slurm":
        own = f"plain/{uuid.uuid4().hex[:8]}"
        laptop.add(BETA, root=f"/slow/{own}").root = slow.Disk.of(BETA).backing / own
    elif request.param != "local":
        laptop.add(request.param)
    return laptop


@pytest.fixture(scope="session")
def python36():
    return from_conda("python=3.6", "bin/python3.6")


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    """For a driver's version, the folder of a library that has its functions."""
    if sys.platform != "linux" or not shutil.which("cc"):
        lacking("Linux and a C compiler, for the GPU's stand-in")

    @functools.cache
    def of(driver):
        folder = tmp_path_factory.mktemp("nvml")
        gpus.compile_nvml(folder, driver)
        return folder

    return of


@pytest.fixture
def fit_gpus(laptop, nvml):
    """Give the laptop stand-in GPUs. Returns the file that has their readings."""

    def fit(*kinds, **options):
        path = laptop.home.parent / "nvml.txt"
        path.write_text(gpus.readings(kinds, **options))
        library = nvml(path.read_text().split()[0])
        laptop.env |= {"LD_LIBRARY_PATH": str(library), "FAKE_NVML": str(path)}
        laptop.env.pop("CUDA_VISIBLE_DEVICES", None)
        return path

    return fit


@pytest.fixture
def named(tmp_path):
    """Starts a process of that name, and returns its id."""
    started = []

    def start(name):
        shutil.copy(shutil.which("sleep"), tmp_path / name)
        started.append(subprocess.Popen([tmp_path / name, "600"]))
        return started[-1].pid

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def wheels(laptop):
    """A site whose pip configuration knows one folder of wheels, and no index."""
    folder = laptop.home.parent / "wheels"
    wheel(folder, "tiny", "1.0", ["leaf"])
    wheel(folder, "leaf", "1.0")
    config = laptop.home.parent / "pip.conf"
    config.write_text(f"[global]\nno-index = true\n[install]\nfind-links = {folder}\n")
    laptop.env = {k: v for k, v in laptop.env.items() if not k.startswith("PIP_")}
    laptop.env["PIP_CONFIG_FILE"] = str(config)
    laptop.write({"a.py": "import tiny, leaf; print(tiny.VERSION, leaf.VERSION)"})
    return folder


@pytest.fixture(scope="session")
def image():
    name = f"{REGISTRY}/tools/python:1"
    script = f"""
        cd /tmp
        programs="/usr/bin/python3 /usr/bin/python3.11 /usr/bin/sh /usr/bin/dash /usr/bin/env /usr/bin/bash /usr/bin/mkdir"
        libraries=$(ldd $programs /usr/lib/python3.11/lib-dynload/* /usr/bin/apt | grep -o '/lib[^ ]*so[^ :]*' | sort -u)
        libraries="$libraries $(ls /lib/*/librt.so.1 /lib/*/libpthread.so.0 /lib/*/libdl.so.2)"
        mkdir -p extra/etc extra/bin; touch extra/etc/in-image extra/etc/passwd extra/etc/group; cp /bin/sh extra/bin
        tar -chf image.tar --hard-dereference $programs $libraries /usr/lib/python3.11 -C extra . 2>/dev/null
        su plain -c 'podman import -q image.tar {name} && podman push -q {name} && podman rmi {name}'
    """
    nodes.on(
        "alpha",
        f"exec 9>/tmp/image.lock; flock 9; [ -e /tmp/pushed ] && exit\n{script}\ntouch /tmp/pushed",
    )
    return name


@pytest.fixture
def pool(laptop):
    return laptop.add(POOL)


@pytest.fixture
def hosts(laptop):
    """Two bare hosts of two GPUs each."""
    laptop.add(H1)
    laptop("site", "rm", "h1")
    laptop.write({"hostfile": "h1 slots=2\nh2:2"})
    laptop("site", "add", "vms", "--hostfile", "hostfile", "--root", laptop.site_root, "--default")
    yield laptop
    second = layout.Root(H2.shared / laptop.site_root.lstrip("/"))
    second.cancel_all()
    shutil.rmtree(second.path / layout.ENVIRONMENTS, ignore_errors=True)


@pytest.fixture
def vms(laptop):
    """Two hosts as they come from a cloud."""
    laptop.reserve(V1)
    for cluster in (V1, V2):
        control.renew(cluster)
    laptop("site", "add", "vms", "--host", "gpu1=v1", "--host", "gpu2=v2", "--default")
    yield laptop
    for name in ("v1", "v2"):
        nodes.on(name, "pkill -9 'condor|docker|containerd' || true")


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        lacking("chromium")
    quiet = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=quiet)
