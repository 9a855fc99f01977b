"""Run the site's own programs, such as a scheduler's, and share their answers between clients."""

import atexit
import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from typing import Dict, List, Optional

from ..base import child, encoding, fs, location, removal
from ..base.call import Call
from ..base.debug import ignoring
from ..base.encoding import Json
from ..base.errors import Refusal
from . import profiles

PYTHON = sys.executable
# The only variables that a scheduler's program, and so a job, inherits. The rest could hold the
# caller's secrets, an enclosing job's SLURM_*, or an SBATCH_* that overrides the script.
KEPT = "HOME USER LOGNAME SHELL PATH LD_LIBRARY_PATH LANG TZ KRB5CCNAME"
# HTCondor takes any setting from a `_CONDOR_` variable, and sites name a user's schedd that way.
OF_A_SCHEDULER = re.compile(r"SLURM_CONF(_SERVER)?|CONDOR_CONFIG|_(CONDOR|condor)_(?!ANCESTOR)\w+")
PROFILE_S, SETUP_S, LOGIN_KEPT_S = 180, 3600, 3600
SHARED_S = 20  # the timeout of a program whose answer clients share


def run(
    argv: List[str],
    env: Optional[Dict[str, str]] = None,
    timeout: float = 30,
    cwd: Optional[str] = None,
) -> Json:
    """Run a program, and return its `status`, `out` and `err`. On a timeout `status` is None."""
    try:
        process = child.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
    except OSError as error:
        return {"status": 127, "out": "", "err": f"{argv[0]}: {error.strerror}"}
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:  # in steps, which show the client that the agent lives
        with contextlib.suppress(subprocess.TimeoutExpired):
            out, err = process.communicate(timeout=min(1, deadline - time.monotonic()))
            return {"status": process.returncode, "out": os.fsdecode(out), "err": os.fsdecode(err)}
    with ignoring(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    return {"status": None, "out": "", "err": f"{argv[0]} timed out"}


def bash(
    lines: str, env: Dict[str, str], login: bool = False
) -> "tuple[List[str], Dict[str, str]]":
    """Return the command and the variables that run these lines in bash.

    The lines go in a variable, so that they show in no list of processes.
    """
    script = 'ongpu_lines=$ONGPU_LINES; unset ONGPU_LINES; eval "$ongpu_lines"'
    words = ["bash", "-c", script]
    if login:
        words = profiles.login_shell(script, profiles.replace_the_shell())
    return words, dict(env, ONGPU_LINES=lines)


def shell_environment(
    lines: str, login: bool, base: Dict[str, str], cwd: Optional[str] = None
) -> Dict[str, str]:
    """Return the variables that bash has after these lines.

    Processes that the lines start are ended when the agent ends.
    """
    import tempfile  # slow to import

    # The output goes to files, since a process that is left running would keep a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as variables:
        argv, env = bash(f"{lines}\nexec /usr/bin/env -0 >&{variables.fileno()}", base, login)
        process = child.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=env,
            cwd=cwd,
            start_new_session=True,
            pass_fds=[variables.fileno()],
        )
        if lines:  # what a profile starts, such as ssh-agent, is the user's
            atexit.register(_end_process_group, process.pid)
        deadline = time.monotonic() + (SETUP_S if lines else PROFILE_S)
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        printed = os.fsdecode(os.pread(output.fileno(), 1 << 24, 0))
        listing = os.fsdecode(os.pread(variables.fileno(), 1 << 24, 0))
    if not listing:
        how = "took too long" if process.poll() is None else "ended"
        message = f"the shell {how} before the environment was set up"
        fix = "check `setup`, and your shell's start-up files on the site"
        raise Refusal("environment-failed", message, fix, printed.strip().splitlines()[-10:])
    return dict(item.split("=", 1) for item in listing.split("\0") if "=" in item)


def _end_process_group(leader: int) -> None:
    """End the processes that a shell left behind, once the shell itself is gone.

    This is safe, since a group's number is given to no other process while the group has members.
    """
    if not os.path.exists(f"/proc/{leader}") and os.path.isdir("/proc/self"):
        with ignoring(OSError):  # the group has no members left
            os.killpg(leader, signal.SIGTERM)


