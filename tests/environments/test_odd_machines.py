"""A Python with no certificates, and a login node with more cores than it allows processes."""

import contextlib
import os
import resource
import shutil
import ssl
import subprocess
import sys
import tempfile
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from ongpu import Error
from ongpu.agent.data import download, trust
from ongpu.agent.envs import micromamba
from ongpu.agent.host import pipconfig
from ongpu.environments import conda, downloads, failure, tools
from ongpu.model.findings import error
from tests.conftest import lacking
from tests.data.web import Files
from tests.environments.test_conda_lists import package
from tests.support import from_conda, wheel


@contextlib.contextmanager
def secure_server(folder):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=lab"
    make += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(make.split(), cwd=folder, check=True, capture_output=True)
    own = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    own.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        vars(server).update(files={"/a": b"whole"}, asked=[], faults=[])
        server.socket = own.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}/a"
        server.shutdown()


def test_a_python_with_no_certificates_takes_the_systems(tmp_path, monkeypatch):
    for name in (*trust.VARIABLES, "PIP_CERT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):  # where OpenSSL then looks, and finds nothing
        monkeypatch.setenv(name, str(tmp_path / "none"))
    assert not ssl.create_default_context().get_ca_certs()
    assert trust.context([]).get_ca_certs()
    with secure_server(tmp_path) as url:
        with pytest.raises(Error, match="name its file in SSL_CERT_FILE"):
            downloads.fetch(url, None)
        monkeypatch.setattr(trust, "BUNDLES", ("/no/such", str(tmp_path / "cert.pem")))
        assert downloads.fetch(url, None).read_bytes() == b"whole"
        source = download.Download(download.opener_for({}), url, None)
        assert b"".join(data for _, data in source.pieces(0)) == b"whole"


TIGHT = 20  # processes
MANY_CORES = """
#define _GNU_SOURCE
#include <sched.h>
int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set) {
    for (int cpu = 0; cpu < 128; cpu++) CPU_SET_S(cpu, size, set);
    return 0;
}
"""


@pytest.fixture
def login_node():
    """A folder, and a way to run a program in it with 128 cores and few processes."""
    if sys.platform != "linux" or os.getuid() or not shutil.which("cc"):
        lacking("root on Linux and a C compiler, for an account of its own with 128 cores")

    def run(words, variables, processes):
        def confine():
            resource.setrlimit(resource.RLIMIT_NPROC, (processes, processes))
            os.setuid(account)

        env = {"LD_PRELOAD": f"{folder}/many.so", "HOME": str(folder), **variables}
        return subprocess.run(
            words, cwd=folder, env=env, preexec_fn=confine, capture_output=True, text=True
        )

    account = 50_000 + os.getpid() % 10_000  # the limit counts all of an account's processes
    with tempfile.TemporaryDirectory() as name:  # which that account can enter
        (folder := Path(name)).chmod(0o777)
        compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "many.so"]
        subprocess.run(compile_it, input=MANY_CORES, text=True, check=True)
        yield folder, run


def our_variables(monkeypatch, processes):
    """As the agent chooses them under that limit."""
    limits = {resource.RLIMIT_NPROC: (processes, processes)}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind, (-1, -1)))
    return pipconfig.for_uv({"PIP_CONFIG_FILE": os.devnull}, False)[0]


def test_uv_keeps_within_a_limit_on_processes(login_node, monkeypatch):
    folder, run = login_node
    shutil.copy(tools.own_uv(), folder)
    for number in range(3):  # uv may start 11 threads, and one more for each wheel on disk
        wheel(folder, f"p{number}", "1.0")

    def install(variables, processes):
        shutil.rmtree(folder / "to", ignore_errors=True)
        words = ["./uv", "pip", "install", "--no-config", "--no-cache", "--no-index", "--target=to"]
        words += ["--python=/usr/bin/python3", *(x.name for x in folder.glob("*.whl"))]
        return run(words, variables, processes)

    alone = error("environment-failed", "it failed; see", None, install({}, 60).stderr.splitlines())
    assert "limit on your processes" in failure.explain(alone, "").message
    # A cgroup's limit does not show.
    for shown, real in ((-1, 60), (TIGHT, TIGHT)):
        done = install(our_variables(monkeypatch, shown), real)
        assert done.returncode == 0, done.stderr
    assert install(our_variables(monkeypatch, -1), 8).returncode != 0
    assert "UV_CONCURRENT_BUILDS" not in pipconfig.for_uv({"UV_CONCURRENT_BUILDS": "9"}, False)[0]


@pytest.mark.parametrize(
    "version", [conda.MICROMAMBA, pytest.param(tools.MICROMAMBA_ON_ARM, marks=pytest.mark.heavy)]
)
def test_micromamba_keeps_within_a_limit_on_processes(login_node, monkeypatch, version):
    folder, run = login_node
    shutil.copy(from_conda(f"micromamba={version}", "bin/micromamba"), folder)
    (folder / "linux-64").mkdir()
    for name in (f"p{number}" for number in range(40)):
        record = {"name": name, "version": "1", "build": "0", "build_number": 0}
        (folder / f"linux-64/{name}-1-0.tar.bz2").write_bytes(package(record))
    listed = [path.as_uri() for path in folder.glob("linux-64/*")]
    (folder / "env.txt").write_text("\n".join(["@EXPLICIT", *listed]))
    (folder / "rc").write_text("channels: [conda-forge]")
    variables = our_variables(monkeypatch, TIGHT) | {"CONDARC": f"{folder}/rc"}
    variables |= {"MAMBA_ROOT_PREFIX": f"{folder}/root", "CONDA_PKGS_DIRS": f"{folder}/root/pkgs"}
    steps = micromamba.commands(
        "./micromamba", f"{folder}/env", f"{folder}/env.txt", str(folder), []
    )
    for part in folder.glob("part-*"):
        part.chmod(0o644)
    for words in steps:
        done = run(words, variables, TIGHT)
        assert done.returncode == 0, done.stderr
    assert len(os.listdir(folder / "env/share")) == 40


def test_micromamba_takes_our_number_of_threads(login_node, monkeypatch):
    folder, run = login_node
    shutil.copy(from_conda(f"micromamba={conda.MICROMAMBA}", "bin/micromamba"), folder)
    asked = ["./micromamba", "config", "list", "--no-rc", "extract_threads"]
    assert (
        run(asked, our_variables(monkeypatch, TIGHT), TIGHT).stdout.strip() == "extract_threads: 2"
    )


def test_micromambas_words_for_that_limit_are_explained():
    said = "critical libmamba callback invocation failed : Resource temporarily unavailable"
    failed = error("environment-failed", "it failed; see", None, [said])
    assert "limit on your processes" in failure.explain(failed, "").message
