"""Carry out the client's steps for one environment. Each step is a `do_` method."""

import glob
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from typing import Dict, Iterable, List, Optional, Sequence
from urllib.parse import quote, unquote

from ..base import child, errors, fs, location, removal, trees
from ..base.call import Call
from ..base.debug import ignoring
from ..base.encoding import Json
from ..base.errors import Refusal
from ..base.reads import Reads
from ..base.trees import scan
from ..host import logins, pipconfig, processes, programs, shell
from ..host.repository import Repository
from ..scripts import layer, prove_built
from ..store import files, quota
from . import checkouts, container, editable, images, installed, keras_home, patch, sealing
from .micromamba import commands as micromamba_commands

NO_COMPILER = "ongpu: there is no compiler on the PATH"
_CUDA_LIBRARY = re.compile(r"lib(cu|nv|nccl|npp)\w*(-\w+)?\.so")
# What the back ends say of a folder in which they find nothing to install, or cannot choose.
_NO_PACKAGE = re.compile(
    r"Multiple top-level|Unable to determine which files to ship|No file/folder found for"
    r"|does not contain any element|Expected a Python module at|package directory .* does not exist"
)
_OF_THE_DRIVER = re.compile(r"libcuda\.|libnvidia-|libnvcuvid|libcurl|libcups|libcurses")


class _DamagedCache(Refusal):
    """uv has installed files that differ from their wheels."""


