"""One channel to a site's agent. Commands, files and logs all go through it."""

import contextlib
import os
import select
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from io import BufferedReader, BufferedWriter
from itertools import chain, takewhile
from typing import IO, TYPE_CHECKING, Concatenate, ParamSpec, TypeAlias, TypeVar, cast

import msgspec

from ongpu.agent.base import debug, wire
from ongpu.agent.base.debug import ignoring
from ongpu.agent.base.encoding import Json
from ongpu.agent.rpc import operations
from ongpu.agent.schema.channel_messages import Part, Request
from ongpu.model.findings import Error, refuse, result_of
from ongpu.sites import bundle, deadline, early, logins, ssh, startup
from ongpu.sites.config import Site

if TYPE_CHECKING:
    from ongpu.agent.base.call import Call

P = ParamSpec("P")
Result = TypeVar("Result")
Operation: TypeAlias = "Callable[Concatenate[Call, P], Result]"  # one of `agent/rpc/operations.py`

Frames = Iterable[tuple[Json, bytes]]
OnPart = Callable[[Part, bytes], Frames | None]
_ASKED_ANEW = ("files.lost", "inside.offer")  # and not repeated as the last run asked them
# Operations that change nothing, so that an answer which came ahead of the call is still true.
_READ_ONLY = (
    "programs.ask_with_file",
    "envs.state",
    "gpu_queue.usage",
    "survey.nodes_seen",
    *_ASKED_ANEW,
)
UNREACHABLE = ("site-unreachable", "login-needed")


class Answer(msgspec.Struct, frozen=True):
    """A program's result on the site. `status` is None if the program did not end in time."""

    status: int | None
    out: str
    err: str
    asked_at: float = 0


class Machine(msgspec.Struct, frozen=True):
    system: str
    architecture: str
    host: str
    glibc: str | None
    uid: int
    python: str
    agent: str
    user: str = ""
    cpus: int = 1
    replaces_its_shell: bool = False  # the user's start-up files `exec` another shell
    x86_level: int = 1  # the x86-64 level of the processor's instructions


def request(op: "Operation[P, Result]", /, *_: P.args, **arguments: P.kwargs) -> Request:
    assert not _, "an operation's arguments go by their names"
    return {"type": "request", "op": str(op), "arguments": arguments}


_ABOUT_THE_MACHINE = [request(operations.machine.describe), request(operations.processor.x86_level)]


