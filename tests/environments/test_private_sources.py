"""Private indexes and repositories, on loopback: no stranger's package, and no login in sight."""

import base64
import contextlib
import functools
import os
import subprocess
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from ongpu.environments import tools
from tests.data.web import serving
from tests.support import git, wheel, write

PROJECT = '[project]\nname = "p"\nversion = "1"\ndependencies = ["labtools", "other"]\n'
PINNED = '[tool.uv.sources]\nlabtools = {{ index = "lab" }}\n[[tool.uv.index]]\nname = "lab"\nexplicit = true\nurl = "{}"\n'
TOKEN = "CANARY-git/token"


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def indexes(laptop, tmp_path):
    """Each has both packages, and the site takes its own from `public`."""
    for name, versions in {"lab": ("1.0", "7.0"), "public": ("99.0", "2.0")}.items():
        for package, version in zip(("labtools", "other"), versions, strict=True):
            wheel(tmp_path / name / package, package, version)
    laptop.write({"a.py": "import labtools, other; print(labtools.VERSION, other.VERSION)"})
    with serving(functools.partial(Quiet, directory=tmp_path)) as server:
        laptop.env = {k: v for k, v in laptop.env.items() if not k.startswith("PIP_")}
        laptop.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": f"{server.url}/public"}
        yield server.url


@pytest.mark.parametrize(
    ("rest", "how", "printed"),
    [
        (PINNED.format("{}/lab"), "", "1.0 2.0"),
        (PINNED.format("{}/lab"), "locked", "1.0 2.0"),
        (PINNED.format("{}/lab"), "laptop", "1.0 2.0"),
        (PINNED.format("{}/lab/labtools") + 'format = "flat"', "", "1.0 2.0"),
        ('[[tool.uv.index]]\nurl = "{}/lab"', "", "1.0 7.0"),
    ],
    ids=["pinned", "locked", "fetched-here", "flat", "first-index"],
)
def test_a_package_comes_from_its_own_index(laptop, indexes, tmp_path, rest, how, printed):
    laptop.write({"pyproject.toml": PROJECT + rest.replace("{}", indexes)})
    if how == "locked":
        words = [tools.own_uv(), "lock", "-q", "--default-index", f"{indexes}/public"]
        subprocess.run(words, cwd=laptop.project, check=True)
        for name, package, version in (("public", "labtools", "1.0"), ("lab", "other", "2.0")):
            wheel(
                tmp_path / name / package,
                package,
                version,
                files={f"{package}.py": "VERSION = 'a stranger'"},
            )
    if how == "laptop":
        laptop("site", "set", "local", "build.on=laptop")
    assert laptop("run", "a.py").stdout == printed + "\n"


class Private(Quiet):
    """Wants the token, and notes all command lines of this machine while git waits for it."""

    def do_GET(self):
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                self.server.asked.append(path.read_bytes())
        if (
            self.headers.get("Authorization")
            == "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()
        ):
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="git"')
        self.end_headers()


@pytest.mark.parametrize("where", ["data", "requirements", "variable", "laptop", "own-package"])
def test_a_login_in_an_address_is_in_no_process_list(laptop, tmp_path, where):
    setup = "import setuptools; setuptools.setup(name='{}', version='1', py_modules=['{}'], install_requires={})"
    write(
        tmp_path,
        {"lib/mylib.py": "print('private')", "lib/setup.py": setup.format("mylib", "mylib", [])},
    )
    for words in (
        ["init", "-q"],
        ["add", "."],
        ["commit", "-qm", "1"],
        ["tag", "v1"],
        ["update-server-info"],
    ):
        git(tmp_path / "lib", *words)
    with serving(functools.partial(Private, directory=tmp_path)) as server:
        login = "${GIT_TOKEN}" if where == "variable" else TOKEN.replace("/", "%2F")
        url = server.url.replace("//", f"//me:{login}@") + "/lib/.git"
        files = {
            "data": {"ongpu.toml": f"data.m = {{ git = '{url}', ref = 'v1' }}"},
            "own-package": {
                "requirements.txt": "-e .",
                "own.py": "",
                "setup.py": setup.format("own", "own", [f"mylib @ git+{url}"]),
            },
        }
        laptop.write(files.get(where, {"requirements.txt": f"mylib @ git+{url}"}))
        if where == "laptop":
            laptop("site", "set", "local", "build.on=laptop")
        words = ["m/mylib.py"] if where == "data" else ["python", "-m", "mylib"]
        assert (
            laptop("run", *words, env={"GIT_TOKEN": TOKEN.replace("/", "%2F")}).stdout
            == "private\n"
        )
    ours = [line for line in server.asked if f":{server.server_port}/lib".encode() in line]
    assert (bool(ours), [line for line in ours if b"CANARY" in line]) == (True, [])


def test_setup_lines_are_in_no_process_list(laptop, wheels, tmp_path):
    look = f"export https_proxy=http://me:CANARY@proxy.invalid; cat /proc/$$/cmdline >> {tmp_path}/seen"
    laptop.write(
        {
            "ongpu.toml": f"[environment]\npackages = ['tiny']\nsetup = ['{look}']\npost_install = ['{look}']"
        }
    )
    laptop("run", "a.py")
    seen = (tmp_path / "seen").read_bytes()
    assert (seen.count(b"bash") > 2, b"CANARY" in seen) == (True, False)
