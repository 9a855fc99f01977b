"""Run the site's own programs, such as a scheduler's, and share their answers between clients."""

import contextlib
import fcntl
import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from typing import Dict, List, Optional

from . import removal, store
from .call import Call
from .store import Json, Refusal

PYTHON = sys.executable
# All that a scheduler's program, and so a job, inherits. The rest would be the caller's secrets,
# an enclosing job's SLURM_* or SBATCH_* that overrides the script.
KEPT = (
    "HOME USER LOGNAME SHELL PATH LD_LIBRARY_PATH LANG TZ KRB5CCNAME SLURM_CONF SLURM_CONF_SERVER"
)


def run(
    argv: List[str],
    env: Optional[Dict[str, str]] = None,
    timeout: float = 30,
    cwd: Optional[str] = None,
) -> Json:
    """`status` is None when the program did not end in time."""
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
    except OSError as error:
        return {"status": 127, "out": "", "err": "{}: {}".format(argv[0], error.strerror)}
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:  # in steps, which show the client that the agent lives
        with contextlib.suppress(subprocess.TimeoutExpired):
            out, err = process.communicate(timeout=min(1, deadline - time.monotonic()))
            return {"status": process.returncode, "out": os.fsdecode(out), "err": os.fsdecode(err)}
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    return {"status": None, "out": "", "err": "{} timed out".format(argv[0])}


def bash(
    lines: str, env: Dict[str, str], login: bool = False
) -> "tuple[List[str], Dict[str, str]]":
    """The words and variables that run these lines, which so show in no list of processes."""
    script = 'ongpu_lines=$ONGPU_LINES; unset ONGPU_LINES; eval "$ongpu_lines"'
    return ["bash", "-lc" if login else "-c", script], dict(env, ONGPU_LINES=lines)


def shell_environment(
    lines: str, login: bool, base: Dict[str, str], cwd: Optional[str] = None
) -> Dict[str, str]:
    """The variables that bash has after these lines."""
    script = lines + "\nprintf '\\0ongpu-environment\\0'; exec /usr/bin/env -0"
    answer = run(*bash(script, base, login), timeout=180, cwd=cwd)
    printed, found, listing = answer["out"].partition("\0ongpu-environment\0")
    if not found:
        raise Refusal(
            "environment-failed",
            "the shell ended before the environment was set up",
            "check `setup`, and that ~/.bash_profile does not `exec` another shell in scripts",
            (printed + answer["err"]).strip().splitlines()[-10:],
        )
    return dict(item.split("=", 1) for item in listing.split("\0") if "=" in item)


@functools.lru_cache(maxsize=None)
def login_environment() -> Dict[str, str]:
    """`ssh HOST COMMAND` reads no profile, and that is where many sites set PATH."""
    try:
        return shell_environment("", True, dict(os.environ))
    except Refusal:
        return dict(os.environ)


def environment_for(program: str) -> Dict[str, str]:
    source = os.environ if shutil.which(program) else login_environment()
    kept = {name: source[name] for name in KEPT.split() if name in source}
    return dict(kept, SLURM_TIME_FORMAT="%s") if program != "sbatch" else kept


def ask(call: Call, argv: List[str], timeout: float = 30) -> Json:
    return dict(run(argv, environment_for(argv[0]), timeout), asked_at=time.time())


def ask_with_file(call: Call, argv: List[str], text: str) -> Json:
    """The file's path is the last word."""
    path = store.spare_name(os.path.join(call.root, "asked"))
    try:
        store.write(path, os.fsencode(text))
        env = dict(environment_for(argv[0]), SLURM_TIME_FORMAT="%s")
        return dict(run([*argv, path], env, 20), asked_at=time.time())
    finally:
        removal.remove(path)


def ask_shared(call: Call, argv: List[str], max_age: float, after: float) -> Json:
    """Like `ask`, but an answer that any client got since `after` will do, if it is fresh."""
    import hashlib  # slow to import

    path = os.path.join(call.root, "answers", hashlib.sha256(store.dumps(argv)).hexdigest()[:16])
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without locks or space, we only ask more often
            os.makedirs(os.path.dirname(path), exist_ok=True)
            fcntl.flock(stack.enter_context(open(path + ".lock", "w")), fcntl.LOCK_EX)
        answer: Optional[Json] = store.read_json(path)
        asked_at = store.now(call.root)
        if answer and answer["asked_at"] >= after and 0 <= asked_at - answer["got_at"] < max_age:
            return answer
        answer = dict(ask(call, argv, timeout=20), asked_at=asked_at)
        answer["got_at"] = store.now(call.root)
        with contextlib.suppress(OSError):
            store.write_json(path, answer)
        return answer