@functools.lru_cache(maxsize=None)
def login_environment() -> Dict[str, str]:
    """Return the variables of a login shell.

    `ssh HOST COMMAND` reads no profile, and that is where many sites set PATH.
    """
    try:
        return shell_environment("", True, dict(os.environ))
    except Refusal:
        return dict(os.environ)


@functools.lru_cache(maxsize=None)
def _scheduler_variables() -> Dict[str, str]:
    """Return the variables by which a login shell finds the scheduler.

    Starting that shell may take seconds, so the answer is cached for a while.
    """
    path = os.path.join(location.AGENT, "login.json")
    stamps = [_stamp(profile) for profile in profiles.paths()]
    cached = fs.read_json(path)
    if not (
        cached and cached["stamps"] == stamps and 0 <= time.time() - cached["at"] < LOGIN_KEPT_S
    ):
        env = login_environment()
        current = {name: env[name] for name in env if OF_A_SCHEDULER.fullmatch(name)}
        cached = {"stamps": stamps, "at": time.time(), "variables": current}
        with ignoring(OSError):  # without space, we only ask more often
            if __name__.startswith("ongpu_agent."):  # and not the client's own copy
                # Written beside the agent's folder, as in `rpc/bytecode.py`.
                with fs.replacing(path, beside=location.AGENT) as partial:
                    fs.write_json(partial, cached)
    variables: Dict[str, str] = cached["variables"]
    return variables


def _stamp(path: str) -> Optional[int]:
    return os.stat(path).st_ctime_ns if os.path.exists(path) else None


def environment_for(program: str) -> Dict[str, str]:
    source = os.environ if shutil.which(program) else login_environment()
    kept = {
        name: source[name]
        for name in source
        if name in KEPT.split() or OF_A_SCHEDULER.fullmatch(name)
    }
    kept = dict(_scheduler_variables(), **kept)
    if program != "sbatch":  # whose variables the job would inherit
        kept["SLURM_TIME_FORMAT"] = "%s"
    return kept


def ask(call: Call, argv: List[str], timeout: float = 30, needs: Optional[str] = None) -> Json:
    """Run a program. If it is a shell line, `needs` is a program that must be on its PATH."""
    return dict(run(argv, environment_for(needs or argv[0]), timeout), asked_at=time.time())


def ask_with_file(call: Call, argv: List[str], text: str) -> Json:
    """Write `text` to a temporary file, and run the program with that path as its last word."""
    path = fs.spare_name(os.path.join(call.root, "asked"))
    try:
        fs.write(path, os.fsencode(text))
        env = dict(environment_for(argv[0]), SLURM_TIME_FORMAT="%s")
        return dict(run([*argv, path], env, 20), asked_at=time.time())
    finally:
        removal.remove(path)


def ask_shared(call: Call, argv: List[str], max_age: float, after: float) -> Json:
    """Do as `ask`, but reuse any client's answer from since `after`, if under `max_age` old.

    Its age is counted until this call began, so that the wait for the lock does not outdate it.
    """
    import hashlib  # slow to import

    from ..base import lock

    def cached(now: float) -> Optional[Json]:
        answer: Optional[Json] = fs.read_json(path)
        if not answer or answer["asked_at"] < after or answer["got_at"] > now:
            return None
        return answer if max(0, began - answer["got_at"]) < max_age else None

    path = os.path.join(call.root, "answers", hashlib.sha256(encoding.dumps(argv)).hexdigest()[:16])
    began = fs.now(call.root)
    answer = cached(began)
    if answer:
        return answer
    # Without the lock, or room for the answer, we only ask more often.
    with lock.hold_quietly(call.root, path + ".turns", patience_s=SHARED_S + 5):
        asked_at = fs.now(call.root)
        answer = cached(asked_at)
        if not answer:
            answer = dict(ask(call, argv, timeout=SHARED_S), asked_at=asked_at)
            answer["got_at"] = fs.now(call.root)
            with ignoring(OSError):
                fs.write_json(path, answer)
        return answer
