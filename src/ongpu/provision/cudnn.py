"""`--cudnn`: the user's own archive, into the CUDA that it is for."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from shlex import quote

from pyinfra.api import FileUploadCommand, operation

from ongpu.model.findings import Error, Finding, error
from ongpu.model.stack import numbers
from ongpu.provision import operations
from ongpu.provision.cudnn_archive import Archive
from ongpu.provision.engine import Step
from ongpu.provision.machine import Machine
from ongpu.provision.operations import Commands, ask, holds, keep_a_copy

# The default one first. The runtime's own file name has its version, in every release.
_FIND = """
for each in /usr/local/cuda/lib64 /usr/local/cuda-*/lib64 /opt/cuda*/lib64 /usr/lib/*-linux-gnu; do
    for file in $each/libcudart.so.*.*; do
        [ -e "$file" ] && echo "${file##*.so.} $(cd -P $each/.. && pwd) $each"
    done
done; true
"""
_WORK = "/var/lib/ongpu/cudnn"


@dataclass(frozen=True)
class Cuda:
    version: tuple[int, ...]
    headers: str
    libraries: str


def installed(machine: Machine) -> list[Cuda]:
    found = []
    for version, top, folder in re.findall(r"(?m)^([\d.]+) (\S+) (\S+)$", machine.run(_FIND).out):
        if folder.startswith("/usr/lib/"):  # the distribution's, whose folders are dpkg's
            found.append(Cuda(numbers(version, 2), "/usr/local/include", "/usr/local/lib"))
        else:
            top = re.sub(r"/targets/[^/]+$", "", top)
            found.append(Cuda(numbers(version, 2), f"{top}/include", f"{top}/lib64"))
    return found


def matching(wanted: str, found: Sequence[Cuda]) -> Cuda | None:
    """From CUDA 11 on, a cuDNN serves every release of its family."""
    version = numbers(wanted, 2)
    exact = (one for one in found if one.version == version)
    kin = (one for one in found if one.version[0] == version[0] >= 11)
    return next(exact, None) or next(kin, None)


def _mismatch(machine: Machine, archive: Archive, found: Sequence[Cuda]) -> Finding | None:
    if archive.architecture != (has := machine.agent.machine.architecture):
        message = f"{machine.name} is {has}, and {archive.path.name} is for {archive.architecture}"
        return error("cudnn-mismatch", message, f"download cuDNN for {has}")
    if matching(archive.cuda, found):
        return None
    has = ", ".join(dict.fromkeys(".".join(map(str, one.version)) for one in found))
    message = f"cuDNN {archive.version} in {archive.path.name} is for CUDA {archive.cuda}, and "
    message += f"{machine.name} has {f'CUDA {has}' if has else 'no CUDA'}"
    fix = f"download cuDNN for CUDA {has}, or " * bool(has) + f"install CUDA {archive.cuda} there"
    return error("cudnn-mismatch", message, fix)


def steps(machines: Sequence[Machine], archive: Archive) -> dict[Machine, list[Step]]:
    found = {one: installed(one) for one in machines}
    if faults := [x for one in machines if (x := _mismatch(one, archive, found[one]))]:
        raise Error(*faults)
    planned = {}
    for one in machines:
        cuda = matching(archive.cuda, found[one])
        assert cuda
        title = f"install cuDNN {archive.version} in {posixpath.dirname(cuda.libraries)}"
        path = f"/etc/ld.so.conf.d/ongpu-cuda-{'.'.join(map(str, cuda.version))}.conf"
        changes = (
            Step(title, _install, {"archive": archive, "cuda": cuda}),
            operations.file(f"name its folder in {path}", path, f"{cuda.libraries}\n"),
        )
        library = f"{cuda.libraries}/libcudnn.so.{numbers(archive.version)[0]}"
        listed = "$(ldconfig -p | sed -n 's/.*libcudnn.*=> //p')"  # perhaps by another of its names
        is_known = f"""for x in {listed}; do [ "$x" -ef {quote(library)} ] && exit; done; exit 1"""
        known = operations.unless("run ldconfig", is_known, "ldconfig", follows=changes[:1])
        planned[one] = [*changes, known]
    return planned


@operation()
def _install(archive: Archive, cuda: Cuda) -> Commands:
    def path_of(name: str) -> str:
        return f"{cuda.headers if name.endswith('.h') else cuda.libraries}/{name}"

    listing = ask(
        f"for f in {cuda.headers}/cudnn*.h {cuda.libraries}/libcudnn*; do "
        'if [ -L "$f" ]; then echo "$f -> $(readlink "$f")"; '
        'elif [ -f "$f" ]; then echo "$f $(sha256sum < "$f" | cut -c-64)"; fi; done'
    )
    has = dict(re.findall(r"(?m)^(\S+) (.*)$", listing))
    due = [name for name, content in archive.content.items() if has.get(path_of(name)) != content]
    # ldconfig would prefer a later release of this major version. Other majors can live beside it.
    same_major = re.compile(rf".*/libcudnn\w*\.so\.{numbers(archive.version)[0]}\.[\d.]+")
    stale = set(filter(same_major.fullmatch, has)) - set(map(path_of, archive.content))
    if due:
        if archive.is_xz and not holds("command -v xz"):
            yield from operations.refresh()
            yield from operations.install(
                "xz-utils" if operations.machine().family == "debian" else "xz"
            )
        yield f"rm -rf {_WORK}; mkdir -p {cuda.headers} /var/lib/ongpu && mkdir -m 700 {_WORK}"
        yield FileUploadCommand(str(archive.path), f"{_WORK}/archive")
        members = " ".join(archive.members[name] for name in due)
        yield f"cd {_WORK} && tar -xf archive --no-same-owner --no-same-permissions {members}"
    for path in sorted(stale):
        yield f"{keep_a_copy(path)} && rm {path}"
    for name in sorted(due, key=lambda name: archive.content[name].startswith("->")):
        source, path = f"{_WORK}/{archive.members[name]}", path_of(name)
        # A new file under the old name, so that programs which have the old one open go on.
        yield (
            f"{keep_a_copy(path)} && cp -P --remove-destination {source} {path} && "
            f"{{ [ -L {path} ] || chmod a+r {path}; }}"
        )
    if due or stale:
        yield f"rm -rf {_WORK}; ldconfig"
