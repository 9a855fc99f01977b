"""An input as this machine can supply it, when a site asks for its files."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from ongpu.agent.base import trees, wire
from ongpu.model import credentials
from ongpu.model.data import on_the_way_to
from ongpu.model.findings import Error, refuse
from ongpu.model.tree import Stats

# For each name its kind (file, program, folder or link), its size and its version.
Manifest = dict[str, tuple[str, int, str]]
Piece = tuple[str, int, bytes]  # a name, an offset and the bytes there


class Feed:
    """The files of an input. Subclasses read them from a folder or from a bucket."""

    manifest: Manifest
    stats: Stats
    inner: str  # the file's name if the input is a single file, and empty for a folder

    def read(self, name: str, offset: int) -> Iterator[bytes]:
        raise NotImplementedError

    def pieces(self, wanted: dict[str, int]) -> Iterator[Piece]:
        """Yield the bytes of each wanted file, from the offset that `wanted` gives for it."""
        for name, offset in wanted.items():
            if not self.manifest[name][1]:
                yield name, 0, b""
            for data in self.read(name, offset):
                yield name, offset, data
                offset += len(data)

    def starts_with(self, name: str, length: int, sha256: str) -> bool:
        """Return whether the part of a file that a site has from an earlier try is still right."""
        return True

    def sign(self, names: Sequence[str]) -> list[str] | None:
        """Return addresses at which a site can fetch the files for a short time, with no key."""
        return None

    def close(self) -> None:
        """Take back what `sign` has granted."""


class Folder(Feed):
    """A folder, or a single file, on this machine.

    Links are followed, unless they are part of a repository. From a folder of the user's own,
    credentials are left out, and listed in `kept_home`.
    """

    def __init__(
        self, path: Path, keeps_links: bool = False, only: Sequence[str] | None = None
    ) -> None:
        self.only = None if only is None else {name for x in only for name in on_the_way_to(x)}
        self.keeps_links = keeps_links
        self.manifest, self.stats = {}, {}
        self.kept_home: list[str] = []
        self._links: list[str] = []  # that were followed
        if not keeps_links and credentials.is_a_home(path):
            message = f"{path} is a home or holds one, with your keys, and so is not sent"
            raise refuse("bad-data", message, "name the folder in it that has the data")
        if not keeps_links and credentials.is_a_folder_of_keys(str(path)) and path.is_dir():
            message = f"{path} is a folder of keys and logins, and so is not sent"
            raise refuse("bad-data", message, "to send one of them, name that file")
        try:
            info = path.stat()
            self.inner = "" if stat.S_ISDIR(info.st_mode) else path.name
            self.top = os.path.join(path.parent if self.inner else path, "")
            self._add(self.inner, info, ())
        except OSError as problem:
            raise _unreadable(problem) from None

    def _add(self, name: str, info: os.stat_result, above: tuple[tuple[int, int], ...]) -> None:
        """Add a file, or a folder with its content.

        `above` identifies its parents, to end a loop.
        """
        if len(above) > trees.DEEPEST:
            message = f"{self.top} has folders over {trees.DEEPEST} deep"
            raise refuse("bad-data", message, "send it as an archive")
        if above and not self.keeps_links and self._is_a_credential(name, info):
            self.kept_home.append(name)
        elif stat.S_ISREG(info.st_mode):
            self.stats[name] = (info.st_mode & 0o777, info.st_mtime_ns)
            kind = "program" if info.st_mode & stat.S_IXUSR else "file"
            self.manifest[name] = (kind, info.st_size, _tag(info))
        elif stat.S_ISLNK(info.st_mode):
            self.manifest[name] = ("link", 0, os.readlink(self.top + name))
        elif stat.S_ISDIR(info.st_mode) and (identity := (info.st_dev, info.st_ino)) not in above:
            entries = sorted(os.scandir(self.top + name), key=lambda entry: entry.name)
            if name and not entries:
                self.manifest[name] = ("folder", 0, "")
            folder, parents = os.path.join(name, ""), (*above, identity)
            for entry in entries:
                inner = folder + entry.name
                if self.only is not None and inner not in self.only:
                    continue
                if entry.is_symlink() and not self.keeps_links:
                    self._links.append(inner)
                self._add(inner, entry.stat(follow_symlinks=not self.keeps_links), parents)

    def keep_inner_links(self) -> None:
        """Send a link as a link if its file is sent too, as in a Hugging Face cache."""
        top = os.path.realpath(self.top)
        for name in self._links:
            target = os.path.relpath(os.path.realpath(self.top + name), top)
            if name in self.stats and target in self.stats:
                relative = os.path.relpath(target, os.path.dirname(name) or ".")
                self.manifest[name] = ("link", 0, relative)
                del self.stats[name]

    def _is_a_credential(self, name: str, info: os.stat_result) -> bool:
        """Judge by the name first. Of a data set's many files, only likely keys are opened."""
        if credentials.is_named_so(self.top + name):
            return True
        has_no_ending = "." not in name.rpartition("/")[2].lstrip(".")
        is_likely = (has_no_ending or name.endswith((".pem", ".key"))) and stat.S_ISREG(
            info.st_mode
        )
        return is_likely and credentials.holds_a_key(self.top + name, info.st_size)

    def read(self, name: str, offset: int) -> Iterator[bytes]:
        _, size, tag = self.manifest[name]
        try:
            file = os.open(self.top + name, os.O_RDONLY)
            try:
                while offset < size and (
                    data := os.pread(file, min(wire.CHUNK, size - offset), offset)
                ):
                    offset += len(data)
                    # Checked before the last piece, so that the site never has a wrong whole file.
                    if offset == size and _tag(os.fstat(file)) != tag:
                        offset = -1
                        break
                    yield data
            finally:
                os.close(file)
        except OSError as problem:
            raise _unreadable(problem) from None
        if offset != size:
            message = f"{self.top}{name} changed as it was being sent"
            raise refuse("bad-data", message, "run it again once nothing writes there")

    def starts_with(self, name: str, length: int, sha256: str) -> bool:
        digest = hashlib.sha256()
        with contextlib.closing(self.read(name, 0)) as parts:  # type: ignore[type-var]
            while length > 0:
                digest.update((data := next(parts))[:length])
                length -= len(data)
        return digest.hexdigest() == sha256


def _tag(info: os.stat_result) -> str:
    return f"{info.st_mtime_ns}.{info.st_ctime_ns}"


def _unreadable(problem: OSError) -> Error:
    is_link = problem.filename and os.path.islink(problem.filename)
    cause = "it is a link that leads nowhere" if is_link else problem.strerror
    return refuse(
        "bad-data", f"cannot read {problem.filename}: {cause}", "repair it, or move it away"
    )
