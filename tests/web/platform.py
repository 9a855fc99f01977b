"""`ongpu serve`, and a platform that calls it."""

import io
import signal

import httpx

from tests.support import FINAL, has_crashed, until


class Platform:
    def __init__(self, laptop, *words, **options):
        self.process = laptop.start("serve", "--port", "0", *words, **options)
        self.link = self.process.stdout.readline().decode().strip()
        assert self.link, self.process.stderr.read().decode()
        self.base, self.owners_token = self.link.split("/#token=")
        given = (laptop.env | options.get("env", {})).get("ONGPU_TOKEN")
        self.token = given or (laptop.home / "config/token").read_text().strip()
        self.http = httpx.Client(
            base_url=f"{self.base}/v1/",
            headers={"Authorization": f"Bearer {self.token}"},
            timeout=400,
            trust_env=False,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.send_signal(signal.SIGINT)
        said = self.process.communicate(timeout=30)[1].decode()
        assert "Traceback" not in said and not has_crashed(said), said

    def get(self, path, **params):
        answer = self.http.get(path, params=params)
        assert answer.is_success, answer.text
        return answer

    def upload(self, upload, files):
        for name, content in files.items():
            self.http.put(f"uploads/{upload}/{name}", content=content).raise_for_status()

    def post(self, key, job="classify", **asked):
        return self.http.post("runs", headers={"Idempotency-Key": key}, json={"job": job, **asked})

    def submit(self, key, **asked):
        answer = self.post(key, **asked)
        assert answer.status_code == 201, answer.text
        return answer.json()

    def ended(self, run):
        return until(lambda: (x := self.get(f"runs/{run}").json())["state"] in FINAL and x, 300)


def refused(answer):
    return answer.status_code, answer.json()["findings"][0]["code"]


def digit_images(count=300):
    """PNG files of some of MNIST's digits, by class; and others' pixels and labels."""
    import numpy as np
    from PIL import Image

    from tests import copies
    from tests.support import CACHE

    CACHE.mkdir(parents=True, exist_ok=True)
    buffer, files = copies.mnist(io.BytesIO()), {}
    buffer.seek(0)
    data = np.load(buffer)
    for number, (pixels, label) in enumerate(
        zip(data["x_train"][:count], data["y_train"], strict=False)
    ):
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        files[f"{label}/{number}.png"] = file.getvalue()
    return files, data["x_test"].reshape(-1, 784) / 255, data["y_test"]
