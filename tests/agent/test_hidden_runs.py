"""A `prepare` step is a run under a hidden name, and what it uses is not for cleaning."""

import os

import pytest

from ongpu.agent import envs, files
from ongpu.agent.call import Call
from ongpu.agent.store import Refusal
from tests.support import write

PLAN = '{"environment": "/x/envs/e1"}'


def test_its_code_is_kept(tmp_path):
    code = '{"a.py": ["file", "aa11"]}'
    stored = {"files/aa/aa11": "kept", "files/bb/bb22": "unused"}
    write(tmp_path, {"agent/x": "", "runs/.p-abc123/code.json": code, **stored})
    for name in stored:
        os.utime(tmp_path / name, (0, 0))
    files.collect(Call(str(tmp_path)))
    assert [one.name for one in tmp_path.glob("files/*/*")] == ["aa11"]


def test_its_environment_is_kept_until_it_ends(tmp_path):
    write(tmp_path, {"agent/x": "", "envs/e1/x": "", "runs/.p-abc123/plan.json": PLAN})
    with pytest.raises(Refusal, match="in use by p-abc123"):
        envs.remove(Call(str(tmp_path)), "e1")
    write(tmp_path, {"runs/.p-abc123/attempt-1/exit.json": '{"code": 0}'})
    envs.remove(Call(str(tmp_path)), "e1")
    assert not (tmp_path / "envs/e1").exists()
