"""What ongpu costs a scheduler."""

import subprocess
import time
from functools import partial

from bench.harness import ONGPU, add_site, compare, held, interleaved, laptop, run, timed
from lab.layout import ALPHA

SWEEP = ("sweep", "-d", "--vary", "n=1..1000")
WATCHED_S = 120


def sweep() -> None:
    def submitting(*words: str) -> float:
        took = timed(ONGPU, *words, "--option=--hold", "echo", "{n}")
        run("ssh", ALPHA.name, "scancel -u plain; sleep 3")
        return took

    with laptop(ALPHA):
        add_site(ALPHA.name)
        contenders = {"one run": ("run", "-d"), "a sweep of 1,000": SWEEP}
        results = interleaved({x: partial(submitting, *y) for x, y in contenders.items()}, 7)
        compare("Submitting", results, **{"a sweep of 1,000": 3})


def calls() -> None:
    """Of runs that wait: those that run have a heartbeat, and cost no call at all."""
    log = ALPHA.shared / "home/plain/.lab/calls"
    print("Scheduler calls a minute, after the first, with six terminals following")
    for name, words in (("1 run", ("run", "-d", "--option=--hold")), ("1,000 runs", SWEEP)):
        with laptop(ALPHA):
            add_site(ALPHA.name)
            run_id = run(ONGPU, *words, "sh", "-c", "sleep 600 # {n}").strip()
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            following = [("wait",), ("logs", "-f"), ("status", "--watch")] * 2
            terminals = [subprocess.Popen([ONGPU, *x, run_id], **quiet) for x in following]
            time.sleep(60)
            before = len(log.read_text().split())
            time.sleep(WATCHED_S)
            rate = (len(log.read_text().split()) - before) * 60 / WATCHED_S
            assert all(one.poll() is None for one in terminals)
            for one in terminals:
                one.kill()
                one.wait()
        print(f"  {name:32}{rate:g}, {held(f'calls for {name}', rate, 3)}", flush=True)
