import types

from ongpu.agent.gpu import gpu_queue, gpus


def test_a_run_that_has_locked_its_gpu_and_not_yet_started_does_not_also_wait(monkeypatch):
    cards = [{"uuid": "GPU-queue-test", "index": 0}]
    monkeypatch.setattr(gpus, "cards", lambda: {"cards": cards})
    monkeypatch.setattr(gpu_queue, "demand", lambda _: {"locking-abcdef": 1, "waiting-abcdef": 2})
    with gpus._bind("GPU-queue-test/locking-abcdef/me"):
        usage = gpu_queue.usage(types.SimpleNamespace(root=""))
    assert (usage["waiting"], cards[0]["obstacle"]) == (
        [2],
        "GPU 0 is held by run locking-abcdef of me",
    )
