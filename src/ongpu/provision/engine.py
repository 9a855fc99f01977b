"""Steps, planned and carried out by pyinfra over ongpu's own connections.

pyinfra's SSH client would read only a part of the user's configuration, and ask for a one-time
code again.
"""

import io
import logging
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

import gevent
from pyinfra.api import Config, Host, Inventory, State, StringCommand
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.operations import run_host_op
from pyinfra.connectors.base import BaseConnector
from pyinfra.connectors.util import CommandOutput, OutputLine
from pyinfra.context import ctx_host, ctx_state

from ongpu.model.findings import Error, Finding, error
from ongpu.model.progress import Progress
from ongpu.provision.machine import Machine

T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    title: str
    operation: Callable[..., Any]
    arguments: dict[str, Any] = field(default_factory=dict)
    follows: tuple["Step", ...] = ()  # it will be due once one of those has been done


def waiting(function: Callable[..., T], *arguments: Any) -> T:
    """In a thread, so that the other hosts go on meanwhile."""

    def caught() -> tuple[Any, Exception | None]:
        try:
            return function(*arguments), None
        except Exception as problem:  # which gevent would print
            return None, problem

    result, problem = gevent.get_hub().threadpool.apply(caught)
    if problem:
        raise problem
    found: T = result
    return found


class _Connector(BaseConnector):
    handles_execution = True

    @staticmethod
    def make_names_data(name: str) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
        yield name, {}, []

    def _run(self, script: str, arguments: Mapping[str, Any], given: Any = None) -> Any:
        return waiting(self.host.data.machine.run, script, bool(arguments.get("_sudo")), given)

    def run_shell_command(
        self, command: Any, print_output: bool = False, print_input: bool = False, **arguments: Any
    ) -> tuple[bool, CommandOutput]:
        script = command.get_raw_value() if isinstance(command, StringCommand) else command
        given = arguments.get("_stdin")
        answer = self._run(script, arguments, given and io.BytesIO(_as_bytes(given)))
        lines = [OutputLine("stdout", line) for line in answer.out.splitlines()]
        lines += [OutputLine("stderr", line) for line in answer.err.splitlines()]
        return not answer.status, CommandOutput(lines)

    def put_file(self, source: Any, target: str, *_: Any, **arguments: Any) -> bool:  # type: ignore[override]
        with open(source, "rb") as file:
            return not self._run(f"cat > {shlex.quote(target)}", arguments, file).status

    def get_file(self, source: str, target: IO[bytes], *_: Any, **arguments: Any) -> bool:  # type: ignore[override]
        answer = self._run(f"cat {shlex.quote(source)}", arguments)
        target.write(_as_bytes(answer.out))
        return not answer.status


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class Deployment:
    def __init__(self, steps: Mapping[Machine, Sequence[Step]]) -> None:
        logging.getLogger("pyinfra").disabled = True  # findings take the place of its lines
        gevent.get_hub().threadpool.maxsize = max(10, len(steps))
        names = [(str(number), {"machine": machine}) for number, machine in enumerate(steps)]
        inventory = Inventory((names, {}))
        for host in inventory:
            host.connector_cls = _Connector
        self.state, self.steps = State(inventory, Config(SUDO=True, PARALLEL=len(steps))), steps
        for host in inventory:
            self.state.activate_host(host)

    def plan(self) -> dict[Machine, list[Step]]:
        """The steps that would change something. Nothing is changed."""

        def look(host: Host, machine: Machine) -> list[Step]:
            due: list[Step] = []
            for step in self.steps[machine]:
                looked = step.operation(name=step.title, **step.arguments)
                if looked.will_change or any(one in due for one in step.follows):
                    due.append(step)
            return due

        due, failures = self._side_by_side(look)
        if failures:
            raise Error(*failures)
        self._due = due
        return due

    def carry_out(self, progress: Progress) -> tuple[dict[Machine, list[Step]], list[Finding]]:
        """Each step looks again. A host stops at its first failure, and the others go on."""
        done: dict[Machine, list[Step]] = {machine: [] for machine in self.steps}

        def change(host: Host, machine: Machine) -> None:
            for step, key in zip(self.steps[machine], host.op_hash_order, strict=True):
                outcome = self.state.get_op_data_for_host(host, key).operation_meta
                if step in self._due[machine]:
                    progress.step(f"{machine.name}: {step.title}")
                if not run_host_op(self.state, host, key):
                    raise Error(_failed(machine, step.title))
                done[machine] += [step] * outcome.did_change()

        self.state.is_executing = True
        return done, self._side_by_side(change)[1]

    def _side_by_side(
        self, work: Callable[[Host, Machine], T]
    ) -> tuple[dict[Machine, T], list[Finding]]:
        results: dict[Machine, T] = {}
        failures: list[Finding] = []
        bugs: list[Exception] = []

        def one(host: Host, machine: Machine) -> None:
            try:
                with ctx_host.use(host):
                    results[machine] = work(host, machine)
            except Error as problem:
                failures.extend(problem.findings)
            except PyinfraError:
                failures.append(_failed(machine, "look at what it has"))
            except Exception as problem:
                bugs.append(problem)

        pairs = zip(self.state.inventory, self.steps, strict=True)
        with ctx_state.use(self.state):
            gevent.joinall([gevent.spawn(one, *pair) for pair in pairs])
        if bugs:
            raise bugs[0]
        return {machine: results[machine] for machine in self.steps if machine in results}, failures


def _failed(machine: Machine, title: str) -> Finding:
    fix = "mend that, and run it again; what is done stays done"
    return error("setup-failed", f"{machine.name}: could not {title}", fix, machine.last_words)
