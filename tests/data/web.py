"""A web server on loopback that can cut a connection, stall, or be busy."""

import contextlib
import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for pair in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(body)

    def part_of(self, data):
        """The status, body and headers for the range that was asked for."""
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked:
            return 200, data, {}
        first, last = int(asked[1]), int(asked[2] or len(data) - 1)
        if first >= len(data):
            return 416, b"", {}
        return 206, data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"}


class Files(Handler):
    def do_HEAD(self):
        self.reply(200 if unquote(urlsplit(self.path).path) in self.server.files else 404)

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.asked.append((path, self.headers.get("Range")))
        fault = server.faults.pop(0) if server.faults else None
        if path not in server.files or fault == "busy":
            return self.reply(503 if fault else 404)
        status, body, headers = self.part_of(server.files[path])
        headers |= {
            "ETag": hashlib.sha1(server.files[path]).hexdigest(),
            "Content-Length": len(body),
        }
        with contextlib.suppress(OSError):
            self.reply(status, body[: len(body) // 2] if fault else body, headers)
        if fault == "stall":
            server.over.wait(60)


@contextlib.contextmanager
def serving(handler, **state):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state, asked=[], faults=[], over=threading.Event())
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()