class Build:
    def __init__(self, call: Call, order: Json, folder: str) -> None:
        self.call, self.order, self.folder = call, order, folder
        self.prefix = self.file("env")
        self.source = order["in_place"] or self.file("source")
        self.log = self.file("build.log")
        self.env: Dict[str, str] = {}
        self.done: Json = {}
        self.checkouts: Dict[str, str] = {}
        self.trusts_downloads = False  # a few wheels list wrong hashes for their own files

    def file(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def say(self, text: str) -> None:
        self.call.emit({"type": "step", "text": text})

    def variables(self) -> Dict[str, str]:
        env = shell.variables_after(self.order["shell"])
        return dict(env, **logins.for_git(self.order["git_addresses"], env))

    def carry_out(self) -> None:
        self.env = self.variables()
        try:
            try:
                self.attempt()
            except Refusal as refusal:
                if not _blames_the_cache(refusal):
                    raise
                self.say("uv's cache is damaged; starting again without it")
                self.trusts_downloads = True
                self.forget_the_cache()
                self.attempt()
        except BaseException as problem:
            if isinstance(problem, Refusal):
                quota.blame_for_a_build(self.call.root, problem.finding)
            elif isinstance(problem, OSError) and problem.errno in errors.NO_ROOM:
                quota.note_what_ran_out(self.call.root)
            if isinstance(problem, Refusal) and _is_worth_looking_into(problem):
                self.keep_for_a_look(problem.finding)
            else:
                for name in set(fs.names_in(self.folder)) - {"build.log"}:
                    removal.remove(self.file(name))
            raise

    def keep_for_a_look(self, finding: Json) -> None:
        """Keep a failed build for the user to enter, until the next build or `env rm`."""
        script = "{}cd {}\n".format(self.order["look_into"], shlex.quote(self.source))
        fs.write(self.file("enter.sh"), os.fsencode(script))
        entry = shlex.quote(self.file("enter.sh"))
        finding["message"] += (
            f", and `bash --rcfile {entry}` on the site opens a shell in the failed build"
        )
        self.note_a_missing_compiler(finding)

    def note_a_missing_compiler(self, finding: Json) -> None:
        path = ":".join((self.prefix + "/bin", self.file("support/bin"), self.env.get("PATH", "")))
        has_a_compiler = (
            self.env.get("CC")
            or shutil.which("cc", path=path)
            or glob.glob(glob.escape(self.prefix) + "/bin/*-cc")
        )
        if not has_a_compiler:
            finding["evidence"].append(NO_COMPILER)

    def attempt(self) -> None:
        """Build the environment from nothing, and seal it."""
        removal.remove(self.folder)
        os.makedirs(self.file("source"))
        self.done = dict(self.order["complete"], format=1, installed=None, image=None)
        self.done["architecture"] = os.uname().machine
        for name, text in self.order["inputs"].items():
            text = text.replace("<source>", quote(os.fsencode(self.source)))
            os.makedirs(os.path.dirname(self.file(name)), exist_ok=True)
            fs.write(self.file(name), os.fsencode(logins.without_logins(text)))
        files.lay_out(self.call.root, self.order["code"], self.file("source"))
        logins.drop_from_build_files(self.file("source"), self.order["code"], self.env)
        before = scan(self.file("source"))
        reads = Reads(self.source, scan(self.source) if self.order["in_place"] else before)
        try:
            for step in self.order["steps"]:
                if step.get("say"):
                    self.say(step["say"])
                getattr(self, "do_" + step["do"])(**step.get("with", {}))
        finally:
            opened = reads.stop()
        # Keep the files that the build made, such as an extension module compiled in place.
        after = scan(self.file("source"))
        made = [n for n in after if before.get(n, [])[:2] != after[n][:2] and _is_needed(n)]
        self.done["rewrote"] = [name for name in made if name in before]
        if opened:
            opened = sorted({*opened, *self.done["rewrote"]})
        self.note_reads(opened, reads.names)
        trees.copy(self.file("source"), made, self.file("generated"))
        for name in ("source", "scratch"):
            removal.remove(self.file(name))
        self.done["modules"] = [x for x in installed.modules(self.prefix) if x.isidentifier()]
        keras_home.teach(self.prefix)
        sealing.add_the_hook(self.prefix)
        self.done.update(size=sealing.seal(self.folder), sealed_at=fs.now(self.call.root))
        links = [self.prefix + "/bin/python", *glob.glob(glob.escape(self.folder) + "/cuda/*")]
        links += [(self.done["image"] or {}).get("id", "")]
        self.done["links"] = [
            (link, os.path.realpath(link)) for link in links if os.path.exists(link)
        ]
        # Beside the folder too, so that a rebuild that fails does not lose it.
        fs.write_json(self.folder + ".lock.json", self.done["lock"])
        fs.touch(self.file("used"))
        fs.write_json(self.file("complete.json"), self.done)

    def note_reads(self, opened: Optional[List[str]], names: Iterable[str]) -> None:
        """Note which of the project's files the build has used.

        `opened` is None if that could not be watched. Shell lines may then have read anything,
        while a back end's files are known by their names.
        """
        if opened is None:
            opened = list(names) if self.order["has_shell_lines"] else []
        code = self.order["code"]
        self.done["used"] = dict(
            self.order["given"], files={n: code[n][1] for n in opened if n in code}
        )
        if self.order["in_place"]:
            marks = scan(self.source)
            read = (name for name in opened if name in marks and _is_needed(name))
            self.done["read_in_place"] = [(self.source + "/" + x, marks[x][:2]) for x in read]

    def run(self, argv: List[str], env: Optional[Dict[str, str]] = None) -> str:
        """Run a program with its output going to the log, and return that output."""
        with open(self.log, "ab") as log:
            start = log.tell()
            process = child.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.source,
                # uv's messages are read here, and it would wrap them at the user's `COLUMNS`.
                env={**self.env, "NO_COLOR": "1", "UV_NO_WRAP": "1", **(env or {})},
                start_new_session=True,
                preexec_fn=processes.die_with_parent,
            )
        try:
            self.relay(process)
        finally:
            with ignoring(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        text = fs.tail(self.log, os.path.getsize(self.log) - start)
        if process.returncode:
            message = f"the environment could not be built; the whole log is {self.log}"
            raise Refusal("environment-failed", message, None, text.splitlines()[-300:])
        return text

    def relay(self, process: "subprocess.Popen[bytes]") -> None:
        """Send the client the log's latest line, until the process ends."""
        began, shown = time.monotonic(), None
        while process.poll() is None:
            self.call.sleep(min(0.2, 0.005 + (time.monotonic() - began) / 10))
            line = fs.tail(self.log, 200).strip().rpartition("\n")[2]
            if line != shown:
                self.call.emit({"type": "detail", "text": line})
                shown = line

    def uv(self, *words: str, within: Optional[Dict[str, str]] = None) -> str:
        env, options = pipconfig.for_uv(self.env, self.order["own_index"])
        env = dict(within or {}, **env)
        env.update(self.order["uv_variables"])
        if "install" not in words or "--no-index" in words:
            options = []
        return self.run([self.order["uv"], *words, *options], env)

    def do_conda(self, micromamba: str, name: str) -> None:
        """Install conda packages that are chosen already.

        micromamba's cache and home are removed with the build's `scratch`.
        """
        pip = pipconfig.for_uv(self.env, False)[0]
        scratch = self.file("scratch")
        env = dict(pip, HOME=scratch, MAMBA_ROOT_PREFIX=scratch, CONDA_PKGS_DIRS=scratch + "/pkgs")
        env.update(XDG_CACHE_HOME=scratch, MAMBA_USE_LOCKFILES="false")  # nobody else is here
        trust = ["--ssl-verify", pip["SSL_CERT_FILE"]] if "SSL_CERT_FILE" in pip else []
        os.makedirs(scratch, exist_ok=True)
        prefix, listing = self.file(name), self.file(name + ".txt")
        for words in micromamba_commands(micromamba, prefix, listing, scratch, trust):
            self.run(words, env)

    def do_venv(self, python: str) -> None:
        self.uv("venv", "--no-config", "--no-project", "--python", python, self.prefix)

    def do_pretend_git(self) -> None:
        """Make a repository, since some back ends take a version from git.

        It tracks no file. Else git would open them, and each edit would call for another build.
        """
        history, copy = self.order.get("history"), Repository(self.source)
        if not history:
            git = (
                "git -c user.name=ongpu -c user.email=ongpu@localhost commit -q --allow-empty -m ."
            )
            self.run(["sh", "-c", "test -e .git || { git init -q . && " + git + "; } || true"])
        elif not os.path.lexists(self.source + "/.git") and copy.create(history):
            changed = ["100644 {} 0\tchanged".format(copy.empty_blob())]
            copy.replace_the_heads_files(changed if history["is_dirty"] else [])
            copy.write("info/exclude", "*\n")

    def do_install(
        self,
        words: List[str],
        preferred: List[str],
        activation: str,
        variables: Optional[Dict[str, str]] = None,
        also: Sequence[str] = (),
        spare: Optional[List[str]] = None,
    ) -> None:
        """Install packages with uv, and note their versions.

        `preferred` are constraints that are dropped where they cannot hold. The user's own
        variables win over `variables`, and the build can do without the packages in `also`. `spare`
        is the project's own line and what it requires, for a project that proves to be no package.
        """
        within = dict(variables or {}, **self.env)
        if activation:
            within = shell.variables_after(
                {"lines": activation, "login": False, "variables": within}
            )
        # Copies, since through a link into uv's cache an edit would reach other environments.
        install = ["pip", "install", "--python", self.prefix + "/bin/python", "--link-mode=copy"]
        while True:
            fs.write(self.file("preferred.txt"), os.fsencode("\n".join(preferred)))
            try:
                limits = ["-c", self.file("preferred.txt")] if preferred else []
                self.uv(*install, *words, *limits, within=within)
                break
            except Refusal as refusal:
                output = " ".join(refusal.finding["evidence"])
                if spare and _NO_PACKAGE.search(output):
                    self.go_without(spare[0], spare[1:])
                    spare = None
                elif preferred and "No solution found" in output:
                    preferred = installed.unblamed(preferred, output)
                else:
                    raise
        for line in also:
            folders = "{}/lib/python3*/site-packages/{}"
            if not glob.glob(folders.format(glob.escape(self.prefix), installed.name_in(line))):
                with ignoring(Refusal):
                    self.uv(*install, line)
        wrong = installed.unlike_their_wheels(self.prefix, by_content=not self.trusts_downloads)
        if wrong:
            message = "files are missing from uv's cache"
            raise _DamagedCache("environment-failed", message, None, wrong[:5])
        frozen = self.uv("pip", "freeze", "--quiet", "--python", self.prefix + "/bin/python")
        source = re.escape(quote(os.fsencode(self.source), safe="/+,:;=@!$&'()*"))
        lines = re.sub("(?<=file://)" + source, "<source>", frozen).splitlines()
        lines = [self.checkouts.get(unquote(line), line) for line in lines]
        self.done["lock"] = dict(self.done["lock"], pip=installed.only_uvs(self.prefix, lines))

    def go_without(self, line: str, instead: List[str]) -> None:
        self.say("the project cannot be installed as a package, so only its dependencies are")
        own = line.replace("<source>", quote(os.fsencode(self.source)))
        lines = fs.tail(self.file("requirements.txt"), 1 << 26).splitlines()
        kept = [other for other in lines if other != own] + instead
        fs.write(self.file("requirements.txt"), os.fsencode("\n".join(kept)))

    def do_check_out(self, lists: List[str]) -> None:
        for name in lists:
            self.checkouts.update(checkouts.check_out(self.file(name), self.prefix, self.run))

    def do_note_installed(self) -> None:
        os.makedirs(self.file("scratch"), exist_ok=True)
        fs.write(self.file("scratch/before"), "\n".join(installed.names(self.prefix)).encode())

    def do_prove(self, activation: str) -> None:
        env = shell.variables_after({"lines": activation, "login": False, "variables": self.env})
        argv = [self.prefix + "/bin/python", "-B", "-c", location.RUN_ALONE, prove_built.__file__]
        self.run([*argv, self.file("scratch/before")], env)

    def do_fetch_pip(self) -> None:
        """Fetch pip for a run's `pip install`, if Python has none. A failure is no error."""
        python = self.prefix + "/bin/python"
        if glob.glob(glob.escape(self.prefix) + "/lib/python*/site-packages/pip"):
            return
        argv = [python, "-c", "import os; print(os.path.dirname(os.__file__))"]
        standard_library = programs.run(argv, self.env)["out"].strip()
        if layer.find_pip(self.prefix, standard_library):
            return
        target = os.path.join(self.prefix, layer.OWN_PIP)
        try:
            self.uv(
                "pip", "install", "--python", python, "--link-mode=copy", "--target", target, "pip"
            )
        except Refusal:
            removal.remove(target)

    def do_patch(self, name: str, changes: List[Json]) -> None:
        patch.apply(self.prefix, name, changes)

    def do_link_cuda(self, folders: List[str]) -> None:
        """Link only CUDA's libraries, since a whole `lib` on the path would break programs."""
        wheels = glob.glob(glob.escape(self.prefix) + "/lib/python*/site-packages/nvidia/*/lib")
        os.mkdir(self.file("cuda"))
        for folder in (*folders, *wheels):
            for name in fs.names_in(folder):
                link = os.path.join(self.file("cuda"), name)
                is_cudas = _CUDA_LIBRARY.match(name) and not _OF_THE_DRIVER.match(name)
                if is_cudas and not os.path.lexists(link):
                    os.symlink(os.path.join(folder, name), link)

    def do_shell(self, lines: str) -> None:
        env = pipconfig.for_uv(self.env, self.order["own_index"])[0]
        path = os.pathsep.join((self.env.get("PATH", ""), os.path.dirname(self.order["uv"])))
        self.run(*programs.bash(lines, dict(env, PATH=path, ONGPU_RUN_DIR=self.source)))

    def do_redirect(self) -> None:
        editable.redirect(self.prefix, self.source)

    def do_inspect(self, activation: str) -> None:
        env = shell.variables_after({"lines": activation, "login": False, "variables": self.env})
        self.done["installed"] = shell.installed([self.prefix + "/bin/python"], env)

    def do_image(self, runtime: str, name: str, is_file: bool, keep_archive: bool) -> None:
        image = self.done["image"] = {"runtime": runtime, "name": name, "id": name, "archive": None}
        os.mkdir(self.file("image"))
        if runtime not in container.LIKE_APPTAINER:
            if keep_archive:  # each node has a store of its own
                image["archive"] = self.file("image/image.tar")
            image["id"], digest = images.pull(self.run, runtime, name, image["archive"])
            self.done["lock"] = dict(self.done["lock"], image=digest)
        elif not is_file:
            sif = image["id"] = self.file("image/image.sif")
            images.convert(self.run, self.say, self.env, runtime, name, sif, self.file("scratch"))
        elif os.path.isfile(name):  # what it holds is read again when the file is replaced
            info = os.stat(name)
            self.done["read_in_place"] = [
                (os.path.realpath(name), [info.st_size, info.st_mtime_ns])
            ]
        with ignoring(Refusal):  # an image need not have a Python
            argv = container.words(image, {location.AGENT: False}, "/", [], self.env)
            self.done["installed"] = shell.installed([*argv, "python3", "-s"], self.env)

    def forget_the_cache(self) -> None:
        if removal.is_ours(self.env.get("UV_CACHE_DIR", "/")):
            removal.remove(self.env["UV_CACHE_DIR"])
        else:  # the user's own, so not ours to empty
            self.env["UV_NO_CACHE"] = "1"


def _blames_the_cache(refusal: Refusal) -> bool:
    if isinstance(refusal, _DamagedCache):
        return True
    output = " ".join(refusal.finding["evidence"])
    return bool(re.search(r"archive-v\d|the distribution cache", output))


def _is_worth_looking_into(refusal: Refusal) -> bool:
    """Return whether code of the user's failed, which they may try again by hand."""
    text = " ".join(refusal.finding["evidence"])
    has_run = re.search(r"Failed to (download and )?build|ongpu: post_install|was built, and", text)
    return bool(has_run) and not re.search(r"No space left|quota exceeded", text)


def _is_needed(name: str) -> bool:
    """Return whether runs need a file that the build made, unlike a back end's leftovers."""
    return not re.search(r"(^|/)build/(lib|temp|bdist)[./]|\.egg-info/", name)
