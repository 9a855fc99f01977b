"""A site's environments: build each once, know whether it is still whole, list and remove them."""

import os
from typing import List

from . import installed, lock, store
from .call import Call
from .folder import all_runs
from .store import Json, Refusal


def _folder(call: Call, key: str) -> str:
    return os.path.join(call.root, "envs", key)


def state(call: Call, key: str) -> Json:
    """`ready`, `damaged` or `absent`, with what the last finished build wrote down."""
    folder = _folder(call, key)
    done = store.read_json(os.path.join(folder, "complete.json"))
    if done is None:
        return {"state": "absent", "lock": store.read_json(folder + ".lock.json")}
    stock = store.read_json(os.path.join(folder, "stock.json"))
    # A system upgrade can replace the interpreter under a virtualenv, or a module's libraries.
    same = all(os.path.exists(link) and os.path.realpath(link) == to for link, to in done["links"])
    whole = stock is not None and same and installed.is_whole(stock)
    return dict(done, state="ready" if whole else "damaged")


def ensure(call: Call, order: Json) -> Json:
    from .build import Build

    turns = os.path.join(call.root, "locks", order["key"])
    with lock.hold(call, turns, "builds the same environment"):
        if state(call, order["key"])["state"] != "ready":
            Build(call, order).carry_out()
        return state(call, order["key"])


def listing(call: Call) -> List[Json]:
    found, now = [], store.now(call.root)
    for key in store.names_in(os.path.join(call.root, "envs")):
        if os.path.isdir(_folder(call, key)):
            one = dict(state(call, key), key=key)
            if lock.is_held(call.root, os.path.join(call.root, "locks", key)):
                one["state"] = "building"
            used = store.changed_at(os.path.join(_folder(call, key), "used"))
            found.append(dict(one, lock=None, unused_s=used and now - used))
    return found


def remove(call: Call, key: str) -> None:
    with lock.try_hold(call.root, os.path.join(call.root, "locks", key)) as held:
        if not held:
            raise Refusal("run-is-live", "environment {} is being built".format(key), "wait for it")
        for run in all_runs(call.root):
            plan = run.read("plan.json") or {}
            used = filter(None, (plan.get("environment"), *plan.get("tools", ())))
            if key in map(os.path.basename, used) and not (
                run.is_over() or run.is_alive() is False
            ):
                message = "environment {} is in use by {}".format(key, run.shown_id)
                raise Refusal("run-is-live", message, "ongpu wait " + run.shown_id)
        for ending in ("/complete.json", ".lock.json", ""):
            store.remove(_folder(call, key) + ending)


def drop_downloads(call: Call) -> None:
    """An environment's files are links into uv's cache, so until this no space comes free."""
    locks = os.path.join(call.root, "locks")
    if not any(lock.is_held(call.root, os.path.join(locks, key)) for key in store.names_in(locks)):
        for name in ("cache/uv", "shipped"):
            store.remove(os.path.join(call.root, name))