class Connection:
    """A channel that opens on first use, and opens again after it has broken."""

    reads_a_copy = False  # whether this agent only reads a local copy of a run's record

    def __init__(self, site: Site, *, may_prompt: bool = True, patience: int = 20) -> None:
        self.site, self.may_prompt = site, may_prompt
        self.patience = patience  # seconds for ssh to connect
        self.asked: list[Request] = []  # the questions that could have been asked ahead
        self._process: subprocess.Popen[bytes] | None = None
        self._no_room: Error | None = None  # set if the root has no room for the agent itself
        # From `begin` until the agent is ready: whether ssh may ask, and the questions sent ahead.
        self._starting: tuple[bool, list[Request]] | None = None
        self._answers: list[tuple[Request, Json]] = []  # to the questions sent ahead
        self._pending: tuple[OnPart, Json] | None = None  # `call_ahead`'s unread answer

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def machine(self) -> Machine:
        self._ensure_open()
        return self._machine

    def path(self, *parts: str) -> str:
        return "/".join((str(self.site.root), *parts))

    def ask(self, *argv: str) -> Answer:
        return msgspec.convert(self.call(operations.programs.ask, argv=list(argv)), Answer)

    def read(self, path: str, most: int | None = None) -> bytes | None:
        """Read a file, or its first `most` bytes. `path` is a full path, or one under the root."""
        parts: list[bytes] = []
        chunks = most // wire.CHUNK + 1 if most else most
        exists = self.call_with_parts(
            operations.files.read, lambda _, data: parts.append(data), path=path, chunks=chunks
        )
        return b"".join(parts)[:most] if exists else None

    def call(self, op: "Operation[P, Result]", /, *_: P.args, **arguments: P.kwargs) -> Result:
        """Run one of the agent's operations."""
        return cast(Result, self._call(request(op, *_, **arguments), (), None))

    def call_with_parts(
        self, op: "Operation[P, Result]", on_part: OnPart, /, *_: P.args, **arguments: P.kwargs
    ) -> Result:
        """Run an operation. `on_part` gets each part sent before the result, and may reply."""
        return cast(Result, self._call(request(op, *_, **arguments), (), on_part))

    def call_with_frames(
        self, op: "Operation[P, Result]", frames: Frames, /, *_: P.args, **arguments: P.kwargs
    ) -> Result:
        """Run an operation, and send it `frames` to read after the request."""
        return cast(Result, self._call(request(op, *_, **arguments), frames, None))

    def _call(self, asked: Request, frames: Frames, on_part: OnPart | None) -> object:
        self._ensure_open()
        if self._no_room and asked["op"] == "runs.launch":  # its job would not find the agent
            raise self._with_what_is_full(self._no_room)
        began = time.monotonic()
        message = self._answered_ahead(asked) or self._exchange(asked, frames, on_part)
        self._log(asked, message, time.monotonic() - began)
        try:
            return result_of(message)
        except Error as problem:
            raise self._with_what_is_full(problem) from None

    def _log(self, asked: Request, answer: Json, seconds: float) -> None:
        """Log a call. Of its arguments only a run's id is logged, since others may hold secrets."""
        for age, text in answer.get("log", ()):
            debug.note(f"{self.site.address}: {text}", time.time() - age)
        what = f"{asked['op']} {asked['arguments'].get('run_id') or ''}".strip()
        outcome = f", and failed with {answer['error']['code']}" if "error" in answer else ""
        debug.note(f"call {what} on {self.site.address} took {seconds:.3f} s{outcome}")

    @contextlib.contextmanager
    def call_ahead(
        self, op: "Operation[P, Result]", on_part: OnPart, /, *_: P.args, **arguments: P.kwargs
    ) -> Iterator[Json]:
        """Send a call without waiting, so that it shares a round trip with the block's first call.

        That first call must be small. After the block, the yielded dict has the `result` or the
        `error`, or neither if the link broke.
        """
        self._ensure_open()
        answer: Json = {}
        self._answers = []
        asked = request(op, *_, **arguments)
        began = time.monotonic()
        with self._closing_on_failure(), self._as_unreachable():
            wire.send(self._to_agent, asked)
        self._pending = on_part, answer
        yield answer
        with ignoring(Error), self._closing_on_failure():
            self._read_pending_answer()
        self._log(asked, answer, time.monotonic() - began)

    def _answered_ahead(self, request: Request) -> Json | None:
        """Return the answer that came at start-up, if any. Note the question for the next run."""
        if request["op"] not in _READ_ONLY:  # it may make the early answers untrue
            self._answers = []
        elif request["op"] not in _ASKED_ANEW and request not in self.asked and len(self.asked) < 8:
            self.asked.append(request)
        for at, (asked, answer) in enumerate(self._answers):
            if asked == request:
                del self._answers[at]
                return answer
        return None

    def _exchange(self, request: Request, frames: Frames, on_part: OnPart | None) -> Json:
        with self._closing_on_failure():
            with self._as_unreachable():
                wire.send(self._to_agent, request)
            self._read_pending_answer()
            return self._read_an_answer(frames, on_part)

    def _read_pending_answer(self) -> None:
        if self._pending:
            on_part, answer = self._pending
            self._pending = None
            answer.update(self._read_an_answer((), on_part))

    def _read_an_answer(self, frames: Frames, on_part: OnPart | None) -> Json:
        while True:
            for message, data in frames:
                with self._as_unreachable():
                    wire.send(self._to_agent, message, data)
            with self._as_unreachable():
                message, data = wire.receive(self._from_agent)
            if message["type"] == "answer":
                return message
            reply = on_part(cast(Part, message), data) if on_part else None
            frames = reply or ()

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # half an exchange cannot be resumed
            self.close()
            raise

    def hand_over(
        self, op: "Operation[P, Result]", greeting: bytes, /, *_: P.args, **arguments: P.kwargs
    ) -> tuple[IO[bytes], IO[bytes]]:
        """Have the agent become another program.

        Return its output and input, once it has greeted.
        """
        self.close()
        self._ensure_open()
        assert self._process
        to_agent, from_agent = self._to_agent, self._from_agent
        for pipe in (to_agent.raw, from_agent.raw):  # the other program has pings of its own
            pipe.has_deadline = False
        timer = threading.Timer(180, self._process.kill)
        timer.daemon = True
        timer.start()
        with self._as_unreachable():
            wire.send(to_agent, request(op, *_, **arguments))
            wire.receive(from_agent)
            # The last lines before the greeting. They end in b"" if the output ended without one.
            last = deque(takewhile(lambda line: line != greeting, chain(from_agent, [b""])), 3)
            has_greeted = not last or bool(last[-1])
        timer.cancel()
        if not has_greeted:
            evidence = (self._stderr() + b"".join(last).decode(errors="replace")).splitlines()[-3:]
            self.close()
            fix = "ask the site to let `srun --overlap` or `condor_ssh_to_job` into your jobs"
            raise refuse("node-unreachable", "cannot get onto the job's node", fix, evidence)
        return from_agent, to_agent

    def hang_up(self) -> None:
        """End the connection from any thread, whatever the other threads are waiting for."""
        if process := self._process:
            if not self.site.ssh and process.stdin:  # without ssh, a signal would reach srun itself
                with ignoring(OSError, ValueError), open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), process.stdin.fileno())
            else:
                process.terminate()

    def widen(self) -> None:
        """Get ready for a large upload."""
        wire.widen(self._to_agent.fileno())

    def has_spoken(self) -> bool:
        """Return whether the agent has answered during an upload, which can only mean "stop"."""
        assert self._process and self._process.stdout
        return bool(select.select([self._process.stdout], [], [], 0)[0])

    def close(self) -> None:
        if self._process:
            self._finish()
            self._process = self._starting = self._pending = None
            self._answers = []

    @contextlib.contextmanager
    def _as_unreachable(self) -> Iterator[None]:
        """Turn a timeout or a broken pipe in the block into a `site-unreachable` error."""
        try:
            yield
        except TimeoutError:
            assert self._process
            self._process.kill()
            message = f"{self.site.address} has shown no sign of life for {deadline.SILENCE_S} s"
            fix = f"try again; if it stays so, see whether `ls {self.site.root}` hangs there"
            raise refuse("site-unreachable", message, fix) from None
        except (EOFError, OSError):
            message = f"the connection to {self.site.address} broke"
            evidence = self._stderr().splitlines()[-3:]
            raise refuse("site-unreachable", message, "try again", evidence) from None

    def begin(
        self, questions: list[Request], alone: bool = False, in_the_root: bool = True
    ) -> None:
        """Start the agent without waiting, and send it questions that later calls will ask."""
        self.close()
        argv, asks = self.command(alone)
        self._process, self._errors = started = early.start(argv, asks)
        assert self._process.stdin and self._process.stdout
        self._to_agent = BufferedWriter(deadline.Pipe(self._process.stdin, self._errors))
        self._from_agent = BufferedReader(deadline.Pipe(self._process.stdout, self._errors))
        self._finish = weakref.finalize(self, early.end, *started, bool(self.site.ssh))
        questions = [*_ABOUT_THE_MACHINE, *questions]
        self._starting = asks, questions
        if in_the_root:
            self._no_room = None
        self._write(
            bundle.boot_line(startup.MARKER, self.site.root if in_the_root else None, questions)
        )

    def _ensure_open(self) -> None:
        """Start the agent if need be, and wait until it is ready."""
        if self._starting:
            self._await_the_agent()
        elif not self._process or self._process.poll() is not None:
            with logins.turn(self.site, self.may_prompt):
                self.begin([])
                self._await_the_agent()

    def _await_the_agent(self, has_waited: bool = False) -> None:
        assert self._starting and self._process and self._process.stdout
        asks, questions = self._starting
        self._starting = None
        try:
            while (word := self._next_word(asks)) == "send":
                self._write(bundle.packed())
            # If the shared login is full, first wait and retry, and then log in a second time.
            can_ask = has_waited and self.may_prompt and ssh.has_terminal()
            if not word and ssh.is_full(self._stderr()) and (can_ask or not has_waited):
                ssh.note_a_refusal(self.site, self._stderr())
                if can_ask:
                    print(f"your login at {self.site.name} is in full use", file=sys.stderr)
                else:  # the session that has just been ended counts for a moment longer
                    time.sleep(2)
                self.begin(questions[len(_ABOUT_THE_MACHINE) :], alone=can_ask)
                return self._await_the_agent(has_waited=True)
            if word != "ready":
                problem = self._explain(word)
                if problem.code == "disk-full" and self.site.root and not self._no_room:
                    return self._start_outside_the_root(problem)
                raise problem
            with self._as_unreachable():
                answers = [(asked, wire.receive(self._from_agent)[0]) for asked in questions]
            (_, machine), (_, x86_level), *others = answers
            about = machine["result"] | {"x86_level": x86_level["result"]}
            self._machine = msgspec.convert(about, Machine)
            self._answers = others
        except BaseException:
            self.close()
            raise

    def _start_outside_the_root(self, no_room: Error) -> None:
        """Start the agent in a temporary folder, so that `pull` and `clean` work on a full disk."""
        self._no_room = no_room
        self.begin([], in_the_root=False)
        self._ensure_open()
        if not self.call(operations.survey.turn_to, root=self.path()):
            raise no_room

    def _with_what_is_full(self, problem: Error) -> Error:
        """Add to a `disk-full` error what fills the site's root."""
        if problem.code != "disk-full" or not self.site.root:
            return problem
        from ongpu.sites import quota

        answer = self._exchange(request(operations.survey.fullness), (), None)
        if "error" in answer:
            return problem
        return Error(quota.explain(self.site, problem.findings[0], answer["result"]))

    def command(self, alone: bool = False) -> tuple[list[str], bool]:
        return startup.command(self.site, self.may_prompt, self.patience, alone)

    def _write(self, data: bytes) -> None:
        with ignoring(BrokenPipeError):  # `_next_word` finds out why
            self._to_agent.raw.has_deadline = False  # a person may be typing a code
            self._to_agent.write(data)
            self._to_agent.flush()
            self._to_agent.raw.has_deadline = True

    def _next_word(self, asks: bool) -> str | None:
        return startup.next_word(self._from_agent, self._errors, self.may_prompt, asks)

    def _stderr(self) -> str:
        return startup.text_of(self._errors)

    def _explain(self, word: str | None) -> Error:
        if word:
            return startup.explain_word(self.site, word)
        assert self._process
        return startup.explain_silence(self.site, self._process, self._errors, self.may_prompt)
