"""Run the system's `ssh`, with one shared connection for each site."""

import hashlib
import os
import re
import shlex
import shutil
import stat
import subprocess
import time
from pathlib import Path

from ongpu.agent.base import child
from ongpu.agent.base.debug import ignoring
from ongpu.model.findings import Error, error, refuse
from ongpu.sites import early, home
from ongpu.sites.config import Site

KEEP_OPEN = "12h"
REFUSED_S = 600  # after a second login is refused, ongpu does not retry it unasked for this long
_terminal = "/dev/tty"
# None of these bears on authentication or on host keys, which stay as the user set them.
OPTIONS = (
    "ClearAllForwardings=yes",
    "ForwardX11=no",
    "RemoteCommand=none",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=4",
)
_NO_ANSWERS = """\
#!/bin/sh
case $1 in *passphrase*) exit 1 ;; *fingerprint*) echo no; exit ;; *presence*) exit ;; esac
echo "Permission denied (keyboard-interactive)." >> "$ONGPU_JUMP_LOG"
kill $PPID
sleep 1
"""


class Denied(Error):
    """A server has refused a login, which it counts against the user's address."""

    by_a_proxy = False  # a jump host has, so the site itself was never reached


def socket_path(site: Site) -> Path:
    # Not under the home folder: a socket's path has 104 bytes, and NFS takes no sockets.
    folder = Path(f"/tmp/ongpu-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    info = folder.lstat()
    if info.st_uid != os.getuid() or not stat.S_ISDIR(info.st_mode) or info.st_mode & 0o077:
        raise refuse("site-error", f"{folder} is not private to you", f"rm -r {folder}")
    return folder / hashlib.sha256(os.fsencode(f"{home.config()}\0{site.ssh}")).hexdigest()[:16]


def never_ask() -> None:
    """Never prompt at the terminal. This is for a server, whose terminal nobody watches."""
    global _terminal
    _terminal = ""


def has_terminal() -> bool:
    try:
        os.close(os.open(_terminal, os.O_RDWR))
    except OSError:
        return False
    return True


def can_ask(may_prompt: bool) -> bool:
    """Return whether ssh can ask a person, at the terminal or through the user's own program."""
    return may_prompt and (has_terminal() or bool(os.environ.get("SSH_ASKPASS")))


def command(
    site: Site, remote: str, may_prompt: bool, patience: int, alone: bool = False
) -> tuple[list[str], bool]:
    """Return the words that run `remote` on the site, and whether they may ask at the terminal.

    With `alone`, ssh logs in anew, beside the shared connection.
    """
    if not shutil.which("ssh"):
        raise refuse("site-unreachable", "there is no ssh on PATH", "install OpenSSH's client")
    options, path = list(OPTIONS), socket_path(site)
    shared = not alone and is_shared(site)
    if alone:
        options.append("ControlPath=none")
    elif shared or not is_shared_by_the_user(site):
        options += ["ControlMaster=auto", f"ControlPath={path}", f"ControlPersist={KEEP_OPEN}"]
        if shared and time.time() < (home.recall(_refusal_key(site)) or 0) + REFUSED_S:
            options.append("ProxyCommand=false")  # sshd bans an address whose logins keep failing
    else:
        shared = True
    asks = may_prompt and not shared and has_terminal()
    is_silent = not asks and not (may_prompt and os.environ.get("SSH_ASKPASS"))
    proxy = {} if shared else proxy_settings(site)
    if is_silent or not proxy:  # the timeout would run on while a person answers a jump host
        options.append(f"ConnectTimeout={patience}")
    if is_silent:  # or ssh sends empty answers, which can lock an account
        options.append("BatchMode=yes")
        if "proxyjump" in proxy:  # ssh passes no option on to a jump host
            options.append(f"ProxyCommand={_silent_jump(site, proxy['proxyjump'], patience)}")
    words = ["ssh", "-T", *(word for option in options for word in ("-o", option))]
    words += ["--", str(site.ssh), remote]
    if is_silent:
        return ["env", *_no_answers(), f"ONGPU_JUMP_LOG={_jump_log(site)}", *words], False
    if asks:
        # ssh must share our terminal to ask there, yet the shared connection must outlive that.
        return ["sh", "-c", 'trap "" INT HUP; exec "$@"', "sh", *words], True
    return words, False


def proxy_settings(site: Site) -> dict[str, str]:
    """Return the site's `proxyjump` or `proxycommand`, if the user's configuration has one."""
    words = ["ssh", "-G", "--", str(site.ssh)]
    output = child.run(words, stdin=subprocess.DEVNULL, capture_output=True).stdout
    return dict(re.findall(r"(?m)^(proxyjump|proxycommand) (.*)", os.fsdecode(output)))


def _jump_log(site: Site) -> Path:
    """Return the file for a proxy's messages, which ssh discards with a shared connection."""
    return Path(f"{socket_path(site)}.log")


def _silent_jump(site: Site, hosts: str, patience: int) -> str:
    """Return the command that ssh makes of `ProxyJump`, but with `BatchMode` for each host."""
    before, _, last = hosts.rpartition(",")
    words = ["ssh", "-E", str(_jump_log(site)), "-o", "BatchMode=yes"]
    words += ["-o", f"ConnectTimeout={patience}"]
    if before:
        words += ["-o", f"ProxyCommand={_silent_jump(site, before, patience)}"]
    with_a_port = re.fullmatch(r"(.*):(\d+)", last.removeprefix("ssh://"))
    host, port = with_a_port.groups() if with_a_port else (last, None)
    if port:
        words += ["-p", port]
    host = re.sub(r"[][]", "", host)
    return f"{shlex.join(words).replace('%', '%%')} -W '[%h]:%p' -- {shlex.quote(host)}"


def _no_answers() -> list[str]:
    """Return variables for an ssh that `BatchMode` does not reach, such as a `ProxyCommand`'s.

    With no terminal, that ssh would answer each question with an empty line. These variables end it
    instead.
    """
    path = home.state() / "no-answers"
    if not path.exists():
        home.save(path, _NO_ANSWERS.encode(), 0o700)
    return [f"SSH_ASKPASS={path}", "SSH_ASKPASS_REQUIRE=force", "DISPLAY=none"]


def _control(site: Site, verb: str, *options: str) -> bool:
    words = ["ssh", *options, "-O", verb, "--", str(site.ssh)]
    return child.run(words, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def is_shared(site: Site) -> bool:
    return bool(site.ssh) and early.is_listening(str(socket_path(site)))


def is_shared_by_the_user(site: Site) -> bool:
    """Return whether the user's own configuration has a shared connection open."""
    return _control(site, "check")


def keep_open(site: Site) -> None:
    """Use the shared connection, if there is one, so that it does not count as idle."""
    if is_shared(site):
        words = command(site, "true", may_prompt=False, patience=20)[0]
        child.run(words, stdin=subprocess.DEVNULL, capture_output=True)


def log_out(site: Site) -> None:
    """Close the shared connection, once the commands that use it have ended."""
    if site.ssh and socket_path(site).exists():
        _control(site, "stop", "-o", f"ControlPath={socket_path(site)}")


def is_full(stderr: str) -> bool:
    """Return whether the shared connection is at sshd's `MaxSessions`. ssh then logs in anew."""
    return "Session open refused by peer" in stderr


def note_a_refusal(site: Site, stderr: str) -> None:
    if "Permission denied" in stderr:
        home.remember(_refusal_key(site), time.time())


def _refusal_key(site: Site) -> str:
    return f"refused/{socket_path(site).name}"


def explain(site: Site, stderr: str, may_prompt: bool) -> Error:
    """Return the error that says why ssh ended before the agent answered."""
    with ignoring(FileNotFoundError):
        stderr += os.fsdecode(_jump_log(site).read_bytes())
        _jump_log(site).unlink()
    lines = [line.strip() for line in stderr.splitlines() if line.strip(" @\r")][-4:]
    by_hand = f"ssh {shlex.quote(str(site.ssh))}"
    if "Host key verification failed" in stderr:
        message = f"ssh does not trust the host key of {site.ssh}"
        return refuse("login-needed", message, f"{by_hand}, and check the key it shows", lines)
    if is_full(stderr):
        message = f"{site.name} allows no more commands at once on your login (its MaxSessions)"
        fix = "end another command that uses it; Ctrl-C on one that follows a run leaves the run"
        if may_prompt:
            fix += "; or type this one at a terminal, to log in a second time"
        return refuse("site-unreachable", message, fix)
    if denied := re.search(r"Permission denied \((.*)\)|Too many authentication", stderr):
        could_ask = re.search("keyboard-interactive|password", denied[1] or "")
        if site.root and could_ask and not (may_prompt and has_terminal()):
            message = f"{site.name} wants a password or a one-time code"
            fix = f"ongpu site login {site.name}"
        else:
            message, fix = f"{site.ssh} did not let you in", f"make `{by_hand}` work, in a terminal"
        denial = Denied(error("login-needed", message, fix, lines))
        # The proxy's ssh has ended, and so the site's has got no greeting.
        denial.by_a_proxy = bool(re.search("kex_exchange_identification|by UNKNOWN port", stderr))
        return denial
    message = f"cannot reach {site.address} ({site.ssh})"
    return refuse("site-unreachable", message, f"check the network or VPN; try `{by_hand}`", lines)
