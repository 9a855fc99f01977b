"""Space out new logins, since servers ban an address whose logins keep failing.

A login that cannot ask for a code fails. For each such failure sshd 9.8 and later add 5 s to a
penalty, and shut the address out while that is over 15 s. fail2ban counts five in ten minutes.
"""

import contextlib
import fcntl
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ongpu.agent.base.debug import ignoring
from ongpu.model.findings import refuse
from ongpu.sites import home, ssh
from ongpu.sites.config import Site

PAUSES_S = (0, 10, 60, 600)  # after the first refusal in a row, the second, and so on
TURN_S = 3  # the longest wait to see what becomes of another command's login
_at_the_terminal: "dict[str, threading.RLock]" = {}


@contextlib.contextmanager
def turn(site: Site, may_prompt: bool) -> Iterator[None]:
    """Surround a connection's start. Refuse it if it would be one failed login too many."""
    if not site.ssh or ssh.is_shared(site):
        yield
    elif ssh.can_ask(may_prompt) or not site.root:  # a site that is being added has no root yet
        # One thread logs in at a time, so that the others share its connection and its code.
        with _at_the_terminal.setdefault(site.ssh, threading.RLock()):
            yield
        forget_refusals(site)
    else:
        with _unattended(site):
            yield


def forget_refusals(site: Site) -> None:
    if site.ssh:
        _forget(_records(site))


def _forget(records: tuple[str, str]) -> None:
    for record in records:
        with ignoring(OSError):
            home.forget(record)


def _records(site: Site) -> tuple[str, str]:
    """Name the records of refusals by the host itself, and by its proxy, which others may share."""
    own = str(site.ssh)
    proxy = " ".join(ssh.proxy_settings(site).values()) or own
    return f"logins/{home.key_of(Path(own))}", f"logins/{home.key_of(Path(proxy))}"


@contextlib.contextmanager
def _unattended(site: Site) -> Iterator[None]:
    own, of_the_proxy = records = _records(site)
    with contextlib.ExitStack() as lock:
        with ignoring(OSError):  # without a lock, only logins at the same moment are not spaced
            _wait_in_line(site, records, lock)
        for record in records:
            _refuse_if_too_soon(site, record)
        try:
            yield
        except ssh.Denied as denial:
            record = of_the_proxy if denial.by_a_proxy else own
            count = (home.recall(record) or {"count": 0})["count"] + 1
            words = denial.findings[0].evidence
            with ignoring(OSError):
                home.remember(record, {"count": count, "at": time.time(), "words": words})
            raise
        _forget(records)


def _wait_in_line(site: Site, records: tuple[str, str], lock: contextlib.ExitStack) -> None:
    """Let one of several logins go first. If it is refused, the others go one at a time too."""
    path = home.state() / f"{records[1]}.lock"
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    file = lock.enter_context(path.open("a"))
    deadline, has_waited = time.monotonic() + TURN_S, False
    while time.monotonic() < deadline and not ssh.is_shared(site):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            has_waited = True
            time.sleep(0.02)
            continue
        if has_waited and not any(map(home.recall, records)):
            lock.close()
        return


def _refuse_if_too_soon(site: Site, record: str) -> None:
    if not (last := home.recall(record)):
        return
    pause = PAUSES_S[min(last["count"], len(PAUSES_S)) - 1]
    passed = time.time() - last["at"]
    if 0 <= passed < pause and not ssh.is_shared(site) and not ssh.is_shared_by_the_user(site):
        finding = ssh.explain(site, "\n".join(last["words"]), may_prompt=False).findings[0]
        note = (
            f"ongpu does not try again by itself for {math.ceil(pause - passed)} s, "
            "or the server might ban your address"
        )
        fix = f"ongpu site login {site.name}"
        raise refuse(finding.code, finding.message, fix, [*finding.evidence, note])
