"""A way to a login node that is slow, stalls or breaks. While it is open, ssh knows NAME.link."""

import contextlib
import queue
import socket
import subprocess
import threading
import time
from collections.abc import Callable

from lab.layout import Cluster
from lab.nodes import HUB
from lab.shell import STATE


class Link:
    def __init__(self, cluster: Cluster, round_trip: float = 0) -> None:
        self.name, self._address = f"{cluster.name}.link", cluster.login.address
        self.round_trip = round_trip
        self.flows = threading.Event()  # clear it for a stall
        self.flows.set()
        self._open: set[socket.socket] = set()
        self._listener = socket.socket(socket.AF_UNIX)
        (STATE / self.name).unlink(missing_ok=True)
        self._listener.bind(str(STATE / self.name))
        self._listener.listen(64)
        _aside(self._accept)

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *_: object) -> None:
        self.flows.set()
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self) -> None:
        """Every connection that is open now."""
        for near in list(self._open):
            with contextlib.suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                _aside(self._carry, self._listener.accept()[0])

    def _carry(self, near: socket.socket) -> None:
        self._open.add(near)
        far, its = socket.socketpair()
        relay = ["socat", "-", f"TCP:{self._address}:22,nodelay"]
        time.sleep(self.round_trip)  # TCP's handshake
        with near, far, its:
            words, end = ["nsenter", f"--net=/run/netns/{HUB}", *relay], its.fileno()
            with subprocess.Popen(words, stdin=end, stdout=end, stderr=subprocess.DEVNULL):
                its.close()
                back = _aside(self._pass_on, far, near)
                self._pass_on(near, far)
                back.join()
        self._open.discard(near)

    def _pass_on(self, source: socket.socket, sink: socket.socket) -> None:
        under_way: queue.Queue[tuple[float, bytes]] = queue.Queue(256)

        def deliver() -> None:
            while (item := under_way.get())[1]:
                time.sleep(max(0, item[0] - time.monotonic()))
                self.flows.wait()
                with contextlib.suppress(OSError):
                    sink.sendall(item[1])
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

        courier = _aside(deliver)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                under_way.put((time.monotonic() + self.round_trip / 2, data))
        under_way.put((0, b""))
        courier.join()


def _aside(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
