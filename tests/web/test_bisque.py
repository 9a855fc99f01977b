"""The example's module, with BisQue's own client library. The BisQue is a stand-in."""

import email.parser
import io
import json
import subprocess
import sys
import threading
import xml.etree.ElementTree as ET
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ongpu.environments import tools
from tests.web.platform import Platform, digit_images


class Bisque(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body):
        is_admitted = self.headers["Authorization"] == "Mex me:1"
        self.send_response(200 if is_admitted else 401)
        self.send_header("Content-Type", "text/xml")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else body.encode())

    def do_GET(self):
        base, names = self.server.base, list(self.server.images)
        service, _, name = self.path.partition("?")[0][1:].partition("/")
        if service == "services":
            kinds = ("data_service", "blob_service", "import")
            tags = (f'<tag name="{x}" type="{x}" value="{base}/{x}/"/>' for x in kinds)
            self.answer(f"<resource>{''.join(tags)}</resource>")
        elif service == "module_service":
            self.answer(ET.tostring(self.server.mex))
        elif name == "set":
            members = (
                f'<value type="object">{base}/data_service/00-{n}</value>'
                for n in range(len(names))
            )
            self.answer(f"<dataset>{''.join(members)}</dataset>")
        elif service == "data_service":
            label = f'<tag name="class" value="../{"+" * int(names[int(name[3:])][0])}"/>' * (
                name != "00-0"
            )
            self.answer(f'<image name="../same.png" resource_uniq="{name}">{label}</image>')
        else:
            self.answer(self.server.images[names[int(name[3:])]])

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.startswith("/import/transfer"):
            head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            self.server.model = (
                email.parser.BytesParser()
                .parsebytes(head + body)
                .get_payload(0)
                .get_payload(decode=True)
            )
            self.answer('<resource type="uploaded"><file uri="stored/1"/></resource>')
        else:
            self.server.posted.append(ET.fromstring(body))
            self.answer(body)


@pytest.mark.heavy
def test_the_module_trains_and_posts_the_model_back(laptop, tmp_path):
    laptop("example", "bisque")
    module, python = laptop.project / "bisque/OngpuTrain", tmp_path / "engine/bin/python"
    for words in (
        ("venv", "--python", sys.executable, tmp_path / "engine"),
        ("pip", "install", "--python", python, "-r", module / "requirements.txt"),
    ):
        assert tools.uv_here(*map(str, words)).returncode == 0
    bisque = ThreadingHTTPServer(("127.0.0.1", 0), Bisque)
    bisque.base, bisque.images = f"http://127.0.0.1:{bisque.server_port}", digit_images(500)[0]
    threading.Thread(target=bisque.serve_forever, daemon=True).start()

    def execute(number, **given):
        """As the engine does: the definition's inputs make the mex, and the command line."""
        given |= {"dataset_url": f"{bisque.base}/data_service/set", "bisque_token": "me:1"}
        given["mex_url"] = f"{bisque.base}/module_service/mex/{number}"
        inputs = ET.parse(module / "OngpuTrain.xml").find("tag[@name='inputs']")
        for one in inputs:
            one.set("value", given.get(one.get("name"), one.get("value")))
        bisque.mex, bisque.posted = ET.Element("mex", uri=given["mex_url"]), []
        bisque.mex.append(inputs)
        words = [python, "train_on_gpu.py", *(one.get("value") for one in inputs)]
        done = subprocess.run(words, cwd=module, capture_output=True, text=True)
        assert bisque.posted, done.stderr
        last = bisque.posted[-1]
        return last.get("value"), {x.get("name"): x.get("value") for x in last.iter("tag")}

    with Platform(laptop, "--job", "classify=bisque") as platform:
        settings = {"url": platform.base, "token": platform.token, "job": "classify"}
        (module / "ongpu.json").write_text(json.dumps(settings))
        state, said = execute(1, epochs="10")
        assert (state, said.get("Model"), said.get("Images")) == ("FINISHED", "stored/1", "499"), (
            said
        )
        assert float(said["Accuracy"]) > 0.8 and said["Class 9"] == "../" + "+" * 9
        assert "model.weights.h5" in zipfile.ZipFile(io.BytesIO(bisque.model)).namelist()
        assert execute(1, epochs="10")[1]["Run"] == said["Run"]
        state, said = execute(2, class_tag="kind")
        assert (state, said["error_message"]) == (
            "FAILED",
            "none of the 500 images has a tag named kind",
        )
    bisque.shutdown()
