"""A BisQue module: hands a dataset's images to a job of `ongpu serve`, and posts the model back.

BisQue's engine passes the inputs' values in the order of OngpuTrain.xml. The last two are the
address of this execution's record, its "mex", and a token for it.
"""

import hashlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import quote, unquote

import requests
from bqapi import BQSession
from lxml import etree

SETTINGS = json.loads(Path(__file__).with_name("ongpu.json").read_text("utf-8-sig"))
PATIENCE_S, LOOK_EVERY_S = 1800, 5


def ongpu(method, path, file=None, key=None, **more):
    """Every call may be repeated, so a restart of the server or a site's outage is waited out."""
    headers = {"Authorization": f"Bearer {SETTINGS['token']}", "Idempotency-Key": key}
    url, deadline = f"{SETTINGS['url'].rstrip('/')}/v1/{path}", time.monotonic() + PATIENCE_S
    while True:
        try:
            if file:
                file.seek(0)
            answer = requests.request(
                method, url, headers=headers, data=file, timeout=(30, 900), **more
            )
            if answer.ok:
                return answer
            problem = RuntimeError(explained(answer.json()["findings"]))
            if answer.status_code != 503:
                raise problem
        except requests.RequestException as failure:
            problem = failure
        if time.monotonic() > deadline:
            raise problem
        time.sleep(LOOK_EVERY_S)


def explained(findings):
    return "; ".join(" ".join((one["message"], *one["evidence"][-1:])) for one in findings)


def plain(name):
    return re.sub(r"[^\w.-]+", "_", name).lstrip(".")[-60:] or "_"


def send_images(session, upload, folder):
    dataset = session.fetchxml(session.parameter_value("dataset_url"), view="deep")
    class_tag, members = session.parameter_value("class_tag"), dataset.findall("value")
    sent = 0
    for member in members:
        # A member is an address, or only the id at its end.
        address = session.service_url("data_service", member.text.strip().rpartition("/")[2])
        image = session.fetchxml(address, view="deep")
        label = next((x.get("value") for x in image.iter("tag") if x.get("name") == class_tag), "")
        if not label:
            continue
        own_id, copy = image.get("resource_uniq"), folder / "image"
        session.c.fetch(session.service_url("blob_service", own_id), path=str(copy))
        escaped = quote(label, safe="").replace(".", "%2E")  # so that classes stay apart
        name = f"{escaped}/{plain(own_id)}-{plain(image.get('name', ''))}"
        with copy.open("rb") as file:
            ongpu("PUT", f"uploads/{upload}/{quote(name)}", file)
        sent += 1
    if not sent:
        raise RuntimeError(f"none of the {len(members)} images has a tag named {class_tag}")
    return {"Images": sent, "Images with no class": len(members) - sent}


def train(session, folder):
    # Named for the mex, so that a module that is started again finds its run.
    own = hashlib.sha256(session.mex.uri.encode()).hexdigest()[:32]
    session.update_mex("Sending the images")
    summary = send_images(session, own, folder)
    session.update_mex("Looking for a GPU")
    epochs = int(session.parameter_value("epochs"))
    asked = {"job": SETTINGS["job"], "parameters": {"epochs": epochs}, "uploads": {"images": own}}
    run, told = ongpu("POST", "runs", key=own, json=asked).json(), None
    ongpu("DELETE", f"uploads/{own}")
    while run["state"] not in ("succeeded", "failed", "cancelled"):
        if told != run["state"]:
            session.update_mex(f"{(told := run['state']).capitalize()} on {run['site']}")
        time.sleep(LOOK_EVERY_S)
        run = ongpu("GET", f"runs/{run['id']}").json()
    if run["state"] != "succeeded":
        findings = ongpu("GET", f"runs/{run['id']}/report").json()["findings"]
        raise RuntimeError(f"{run['id']} {run['state']}: {explained(findings[:1])}")

    model = folder / f"{run['id']}.keras"
    model.write_bytes(ongpu("GET", f"runs/{run['id']}/outputs/model.keras").content)
    resource = etree.Element("file", name=f"ModuleExecutions/OngpuTrain/{model.name}")
    stored = etree.XML(session.postblob(str(model), xml=resource))[0]
    if not stored.get("uri"):
        raise RuntimeError(f"BisQue did not take the model; it is in the run {run['id']}")
    metrics = ongpu("GET", f"runs/{run['id']}/outputs/metrics.json").json()
    summary["Accuracy"] = metrics["accuracy"]
    summary |= {f"Class {n}": unquote(name) for n, name in enumerate(metrics["classes"])}
    outputs = etree.Element("tag", name="outputs")
    etree.SubElement(outputs, "tag", name="Model", type="file", value=stored.get("uri"))
    table = etree.SubElement(outputs, "tag", name="Summary")
    for name, value in (summary | {"Run": run["id"], "Site": run["site"]}).items():
        etree.SubElement(table, "tag", name=name, value=str(value))
    return outputs


def main(mex_url, token):
    session = BQSession().init_mex(mex_url, token)
    try:
        with tempfile.TemporaryDirectory() as folder:
            session.finish_mex(tags=[train(session, Path(folder))])
    except Exception as problem:  # the scientist sees only what the mex says
        session.fail_mex(str(problem))
        raise


if __name__ == "__main__":
    main(*sys.argv[-2:])
