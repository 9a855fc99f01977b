"""Archives laid out and named as cuDNN's are. Their libraries are real, and do one thing."""

import io
import subprocess
import tarfile


def library(folder, soname, value):
    path = folder / "made.so"
    words = ["cc", "-shared", f"-Wl,-soname,{soname}", "-o", path, "-x", "c", "-"]
    subprocess.run(
        words, input=f"long cudnnGetVersion() {{ return {value}; }}".encode(), check=True
    )
    return path.read_bytes()


def cudnn(folder, version, cuda, extra=(), machine=None):
    major, minor, patch = version.split(".")
    is_old = int(major) < 8
    name = (
        f"cudnn-{cuda}-linux-x64-v{version}.38"
        if is_old
        else f"cudnn-linux-x86_64-{version}.29_cuda{cuda}-archive"
    )
    top, lib = ("cuda", "lib64") if is_old else (name, "lib")
    header = f"#define CUDNN_MAJOR {major}\n#define CUDNN_MINOR {minor}\n#define CUDNN_PATCHLEVEL {patch}\n"
    code = library(folder, f"libcudnn.so.{major}", major + minor + patch)
    members = {
        f"{top}/{lib}/libcudnn.so": f"libcudnn.so.{major}",
        f"{top}/{lib}/libcudnn.so.{major}": f"libcudnn.so.{version}",
        f"{top}/{lib}/libcudnn.so.{version}": code[:18] + (machine or code[18:20]) + code[20:],
        f"{top}/include/{'cudnn.h' if is_old else 'cudnn_version.h'}": header.encode(),
        f"{top}/LICENSE": b"",
        **dict(extra),
    }
    path = folder / (name + (".tgz" if is_old else ".tar.xz"))
    with tarfile.open(path, "w:gz" if is_old else "w:xz") as archive:
        for inner, content in members.items():
            member = tarfile.TarInfo(inner)
            member.uid, member.mode = 2000, 0o640
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path
