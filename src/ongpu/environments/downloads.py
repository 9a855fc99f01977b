"""Fetch a file to this machine once, as pip here would, and check it."""

import base64
import hashlib
import os
import ssl
import tempfile
import urllib.request
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ongpu.agent import files, pipconfig
from ongpu.model.findings import refuse
from ongpu.sites import home


def fetch(url: str, sha256: str | None) -> Path:
    address = urlsplit(url)
    if address.scheme == "file":
        return Path(unquote(address.path))
    name = unquote(address.path).rpartition("/")[2]
    kept = home.state() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16] / name
    if sha256 and files.digest_of(str(kept)) == sha256:  # what an address has may change
        return kept
    kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
        partial, digest = Path(folder, name), hashlib.sha256()
        try:
            with _open(url) as source, partial.open("wb") as file:
                while data := source.read(1 << 20):
                    digest.update(data)
                    file.write(data)
                if getattr(source, "length", None):  # http.client keeps quiet about this
                    raise OSError("the connection ended before the file did")
        except (OSError, HTTPException) as problem:
            message = f"this machine could not fetch {name}: {problem}"
            raise refuse("no-internet", message, "check its network, and try again") from None
        if sha256 and digest.hexdigest() != sha256:
            raise refuse(
                "no-internet", f"{name} arrived damaged: its checksum is wrong", "try again"
            )
        partial.replace(kept)
    return kept


def _open(url: str) -> "urllib.response.addinfourl":
    pip = pipconfig.settings(dict(os.environ))
    request = urllib.request.Request(url)
    for index in map(
        urlsplit, f"{pip.get('index-url', '')} {pip.get('extra-index-url', '')}".split()
    ):
        if index.username and index.hostname == urlsplit(url).hostname:
            login = base64.b64encode(unquote(f"{index.username}:{index.password or ''}").encode())
            request.add_unredirected_header("Authorization", f"Basic {login.decode()}")
    trust = ssl.create_default_context(cafile=pip.get("cert") and os.path.expanduser(pip["cert"]))
    proxies = dict.fromkeys(("http", "https"), pip["proxy"]) if "proxy" in pip else None
    handlers = urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=trust)
    response: urllib.response.addinfourl = urllib.request.build_opener(*handlers).open(
        request, timeout=120
    )
    return response
