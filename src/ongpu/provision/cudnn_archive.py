"""What one of NVIDIA's cuDNN archives holds. It is read here, before root unpacks it anywhere."""

import hashlib
import lzma
import posixpath
import re
import tarfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from ongpu.model.findings import Error, refuse

# cuda/include and cuda/lib64 in the old layout; NAME-archive/include and /lib in the new one.
_PLACE = re.compile(
    r"(?:\./)?\w[\w.+-]*/(?:targets/[\w-]+/)?"
    r"(?:include/(cudnn\w*\.h)|lib(?:64)?/(libcudnn\w*\.(?:a|so[\d.]*)))"
)
_CUDA = re.compile(r"cudnn-(\d+\.\d+)-linux|[_-]cuda(\d+(?:\.\d+)?)")
_ARCHITECTURES = {62: "x86_64", 183: "aarch64", 21: "ppc64le"}  # by ELF's e_machine
_GET = "download cuDNN's tar file for Linux from NVIDIA, and keep its name"


@dataclass
class Archive:
    path: Path
    version: str = ""
    cuda: str = ""
    architecture: str | None = None
    members: dict[str, str] = field(default_factory=dict)  # by each file's own name
    content: dict[str, str] = field(default_factory=dict)  # a hash, or "-> " and a link's target
    is_xz: bool = False


def read(path: Path) -> Archive:
    found = Archive(path.absolute())
    try:
        with path.open("rb") as file:
            found.is_xz = file.read(6) == b"\xfd7zXZ\0"
            file.seek(0)
            with tarfile.open(fileobj=file, mode="r:*") as archive:
                for member in archive:
                    _take(found, archive, member)
                while archive.fileobj.read(1 << 20):  # to its checksum
                    pass
    except (tarfile.TarError, EOFError, OSError, lzma.LZMAError, zlib.error) as problem:
        if getattr(problem, "filename", None):
            raise _unfit(path, f"cannot be read: {getattr(problem, 'strerror', '')}") from None
        raise _unfit(path, "is no whole tar archive") from None
    if not found.version or not found.architecture:
        raise _unfit(path, "does not hold cuDNN's headers and libraries")
    # The old layout says which CUDA it is for only in the name that it came with.
    named = _CUDA.search(next(iter(found.members.values()))) or _CUDA.search(path.name)
    if not named:
        fix = "give it NVIDIA's own name again, like cudnn-10.1-linux-x64-v7.6.4.38.tgz"
        raise refuse("cudnn-mismatch", f"{path} does not say which CUDA it is for", fix)
    found.cuda = named[1] or named[2]
    return found


def _take(found: Archive, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
    leads_out = member.name.startswith("/") or ".." in member.name.split("/")
    is_plain = member.isfile() or member.isdir() or re.fullmatch(r"\w[\w.]*", member.linkname)
    if leads_out or member.islnk() or not is_plain:
        raise _unfit(found.path, f"has {member.name!r}, which NVIDIA's archives do not")
    if not (place := _PLACE.fullmatch(member.name)):
        return
    name = place[1] or place[2]
    found.members[name] = member.name
    if not (file := member.isfile() and archive.extractfile(member)):
        found.content[name] = f"-> {posixpath.basename(member.linkname)}"
        return
    digest = hashlib.sha256(start := file.read(1 << 20))
    while data := file.read(1 << 20):
        digest.update(data)
    found.content[name] = digest.hexdigest()
    if start.startswith(b"\x7fELF"):
        found.architecture = _ARCHITECTURES.get(int.from_bytes(start[18:20], "little"), "another")
    if numbers := re.findall(rb"#define CUDNN_(?:MAJOR|MINOR|PATCHLEVEL) +(\d+)", start):
        found.version = b".".join(numbers[:3]).decode()


def _unfit(path: Path, why: str) -> Error:
    return refuse("bad-option", f"--cudnn: {path} {why}", _GET)
