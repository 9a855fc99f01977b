"""The user's command on one node: start it, pass on what it prints, and leave nothing behind."""

import json
import os
import re
import select
import signal
import subprocess
import threading
import time
from typing import TYPE_CHECKING, Callable, Dict, List, Optional, Tuple

from ..base import child, fs, location, removal
from ..base.debug import ignoring
from ..base.encoding import Json
from ..base.errors import Refusal
from ..host import processes, programs
from ..host.load import Load
from ..record import payloads
from ..runtime.job_runtime import JobRuntime
from ..workspace import checkpoints
from ..workspace.base import Workspace
from ..workspace.torn_files import Watch
from . import variables
from .crash_signs import Ending
from .meter import RunMeter

if TYPE_CHECKING:
    from ..schema.documents import Keyboard
    from ..schema.node_messages import AskForALook, Deserted, Tell, Typed
    from .ranks import Ranks
    from .stdin import Stdins

GRACE = 10  # seconds from our own SIGTERM to SIGKILL
AFTER_A_FAILURE = 4  # the same, for ranks that can only wait for a dead one
SCHEDULERS_GRACE = 600  # a scheduler that sent SIGTERM sends its own SIGKILL
LINGER_S = 300  # the longest wait for processes that outlive the command
IDLE_S = 10  # the same, while they do nothing
# Job scripts leave these logging for ever, bare or in a shell's loop.
MONITORS = {"nvidia-smi", "dcgmi", "gpustat", "top", "vmstat", "iostat", "mpstat", "sar", "sadc"}
MONITORS |= {"dstat", "pidstat", "free", "watch", "tail", "tensorboard", "sh", "bash", "sleep"}
SIGNALLED = threading.Event()  # this process has had a signal from outside, at any time


