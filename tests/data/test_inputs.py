import gzip
import hashlib
import io
import lzma
import os
import random
import signal
import subprocess
import tarfile
import zipfile

import pytest

from lab import nodes
from lab.layout import ALPHA, H1, POOL
from ongpu import Error
from ongpu.model import data, settings
from tests import layout
from tests.data.conftest import SECRET
from tests.data.test_buckets import fill
from tests.support import git, until, write

lab = pytest.mark.lab
LARGE = random.Random(1).randbytes(24 << 20)


def tar_of(entries):
    """An entry is a file's bytes, or a kind of link and its target."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in entries.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def zip_of(entries):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for pair in entries.items():
            archive.writestr(*pair)
    return packed.getvalue()


def flipped(content):
    return content[:70000] + bytes([content[70000] ^ 1]) + content[70001:]


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def repository(folder):
    write(folder, {"say.py": "print('v1')"})
    for words in (
        ["init", "-q", "-b", "main"],
        ["add", "."],
        ["commit", "-qm", "1"],
        ["tag", "v1"],
    ):
        git(folder, *words)
    write(folder, {"say.py": "print('v2')"})
    git(folder, "commit", "-qam", "2")
    return folder


def staged(laptop):
    return laptop.disk.look("input entry", "complete.json")


def each_kind(laptop, web, s3):
    """Writes the job file. Returns the script that reads them all, and what it then prints."""
    web.files |= {"/a.tgz": tar_of({"in/é.txt": b"tar ", "link": (tarfile.SYMTYPE, "in/é.txt")})}
    web.files |= {"/a b.zip": zip_of({"in\\a.txt": b"zip "}), "/one.csv.gz": gzip.compress(b"gz ")}
    repository(laptop.project.parent / "repository")
    fill(laptop, s3)
    earlier = laptop.json(
        "run",
        "--on",
        "local",
        "sh",
        "-c",
        "mkdir out; echo -n 'run ' > out/model; ln -s out/model last",
    )
    on_site = laptop.root.parent / f"{laptop.root.name}-set"
    write(on_site, {"a": "site "})
    far = f"{laptop.site_root}-set" if laptop.cluster else on_site
    job = f"""
        [data]
        "data/tar" = {{ url = "{web.url}/a.tgz", sha256 = "{sha256(web.files["/a.tgz"])}", extract = true }}
        "data/zip" = {{ url = "{web.url}/a b.zip", extract = true }}
        "one.csv" = "{web.url}/one.csv.gz#extract"
        models = {{ git = "{laptop.project.parent}/repository", ref = "v1" }}
        ignored = "ignored"
        own = {{ path = "ignored", writable = true }}
        there = "site:{far}"
        "last.pt" = "run:{earlier["id"][:-1]}/last"
        pets = "{s3}/set"
    """
    laptop.write({"ongpu.toml": job, "ignored/a": "folder ", ".ongpuignore": "ignored"})
    script = "cat data/tar/link data/zip/in/a.txt one.csv ignored/a there/a last.pt pets/dogs/1.jpg; echo more >> own/a; python3 models/say.py"
    return script.replace(
        "cat ", "python3 -c 'import sys; [print(open(x).read(), end=\"\") for x in sys.argv[1:]]' "
    ), "tar zip gz folder site run woofv1\n"


@pytest.mark.parametrize(
    "where",
    ["local", "python-3.6", *(pytest.param(x, id=x.name, marks=lab) for x in (ALPHA, POOL, H1))],
)
@pytest.mark.heavy_on(ALPHA)
def test_each_kind_of_input(laptop, web, s3, where, request):
    if where == "python-3.6":
        wrapper = laptop.home.parent / "python3.6"
        wrapper.write_text(f'#!/bin/sh\nLC_ALL=C exec {request.getfixturevalue("python36")} "$@"\n')
        wrapper.chmod(0o755)
        laptop("site", "set", "local", f"python={wrapper}")
    elif where != "local":
        laptop.add(where)
    script, printed = each_kind(laptop, web, s3)
    assert laptop("run", "sh", "-c", script).stdout == printed
    (output,) = laptop.project.glob("ongpu-runs/*/own/a")
    assert (output.read_text(), laptop.json("status")["output_files"]) == ("folder more\n", 1)
    web.asked.clear()
    again = laptop(
        "run", "sh", "-c", f"{script}; [ $(id -u) = 0 ] || ! touch ignored/a/../b ignored/b 2>&-"
    )
    assert (again.stdout, "staging" in again.stderr) == (printed, False)
    assert [path for path, _ in web.asked] == ["/a b.zip", "/one.csv.gz"]  # those with no checksum
    assert not any(x.stat().st_mode & 0o222 for x in laptop.disk.find("input", "**/*"))
    assert laptop.disk.holding(SECRET) == []
    assert staged(laptop)
    assert len(laptop.json("clean", "--all", "--yes")["freed"]) == 7
    assert (staged(laptop), (laptop.root.parent / f"{laptop.root.name}-set/a").read_text()) == (
        [],
        "site ",
    )


@lab
@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
@pytest.mark.heavy
def test_inside_a_container(alpha, web, s3, image, runtime):
    script, printed = each_kind(alpha, web, s3)
    modules = "modules = ['apptainer']" if runtime == "apptainer" else ""
    job = alpha.project / "ongpu.toml"
    job.write_text(
        f"prepare = 'mkdir -p made/x'\n{job.read_text()}\n[environment]\nimage = '{image}'\n{modules}"
    )
    alpha("site", "set", "alpha", f"container={runtime}")
    assert alpha("run", "sh", "-c", f"{script}; ! (echo > there/a) 2>&-").stdout == printed


@lab
def test_the_site_fetches_for_itself_where_it_can(beta, web, s3, seaweed):
    """Names that only the site's proxy knows, which is a relay to this machine's servers."""
    fill(beta, s3)
    web.files["/a"] = b"web "
    relays = []
    for port, own in ((3301, web.server_port), (3302, seaweed)):
        path = beta.project.parent / f"{port}.sock"
        listen = [
            *nodes.in_network(beta.cluster.login),
            "socat",
            f"TCP-LISTEN:{port},bind=127.0.0.1,fork,reuseaddr",
        ]
        relays += [subprocess.Popen(["socat", f"UNIX-LISTEN:{path},fork", f"TCP:127.0.0.1:{own}"])]
        relays += [subprocess.Popen([*listen, f"UNIX-CONNECT:{path}"])]
    try:
        done = beta(
            "run",
            "-e",
            "http_proxy=http://127.0.0.1:3301",
            "--data",
            "a=http://web.invalid/a",
            "cat",
            "a",
        )
        assert (done.stdout, "this machine" in done.stderr) == ("web ", False)
        beta.env |= {
            "AWS_ENDPOINT_URL": "http://store.invalid",
            "http_proxy": f"http://127.0.0.1:{seaweed}",
        }
        for proxy, part, relayed in (
            (["-e", "http_proxy=http://127.0.0.1:3302"], "dogs", False),
            ([], "cats", True),
        ):
            done = beta("run", *proxy, "--data", f"a={s3}/set/{part}", "wc", "-c", "a/1.jpg")
            assert (done.stdout, "sending" in done.stderr) == ("4 a/1.jpg\n", relayed)
        beta.env["http_proxy"] = web.url
        done = beta("run", "--data", "a=http://other.invalid/a", "cat", "a")
        assert (done.stdout, "so this machine does" in done.stderr) == ("web ", True)
    finally:
        for relay in relays:
            relay.kill()


def test_a_changed_folder_sends_only_its_changes_and_a_rerun_keeps_its_own(laptop):
    laptop.write({"sub/set/large": LARGE, "sub/set/a": "1", "sub/set/b": "2", "ongpu.toml": "#"})
    words = ("run", "--data", "in=set", "sh", "-c", "cat in/?")
    first = laptop.json(*words, cwd="sub")["id"]
    laptop.write({"sub/set/a": "3"})
    (laptop.project / "sub/set/b").unlink()
    done = laptop(*words, cwd="sub")
    assert (
        done.stdout,
        "sending 1 file (1 B) of sub/set; the site has the other 25 MB" in done.stderr,
    ) == ("3", True)
    assert laptop("rerun", first).stdout == "12"
    assert [x.read_text() for x in laptop.disk.find("code")] == ["#"]  # it is no code too


def test_a_purge_is_noticed(laptop, web):
    web.files["/a.zip"] = zip_of({"a": "1", "b": "2"})
    laptop.write({"../set/a": "3", "../set/b": "4"})
    words = (
        "run",
        "--data",
        f"x={web.url}/a.zip#extract",
        "--data",
        "y=../set",
        "sh",
        "-c",
        "cat x/* y/*",
    )
    laptop(*words)
    for path in laptop.disk.find("input", "b"):
        path.parent.chmod(0o700)
        path.unlink()
    done = laptop(*words)
    assert (done.stdout, done.stderr.count("has lost files"), "sending 1 file" in done.stderr) == (
        "1234",
        2,
        True,
    )


def test_a_download_goes_on_after_a_cut_and_after_a_kill(laptop, web):
    web.files["/large"] = LARGE
    web.faults += ["cut", "busy", "stall"]
    words = ("run", "--data", f"x={web.url}/large", "sha256sum", "x")
    client = laptop.start(*words)
    until(
        lambda: any(
            x.stat().st_size > 16 << 20 for x in laptop.disk.look("input entry", "download")
        )
    )
    os.killpg(client.pid, signal.SIGKILL)
    web.faults += ["busy"] * 3  # or its agent may get the rest before it misses its client
    web.over.set()
    assert staged(laptop) == []
    assert laptop(*words).stdout.split()[0] == sha256(LARGE)
    assert [asked for _, asked in web.asked].count(None) == 1


def test_a_file_that_changed_on_its_server_starts_anew(laptop, web):
    web.files["/large"] = LARGE
    web.faults += ["stall"]
    client = laptop.start("run", "--data", f"x={web.url}/large", "sha256sum", "x")
    until(lambda: any(x.stat().st_size for x in laptop.disk.look("input entry", "download")))
    web.files["/large"] = LARGE[::-1]
    web.over.set()
    assert client.communicate()[0].split()[0].decode() == sha256(LARGE[::-1])


@pytest.mark.parametrize(
    "where", ["local", pytest.param(H1, id="h1", marks=[lab, pytest.mark.heavy])]
)
def test_an_upload_that_is_killed_half_way_goes_on(laptop, where):
    laptop.add(where) if where != "local" else None
    laptop.write({"../set/large": LARGE * 25})
    words = ("run", "--data", "x=../set", "sha256sum", "x/large")
    client = laptop.start(*words)
    while not any(x.stat().st_size > 50e6 for x in laptop.disk.look("input", "large")):
        assert client.poll() is None
    client.kill()
    assert staged(laptop) == []
    done = laptop(*words)
    assert (done.stdout.split()[0], "the site has the other" in done.stderr) == (
        sha256(LARGE * 25),
        True,
    )
    laptop("clean", "--data")
    (laptop.project.parent / "set/large").unlink()


@pytest.mark.parametrize(
    ("content", "options", "said"),
    [
        (b"x", f"sha256={'0' * 64}", "does not match its checksum"),
        (b"<html>Please log in", "extract", "it is a web page"),
        (tar_of({"a": LARGE[:99999]})[:5000], "extract", "cannot be unpacked"),
        (tar_of({"ok": b"", "../../evil": b"x"}), "extract", "points outside"),
        (tar_of({"/tmp/evil": b"x"}), "extract", "points outside"),
        (
            tar_of({"l": (tarfile.SYMTYPE, "../../.."), "l/evil": b"x"}),
            "extract",
            "cannot be unpacked",
        ),
        (
            tar_of({"a/l": (tarfile.SYMTYPE, ".."), "m": (tarfile.SYMTYPE, "a/l/..")}),
            "extract",
            "points outside",
        ),
        (tar_of({"l": (tarfile.LNKTYPE, "/etc/passwd")}), "extract", "points outside"),
        (zip_of({"..\\evil": b"x"}), "extract", "points outside"),
        (None, "", "HTTP 404"),
        (
            flipped(tar_of({"a": LARGE[:99999]})),
            "extract",
            "cannot be unpacked",
        ),
        (gzip.decompress(tar_of({"a": b"1", "b": b"2"}))[:1100], "extract", "cut short"),
        (
            flipped(lzma.compress(gzip.decompress(tar_of({"a": LARGE[:99999]})))),
            "extract",
            "cannot be unpacked",
        ),
    ],
    ids=range(13),
)
def test_what_is_wrong_leaves_nothing_complete(laptop, web, content, options, said):
    web.files |= {"/a": content} if content else {}
    address = web.url.replace("//", "//me:hunter2@")
    refusal = laptop.refusal("run", "--data", f"x={address}/a?token=hunter2#{options}", "true")
    assert (refusal["code"], said in refusal["message"], "hunter2" in str(refusal)) == (
        "bad-data",
        True,
        False,
    )
    assert (staged(laptop), laptop.json("ls")["runs"], list(laptop.home.rglob("evil"))) == (
        [],
        [],
        [],
    )


@lab
def test_a_full_disk(laptop, web):
    nodes.on("h1", "mkdir -p /mnt/small; mount -t tmpfs -o size=8m,mode=777 none /mnt/small")
    try:
        laptop.add(H1, root="/mnt/small/root").write({"../set/large": LARGE})
        web.files["/large"] = LARGE
        for source in ("../set", f"{web.url}/large"):
            assert laptop.refusal("run", "--data", f"x={source}", "true")["code"] == "disk-full"
            entries = f"ls -d /mnt/small/root/{layout.PLACES['input entry']} 2>&- || true"
        assert nodes.on("h1", entries) == ""
        laptop.write({"../small/a": "1"})
        laptop("run", "--data", "x=../small", "true")
        assert nodes.on("h1", entries)
    finally:
        nodes.on("h1", "umount -l /mnt/small")


def test_a_repository_at_a_commit_a_branch_or_nothing(laptop):
    folder = repository(laptop.project.parent / "repository")

    def at(ref, **options):
        return laptop("run", "--data", f"m=git+file://{folder}@{ref}", "m/say.py", **options)

    assert at(git(folder, "rev-parse", "--short", "v1").strip()).stdout == "v1\n"
    assert (at("main").stdout, "staging" in at("main").stderr) == ("v2\n", False)
    assert "has no tag, branch or commit" in at("v9", status=125).stderr


def test_outputs_that_look_alike_are_not_taken_for_each_other(laptop):
    words = ("run", "--data", "a=run:train/best", "--data", "b=run:train/last", "cat", "a/m", "b/m")
    for first, second in ("AB", "CD"):
        laptop(
            "run",
            "--name",
            "train",
            "sh",
            "-c",
            f"mkdir best last; echo {first} > best/m; echo {second} > last/m",
        )
        assert laptop(*words).stdout.split() == [first, second]
        laptop("clean", "train")


def test_clean_shows_and_frees_only_what_is_unused(laptop):
    laptop.write({"../a": "1", "../b": "22"})
    ended = laptop.json("run", "--data", "x=../a", "true")["id"]
    laptop.detach("--data", "x=../b", "sleep", "999")
    assert laptop.json("clean", ended)["unused"] == [
        {"source": "../a", "bytes": 1, "site": "local"}
    ]
    assert laptop.json("clean", "--older-than", "1d")["freed"] == []
    assert (
        [x["source"] for x in laptop.json("clean", "--data")["freed"]],
        len(staged(laptop)),
    ) == (["../a"], 1)


def test_mistakes_are_refused_before_anything_is_sent(laptop):
    laptop.write({"images/a": ""})
    for given, said in (
        (["x=imagse"], "did you mean images?"),
        (["x=site:/no/where"], "give its full path"),
        (["x=images", "x/y=images"], "side by side"),
        (["../x=images"], "data/images"),
        (["images"], "PATH=images"),
        (["x=http://[::1/a"], "example.org"),
        (["x=~nobody-here/a"], "site:"),
        (["http://me:pw@a.org/?token=1"], "PATH=SOURCE"),
        (["x=ftp://a/b"], "prepare"),
    ):
        assert said in laptop.refusal("check", *(f"--data={one}" for one in given), "true")["fix"]


@pytest.mark.parametrize(
    ("value", "kind", "where", "ref"),
    [
        ("https://a.org/m.git@v2.1", "git", "https://a.org/m.git", "v2.1"),
        ("git@a.org:me/m.git", "git", "git@a.org:me/m.git", None),
        ("git+ssh://git@a.org/m", "git", "ssh://git@a.org/m", None),
        (" HTTPS://a.org/m.tar?x=1 ", "url", "https://a.org/m.tar?x=1", None),
        ("file:///my%20set", "local", "/my set", None),
        ("sets/#1", "local", "sets/#1", None),
        ("s3://b/#1", "bucket", "s3://b/#1", None),
        ({"url": "oci://b/c", "writable": True}, "bucket", "oci://b/c", None),
    ],
)
def test_how_a_source_is_written(value, kind, where, ref):
    table = data.entry(value)
    source = data.source_of(table)
    assert (source.kind, source.where, source.ref, data.entry(table)) == (kind, where, ref, table)


@pytest.mark.parametrize(
    "value",
    [
        3,
        "",
        {},
        {"url": "a", "git": "b"},
        {"url": "a", "sha": "b"},
        {"url": "a", "sha256": "b"},
        {"git": "-x"},
        {"git": "a", "ref": 2.1},
        {"url": "a", "extract": "yes"},
    ],
)
def test_a_bad_source(value):
    with pytest.raises(Error) as refusal:
        settings.validate({"data": {"x": value}}, settings.JOB, "bad-job-file", ".".join)
    assert refusal.value.findings[0].fix


def test_an_archive_of_this_machine_takes_options_as_a_url_does(laptop):
    above = laptop.project.parent
    with zipfile.ZipFile(above / "a.zip", "w") as archive:
        archive.writestr("one.txt", "1"), archive.writestr("two.txt", "2")
    write(above, {"b": "no", "b#extract": "3"})
    given = ("--data", "x=../a.zip#extract", "--data", "y=../b#extract")
    assert laptop("run", *given, "cat", "x/one.txt", "x/two.txt", "y").stdout == "123"
    assert laptop.refusal("run", "--data", "x=../a.zip#other", "true")["code"] == "bad-data"
    laptop.write({"ongpu.toml": '[data]\nx = "../a.zip#extract"'})
    assert "extract = true" in laptop.refusal("run", "true")["fix"]
