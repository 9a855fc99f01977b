"""The Debian root file systems that the lab's nodes run on."""

import shutil
from pathlib import Path

from lab.shell import CACHE, run, write

COMMON = (
    "slurmctld slurmd slurm-client munge openssh-server python3 tcsh libpam-oath "
    "iproute2 procps git rsync ca-certificates tini"
)
PACKAGES = {
    "bookworm": f"{COMMON} slurmdbd mariadb-server dataset-fashion-mnist lmod "
    "podman runc uidmap docker-registry",
    "trixie": f"{COMMON} environment-modules htcondor",
    # No systemd runs in a node, so Debian's `systemctl` for containers carries out the units.
    "bare": "openssh-server python3 sudo systemctl systemd-standalone-tmpfiles tcsh libpam-oath "
    "procps ca-certificates tini",
}


def image(suite: str) -> Path:
    """Build the image, or bring it up to date with PACKAGES, and return its folder."""
    root = CACHE / "images" / suite
    stamp = root.with_suffix(".packages")
    if not stamp.exists():
        print(f"lab: building the {suite} image; this takes a few minutes, once", flush=True)
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir(parents=True)
        release = "trixie" if suite == "bare" else suite
        run("unshare", "--mount", "debootstrap", "--variant=minbase", release, root)
        write(root / "usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", 0o755)
        write(root / "etc/dpkg/dpkg.cfg.d/lab", "force-unsafe-io\npath-exclude=/usr/share/doc/*\n")
        stamp.write_text("")
    if stamp.read_text() != PACKAGES[suite]:
        _install(root, PACKAGES[suite])
        stamp.write_text(PACKAGES[suite])
    return root


def _install(root: Path, packages: str) -> None:
    script = f"""
        mount -t proc proc /proc
        apt-get update
        apt-get install -y --no-install-recommends {packages}
        apt-get clean
    """
    shutil.copy("/etc/resolv.conf", root / "etc/resolv.conf")
    # Its own PID namespace ends any daemon that a package's script starts.
    run(
        *("unshare", "--mount", "--pid", "--fork", "chroot", root, "/bin/sh", "-ec", script),
        env={"DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C"},
    )
    (root / "etc/resolv.conf").write_text("")