class Command:
    leads_a_group = False  # even where the scheduler signals every process
    nodes = 1  # those whose processes it answers for

    def __init__(self, space: Workspace, runtime: JobRuntime, node: int, tell: "Tell") -> None:
        run = self.run = space.run
        self.space, self.plan, self.runtime = space, space.plan, runtime
        self.payload, self.node, self.tell = payloads.of(space.plan), node, tell
        self.name = f"node {node}"
        self.stopped: Optional[str] = None
        self.signalled = False  # from outside, even if it had been stopped already
        self.is_released = False  # no other node's command still runs
        self.code: Optional[int] = None  # 0 for any status that means success
        self.success_codes: List[int] = self.plan["success_exit_codes"]
        self.endings: Dict[str, Ending] = {}  # of this node, or of each of its ranks
        self.accepted: Dict[str, int] = {}  # the true statuses that have counted as 0
        self.spared: Callable[[], List[int]] = list  # returns the pids of ongpu's own helpers
        self.term_at = self.kill_at = float("inf")
        self.process: Optional[subprocess.Popen[bytes]] = None
        self.watch = Watch(space, self.pids)
        self.last_words = b""  # the end of stderr
        self.lingered_s = 0.0
        self.left_behind: List[str] = []  # the programs that outlived the command, and were ended
        self.secrets = run.secret_variables()
        self.pipes: Dict[int, Tuple[str, int]] = {}  # who writes to each, and which stream it is
        self.meter = RunMeter(runtime, self.plan, node, tell, self.pids)
        # A socket's path is short, and a job's TMPDIR often is not.
        top = "/tmp" if os.access("/tmp", os.W_OK) else os.environ.get("TMPDIR") or run.path
        self.private = os.path.join(top, "ongpu-" + os.urandom(6).hex())
        self.ranks: Optional[Ranks] = None
        self.stdins: Optional[Stdins] = None
        self.woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self.stop("signal"))
        if self.runtime.signals_all:  # Slurm sends it just before SIGTERM
            signal.signal(signal.SIGCONT, lambda *_: self.watch.look(is_urgent=True))
        processes.adopt_orphans()

    def start(self, inherited: Dict[str, str], meeting: Json) -> None:
        plan, launcher = self.plan, self.plan["launcher"]
        env = self.variables(inherited, meeting)
        self.meter.survey(
            env, meeting["attempt"], lambda: bool(self.stopped or self.run.has("cancel"))
        )
        removal.make_folder(self.private, 0o700)
        words = self._with_a_keyboard(self.words(meeting["attempt"]), meeting.get("keyboard"))
        env.update(ONGPU_PRIVATE=self.private, ONGPU_AGENT=location.AGENT)
        argv = ["bash", self.run.file("start.sh")]
        if self.node == 0:
            self._note_how_to_attach(env)
        if self.payload.takes_guests:  # which get none of this run's own variables and secrets
            fs.write_json(self.private + "/inherited.json", inherited)
        if self.payload.verb:
            argv = [programs.PYTHON, "-ISB", location.AGENT, self.payload.verb, self.run.path]
        if launcher["name"] != "none":
            from .ranks import Ranks

            self.ranks = Ranks(self.private)
            settings = variables.for_launcher(plan, self.runtime, meeting, self.node)
            settings.update(folder=self.ranks.folder, takes_input=bool(self.stdins))
            env["ONGPU_LAUNCH"] = json.dumps(settings)
            script = os.path.join(location.AGENT, location.script("launch"))
            words = [launcher["python"], script, launcher["name"], *words]
        if plan["pins_cpus"] and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: launcher["cpus"]])
        folder, theirs = self.open_streams(env)
        is_apart = self.leads_a_group or not self.runtime.signals_all
        prepare = (
            self.stdins.lead_a_group if is_apart and self.stdins else processes.die_with_parent
        )
        try:
            self.process = child.Popen(
                [*argv, *words],
                stdin=theirs[0],
                stdout=theirs[1],
                stderr=theirs[2],
                cwd=folder,
                env=dict(env, **self.secrets),
                start_new_session=is_apart and not self.stdins,
                preexec_fn=prepare,
            )
        except FileNotFoundError as error:
            if error.filename != "bash":
                raise
            raise Refusal(
                "environment-failed", "there is no bash where the job runs", "add it to the image"
            ) from None
        finally:
            for end in theirs:
                os.close(end)
        self.meter.start(self.spared_pids)

    def _with_a_keyboard(self, words: List[str], keyboard: "Optional[Keyboard]") -> List[str]:
        """Get ready for input, if the run takes any. Return the command to start."""
        if not keyboard:
            return words
        from . import debugger, stdin

        self.stdins = stdin.Stdins()
        return debugger.with_post_mortem(words, self.private) if keyboard["pdb"] else words

    def variables(self, inherited: Dict[str, str], meeting: Json) -> Dict[str, str]:
        return variables.variables(self.plan, self.runtime, meeting, self.node, inherited)

    def words(self, attempt: int) -> List[str]:
        is_resuming = attempt > 1 and self.plan["resume_command"]
        return self.plan["resume_command"] if is_resuming else self.plan["command"]

    def open_streams(self, env: Dict[str, str]) -> Tuple[str, List[int]]:
        """Return the command's folder, and its stdin, stdout and stderr.

        It gets pipes, and not the logs themselves: `echo > /dev/stderr` would empty a file.
        """
        return self.plan["cwd"], [self._open_stdin(), *map(self.open_a_pipe, (0, 1))]

    def _open_stdin(self) -> int:
        """A launcher gets no input, since each of its ranks has a stdin of its own."""
        if not self.stdins or self.ranks:
            return os.open(os.devnull, os.O_RDWR)
        is_relayed = False
        if self.plan["container"]:
            from . import enter_container

            is_relayed = enter_container.relays_stdin(self.plan)
        terminal = self.stdins.open(self.name, is_relayed)
        return os.open(os.devnull, os.O_RDWR) if terminal is None else terminal

    def take_input(self, order: "Typed | Deserted") -> None:
        assert self.stdins
        if order["type"] == "deserted":
            self.stdins.desert(order["is_so"] or self.code is not None)
        elif order["who"] in self.stdins.terminals:
            self.stdins.feed(order["who"], order["text"].encode("latin-1"))

    def wake(self) -> None:
        """Make `pump` return, from another thread."""
        with ignoring(BlockingIOError):
            os.write(self._waker, b"\0")

    def open_a_pipe(self, stream: int) -> int:
        ours, theirs = os.pipe()
        self.pipes[ours] = self.name, stream
        return theirs

    def _note_how_to_attach(self, env: Dict[str, str]) -> None:
        """Write what a shell needs in order to join the job later."""
        pattern = variables.NAMES + r"|(CUDA|ROCR)_\w+"
        shared = {name: value for name, value in env.items() if re.fullmatch(pattern, name)}
        details = {"private": self.private, "pid": os.getpid(), "variables": shared}
        self.run.write(self.run.its("door.json"), details)

    def spared_pids(self) -> List[int]:
        return [*self.spared(), *self.meter.spared()]

    def pids(self) -> List[int]:
        if self.plan["container"]:  # a daemon's containers are not our descendants
            return processes.marked("ONGPU_RUN_ID=" + self.run.shown_id)
        return processes.descendants(self.spared_pids())

    def stop(self, why: str) -> None:
        """Set the times at which `pump` sends SIGTERM and SIGKILL. The first reason counts."""
        if why == "signal":
            self.signalled = True
            SIGNALLED.set()
        if self.stopped:
            return
        self.stopped = why
        now = time.monotonic()
        warning = self.plan["signal"]
        if why == "signal" and self.runtime.signals_all:  # the command has had the signal too
            self.watch.note_end()
            self.kill_at = now + SCHEDULERS_GRACE
            return
        self.term_at = now
        if why in ("signal", "evicted") and warning and not self.run.has("cancel"):
            self.warn(getattr(signal, "SIG" + warning["name"]))
            self.term_at += min(warning["before_s"], 60)
        self.kill_at = self.term_at + (AFTER_A_FAILURE if why == "team" else GRACE)

    def warn(self, number: int) -> None:
        """Send a signal to each rank, or else to the processes that have a handler for it."""
        if self.ranks:
            self.ranks.signal(number)
        elif self.process and self.code is None:
            processes.send(
                processes.catching(self.process.pid, number) or [self.process.pid], number
            )

    def ask_for_a_look(self, order: "AskForALook") -> None:
        assert self.meter.stacks
        self.meter.stacks.ask(order)

    def pass_line(self, line: str) -> None:
        """Hand the launcher a shell line that mpiexec wants run on this node."""
        assert self.ranks
        fs.write(os.path.join(self.ranks.folder, "line"), os.fsencode(line))

    def signal_all(self, number: int) -> None:
        group = [-self.process.pid] if self.process and not os.path.isdir("/proc/self") else []
        processes.send(processes.descendants(self.spared_pids()) + group, number)

    def pump(self, wait: float) -> bool:
        """Pass on what the command has printed, and reap the processes that have ended.

        Return whether anything happened within `wait` seconds.
        """
        if time.monotonic() >= self.term_at:
            self.term_at = float("inf")
            self.watch.note_signal(is_fatal=False)
            self.signal_all(signal.SIGTERM)
        if time.monotonic() >= self.kill_at:
            self.watch.note_signal(is_fatal=True)
            self.signal_all(signal.SIGKILL)
        controls = [self.woken, *(self.ranks.watched() if self.ranks else ())]
        # Who waits is seen before the output is read, so that a prompt is told of first.
        readings = self.stdins.look() if self.stdins else []
        if self.stdins:
            controls += self.stdins.watched()
            wait = 0 if readings else self.stdins.patience(wait)
        ready = select.select([*self.pipes, *controls], [], [], self.watch.patience(wait))[0]
        for fd in ready:
            if fd not in controls:
                self._pass_on(fd)
        for reading in readings:
            self.tell(reading, b"")
        for fd in ready:
            if fd in controls:
                self._attend_to(fd)
        self.watch.look(has_printed=any(fd not in controls for fd in ready))
        return bool(ready)

    def _attend_to(self, control: int) -> None:
        if control == self.woken:
            os.read(control, 1 << 16)
            self.reap()
        elif self.stdins and control in self.stdins.watched():
            self.stdins.drop_the_echo(control)
        else:
            self._hear_a_rank(control)

    def _pass_on(self, pipe: int) -> None:
        who, stream = self.pipes[pipe]
        data = os.read(pipe, 1 << 16)
        if not data:
            del self.pipes[pipe]
            os.close(pipe)
        self.hear(who, stream, data)

    def hear(self, who: str, stream: int, data: bytes) -> None:
        if self.stdins:
            self.stdins.hear(who, data)
        if self.success_codes:
            self.endings.setdefault(who, Ending()).hear(stream, data)
        if stream:
            self.last_words = (self.last_words + data)[-2000:]
        # A launcher that we have stopped only says so, at great length.
        if data and not (self.ranks and self.stopped and who == self.name):
            self.tell({"type": "output", "who": who, "stream": stream}, data)

    def _hear_a_rank(self, ready: int) -> None:
        assert self.ranks
        for message, pipes in self.ranks.read(ready):
            who = "rank {}".format(message.get("rank"))
            if "line" in message:
                self.tell(
                    {"type": "mpi-line", "node": message["node"], "line": message["line"]}, b""
                )
            elif "code" in message:
                if self.note_exit(who, message["code"]) != message["code"]:
                    self.ranks.accept(ready)
            else:
                self.pipes.update({pipe: (who, stream) for stream, pipe in enumerate(pipes[:2])})
                if self.stdins and pipes[2:]:
                    self.stdins.adopt(who, pipes[2], pipes[3])

    def note_exit(self, who: str, code: int) -> int:
        """Report the exit of a rank or node, and return what its status counts as.

        Its last output is read first, since that decides what the status counts as.
        """
        its_pipes = [pipe for pipe, (writer, _) in self.pipes.items() if writer == who]
        for pipe in select.select(its_pipes, [], [], 0)[0]:
            self._pass_on(pipe)
        if self.stopped:
            return code
        if code and self._means_success(who, code):
            self.accepted[who] = code
            self._tell_exit(who, 0, accepted=code)
            return 0
        self._tell_exit(who, code)
        return code

    def _tell_exit(self, who: str, code: int, accepted: Optional[int] = None) -> None:
        self.tell({"type": "exit", "who": who, "code": code, "accepted": accepted}, b"")

    def _means_success(self, who: str, code: int) -> bool:
        """Return whether a status other than 0 counts as success.

        Only the command's own status can: not that of a `setup` line, or of a launcher.
        """
        if code not in self.success_codes or (self.ranks and who == self.name):
            return False
        has_begun = os.path.exists(os.path.join(self.private, "begun"))
        return has_begun and not self.endings.get(who, Ending()).has_crashed()

    def reap(self) -> None:
        with ignoring(ChildProcessError):
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if self.process and pid == self.process.pid:
                    signalled = os.WIFSIGNALED(status)
                    self.code = 128 + os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)
                    self.meter.over.set()
                    if self.stdins:  # what the command has left behind is not typed to
                        self.stdins.desert(True)
                    self.watch.note_end()
                    self.code = self.note_exit(self.name, self.code)

    def has_helpers(self) -> bool:
        return bool(processes.descendants(self.spared_pids()))

    def linger(self, give_up: Callable[[], bool]) -> None:
        """Wait for what the command has left at work, such as a save in the background.

        After a failure, a stop or a shell, wait only while an output is still being written.
        """
        began = active_at = time.monotonic()
        waits_for_all = self.code == 0 and not self.stopped and self.payload.waits_for_leftovers
        load = Load(self.run.shown_id)
        cpu_s: Optional[float] = None
        has_said_so = False
        while self.process and self.has_helpers() and not give_up():
            now = time.monotonic()
            totals = load.totals(self.spared_pids()) or (0.0,)
            names = processes.names_of(processes.descendants(self.spared_pids()))
            only_monitors = self.watch.ignores_logs = MONITORS.issuperset(names)
            if cpu_s is None or totals[0] > cpu_s + 0.2:
                cpu_s = totals[0]
                if not only_monitors:
                    active_at = now
            writes = [name for name in self.watch.open if not checkpoints.stays_open(name)]
            if only_monitors:
                writes = [name for name in writes if not checkpoints.GROWS.search(name)]
            is_at_work = writes or (waits_for_all and now < active_at + IDLE_S)
            if not is_at_work or now > min(began + LINGER_S, self.kill_at):
                return
            if now > began + 2 and not has_said_so:
                self.say(f"waiting up to {LINGER_S} s for what the command left running")
                has_said_so = True
            self.pump(0.2)
            self.lingered_s = time.monotonic() - began

    def say(self, text: str) -> None:
        self.tell({"type": "output", "who": "", "stream": 1}, f"ongpu: {text}\n".encode())

    def torn(self) -> List[str]:
        """Return the outputs that the command left half-written."""
        if not self.process:
            return []
        with ignoring(OSError):  # the exit status matters more
            return self.watch.torn(self.code or 0, bool(self.stopped), self.last_words)
        return []

    def end_the_rest(self) -> None:
        """End all that outlives the command. Helpers such as `tee` get a moment to finish."""
        self.meter.stop()
        if self.plan["container"]:
            from . import enter_container

            argv = enter_container.removal(self.run)
            if argv:
                programs.run(argv, timeout=60)
        began = time.monotonic()
        self._signal_and_wait(0, began + 0.5)  # signal 0 does nothing
        for number, seconds in ((signal.SIGTERM, 5), (signal.SIGKILL, 30)):
            left = processes.descendants(self.spared_pids())
            if left:
                self.left_behind = self.left_behind or processes.names_of(left)
                self.watch.note_signal(is_fatal=True)
            self.spared = list  # ongpu's own helpers end with the rest
            self._signal_and_wait(number, began + seconds)
        for who, code in self.accepted.items():
            if not self._means_success(who, code):  # a `tee` had held its traceback back
                self._tell_exit(who, code)
        self.close()

    def _signal_and_wait(self, number: int, deadline: float) -> None:
        """Signal every process, and pass on their output until all are gone or time is up."""
        self.signal_all(number)
        while (self.pipes or self._has_descendants()) and time.monotonic() < deadline:
            self.pump(0.05)
            if number == signal.SIGKILL:
                self.signal_all(number)
                if not self._has_descendants() and not self.pump(0):
                    break

    def _has_descendants(self) -> bool:
        return bool(processes.descendants(self.meter.spared()))

    def close(self) -> None:
        if self.ranks:
            self.ranks.close()
        if self.stdins:
            self.stdins.close()
        removal.remove(self.private)
