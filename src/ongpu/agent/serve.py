"""Answer one client's requests until it leaves. A request names `module.function`."""

import importlib
import signal
import sys

from . import wire
from .call import Call
from .store import Json, explain, loads

MODULES = """
    admin door edits envs files gpus groups machine metrics modules offering outputs programs runs
    samples sift staged staging survey
"""


def serve(root: str, questions: bytes) -> None:
    """`questions` came with the program, to save their round trips."""
    # A submission that has begun is finished and recorded, whatever happens to the client.
    # A handler, because children would inherit SIG_IGN.
    signal.signal(signal.SIGHUP, lambda *_: None)
    call = Call(root)
    try:
        for request in loads(questions):
            wire.send(sys.stdout.buffer, answer(call, request))
        while True:
            request, _ = call.receive()
            wire.send(sys.stdout.buffer, answer(call, request))
    except (EOFError, BrokenPipeError):
        return


def answer(call: Call, request: Json) -> Json:
    try:
        module, name = request["op"].split(".")
        if module not in MODULES.split():
            raise ValueError(request["op"])
        operation = getattr(importlib.import_module("." + module, __package__), name)
        return {"result": operation(call, **request["with"])}
    except (EOFError, BrokenPipeError):
        raise
    except Exception as error:
        return {"error": explain(error)}
