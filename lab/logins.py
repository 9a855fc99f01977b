"""Accounts, sshd, and the `ssh` through which this machine reaches the lab."""

import shutil

from lab.layout import BETA, CLUSTERS, OTP_KEY, USERS, Cluster, Node
from lab.nodes import HUB
from lab.shell import STATE, run, write

SSHD = """
HostKey /etc/ssh/lab_key
UsePAM yes
PasswordAuthentication no
KbdInteractiveAuthentication yes
AuthenticationMethods publickey
MaxStartups 100
LogLevel INFO
Match User otp
    AuthenticationMethods publickey,keyboard-interactive
"""
PAM = """
auth required pam_oath.so usersfile=/etc/users.oath window=20
account required pam_permit.so
session required pam_permit.so
"""
STRICT_PORT = 2222  # of beta, where a test can start an sshd of its own
LIMITED = '[ -n "$SLURM_JOB_ID" ] || { ulimit -St 600; }\n'


def make_keys() -> None:
    for name in ("user_key", "host_key"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", STATE / name)


def configure(cluster: Cluster) -> None:
    files = cluster.login.files
    forwards = "DisableForwarding yes\n" * (cluster is not BETA)  # which is a jump host
    # All tests come from one address, and one test's refused logins must not shut out the next.
    penalties = "PerSourcePenalties no\n" * (cluster.suite == "trixie")
    write(files / "etc/ssh/sshd_config", forwards + penalties + SSHD)
    write(files / "etc/ssh/lab_key", (STATE / "host_key").read_text(), 0o600)
    write(files / "etc/pam.d/sshd", PAM)
    if cluster.scheduler == "slurm":  # as if it served its nodes these folders by NFS
        write(files / "etc/exports", "/home *(rw)\n/scratch *(rw)\n/scratch/small *(rw)\n")
    write(files / "etc/users.oath", f"HOTP otp - {OTP_KEY}\n", 0o600)
    for uid, user in enumerate(USERS, 2000):
        home = cluster.shared / "home" / user
        scratch = cluster.shared / "scratch" / user
        project = cluster.shared / "scratch/science" / user
        write(home / ".ssh/authorized_keys", (STATE / "user_key.pub").read_text())
        write(home / ".lab/calls", "")
        if user == "noisy":
            write(home / ".cshrc", 'echo "Quota: 42% of 3 GB"\necho -n "no newline"\n')
            write(home / ".bash_profile", "echo Welcome; echo 'to the cluster' >&2\n")
        if user == "limited":
            write(home / ".bashrc", LIMITED)
            write(home / ".bash_profile", ". ~/.bashrc\n")
        for folder in (scratch, project):
            folder.mkdir(parents=True)
        run("chown", "-R", f"{uid}:{uid}", home, scratch, project)


def boot_lines(cluster: Cluster, node: Node) -> str:
    lines = "".join(
        f"id {user} >/dev/null 2>&1 || useradd -M -U -u {uid} -s {shell} -p '*' {user}\n"
        for uid, (user, shell) in enumerate(USERS.items(), 2000)
    )
    if node is cluster.login:
        lines += "mkdir -p /run/sshd\n/usr/sbin/sshd -E /var/log/sshd.log\n"
    return lines


def write_client() -> None:
    """An `ssh` for PATH that knows the lab's hosts and reads none of the user's own files."""
    host_key = (STATE / "host_key.pub").read_text()
    write(STATE / "known_hosts", "".join(f"{c.login.address} {host_key}" for c in CLUSTERS))
    hosts = "".join(f"Host {c.name}\n    HostName {c.login.address}\n" for c in CLUSTERS)
    hosts += "".join(
        f"Host {c.name}.link\n    HostName {c.login.address}\n"
        f"    ProxyCommand socat - UNIX-CONNECT:{STATE}/{c.name}.link\n"
        for c in CLUSTERS
    )
    write(
        STATE / "ssh_config",
        f"""{hosts}Host behind-jump
    HostName {CLUSTERS[0].login.address}
    ProxyJump {CLUSTERS[1].name}
Host behind-code
    HostName {CLUSTERS[0].login.address}
    ProxyJump otp@{CLUSTERS[1].name}
Host behind-two
    HostName {CLUSTERS[0].login.address}
    ProxyJump {CLUSTERS[1].name},otp@{CLUSTERS[1].name}:22
Host behind-command
    HostName {CLUSTERS[0].login.address}
    ProxyCommand ssh -W %h:%p otp@{CLUSTERS[1].name}
Host strict
    HostName {CLUSTERS[1].login.address}
    Port {STRICT_PORT}
Host behind-strict-*
    HostName {CLUSTERS[0].login.address}
    ProxyJump otp@strict
Host unknown-key
    HostName {CLUSTERS[0].login.address}
    HostKeyAlias unknown-key
Host *
    User plain
    IdentityFile {STATE}/user_key
    IdentitiesOnly yes
    UserKnownHostsFile {STATE}/known_hosts
    StrictHostKeyChecking yes
    ProxyCommand nsenter --net=/run/netns/{HUB} socat - TCP:%h:%p,nodelay
""",
    )
    real = shutil.which("ssh", path="/usr/bin:/bin")
    write(STATE / "bin/ssh", f'#!/bin/sh\nexec {real} -F {STATE}/ssh_config "$@"\n', 0o755)
