"""A command's imports are tried before a GPU is held. The wheels are small, and really installed."""

import venv

import pytest

from tests.environments.test_stack import torch
from tests.support import wheel

TRIED = "trying the command's imports"


def module(folder, name, version, text, requires=()):
    wheel(
        folder, name, version, requires, {f"{name}/__init__.py": f"VERSION = {version!r}\n{text}"}
    )


@pytest.fixture
def clash(laptop, wheels):
    """`old` works with `base` from 2.0 to 2.1, and does not say so."""
    for version in ("1.0", "2.0", "2.1.0", "2.1.5", "3.0", "3.1", "4.0"):
        text = {"1": "raise ValueError('too old')", "2": "helper = 1"}.get(version[0], "")
        module(wheels, "base", version, text)
    module(wheels, "old", "1.0", "from base import helper", ["base"])
    laptop.write({"requirements.txt": "old", "a.py": "import old, base; print(base.VERSION)"})


def test_a_broken_import_is_refused_with_a_version_that_works(laptop, clash):
    refusal = laptop.refusal("run", "a.py")
    assert refusal["code"] == "package-version-conflict"
    assert refusal["message"].startswith("a.py, line 1, has `import old`")
    assert "cannot import name 'helper'" in refusal["evidence"][0]
    assert refusal["fix"].startswith("--with base==2.1.5, or put that in requirements.txt")
    assert laptop.refusal("check", "a.py") == refusal
    assert laptop.json("ls")["runs"] == []
    assert "ImportError" in laptop("run", "--force", "a.py", status=1).stderr
    laptop.write({"requirements.txt": "old\nbase==2.1.5"})
    assert laptop("run", "a.py").stdout == "2.1.5\n"


def test_it_is_done_once_and_again_for_a_new_import(laptop, wheels):
    wheel(wheels, "pyyaml", "6.0")
    laptop.write({"requirements.txt": "tiny"})
    assert TRIED in laptop("run", "a.py").stderr
    laptop.write({"a.py": "import os, leaf\nprint('edited')"})
    assert TRIED not in laptop("run", "a.py").stderr
    laptop.write({"a.py": "import tiny\nimport helpers", "helpers.py": "import yaml, theirs"})
    laptop.write({"ongpu.toml": "environment.infer = false"})
    refusal = laptop.refusal("run", "a.py")
    assert (refusal["code"], refusal["fix"]) == (
        "python-package-missing",
        "--with pyyaml==6.0 --with theirs, once you have checked that the package is called so",
    )
    assert refusal["evidence"][0] == "helpers.py, line 1, has `import yaml`"


def test_its_bytecode_is_kept_for_the_job_but_only_in_a_built_environment(laptop, wheels, tmp_path):
    laptop.env.pop("PYTHONDONTWRITEBYTECODE", None)
    laptop.write({"requirements.txt": "tiny", "a.py": "import tiny"})
    laptop("env", "build")
    assert laptop.disk.lacks("package", "__pycache__/tiny.*", but_has="tiny.py")
    assert TRIED in laptop("check", "a.py").stderr
    assert laptop.disk.find("package", "__pycache__/tiny.*")
    venv.create(own := tmp_path / "own")
    (packages,) = own.glob("lib/*/site-packages")
    (packages / "tiny.py").touch()
    laptop.write({"ongpu.toml": f"environment.use = '{own}'"})
    (laptop.project / "requirements.txt").unlink()
    assert TRIED in laptop("check", "a.py").stderr
    assert list(packages.iterdir()) == [packages / "tiny.py"]


def test_what_needs_a_driver_or_is_mended_by_the_script_is_let_through(laptop, wheels):
    needs = "import os\nif 'ONGPU_RUN_ID' not in os.environ: raise ImportError('libcuda.so.1: no')"
    module(wheels, "cuda", "1", needs)
    module(wheels, "picky", "1", "import os\nassert os.environ['BACKEND'] == 'x'")
    module(wheels, "patched", "1", "import leaf\nleaf.added")
    script = """
        import os, sys, cuda, leaf
        os.environ['BACKEND'] = 'x'
        import picky
        leaf.added = 1
        import patched
        os.mkdir('made'); open('made/late.py', 'w'); sys.path.append('made')
        import late
        print('ran')
    """
    laptop.write({"requirements.txt": "cuda\npicky\npatched\nleaf", "a.py": script})
    assert laptop("run", "a.py").stdout == "ran\n"


def test_a_script_that_comes_as_an_input_is_followed(laptop, wheels):
    files = {"lib/main.py": "import tiny\nfrom lib import common", "lib/common.py": "import yaml"}
    laptop.write({f"../theirs/{name}": text for name, text in files.items()})
    job = "environment = { packages = ['tiny'], paths.PYTHONPATH = ['models'] }"
    laptop.write({"ongpu.toml": f"{job}\ndata.models = '../theirs'"})
    refusal = laptop.refusal("run", "models/lib/main.py")
    assert refusal["evidence"] == ["models/lib/common.py, line 1, has `import yaml`"]


def test_with_no_packages_the_sites_python_is_tried(laptop):
    laptop.write(
        {"a.py": "import tensorflow_hub as hub, os", "ongpu.toml": "environment.infer = false"}
    )
    for command in ("check", "run"):
        refusal = laptop.refusal(command, "a.py")
        assert "the python3 of local has no tensorflow_hub" in refusal["message"]
        assert "tensorflow-hub >> requirements.txt" in refusal["fix"]


@pytest.mark.lab
def test_a_build_job_proves_it_and_the_gpu_job_never_starts(beta):
    beta.write({"requirements.txt": "six", "a.py": "import six\nimport yaml"})
    beta.write({"ongpu.toml": "environment.infer = false"})
    run = beta.detach("a.py")
    status = beta.reaches(run, "failed", seconds=120)
    assert (status["reason"], status["node"]) == ("python-package-missing", None)
    assert status["findings"][0]["fix"].startswith("--with pyyaml==")


@pytest.mark.parametrize("listed", ["torch==2.0.1\nnumpy\nother", "trainer\nother"])
def test_an_old_framework_gets_its_companions_and_the_rest_stays_new(laptop, wheels, listed):
    torch(wheels, "2.0.1", "11.7")
    wheel(wheels, "trainer", "1", ["torch", "numpy"])
    for name in ("numpy", "other", "setuptools"):
        for version in ("1.26.4", "80.0"):
            wheel(wheels, name, version)
    script = "import torch, numpy as n, other as o, setuptools as s; print(n.VERSION, o.VERSION, s.VERSION)"
    laptop.write({"requirements.txt": listed, "a.py": script})
    done = laptop("run", "a.py")
    assert done.stdout == "2.0.1\n1.26.4 80.0 1.26.4\n"
    assert "torch 2.0 is old, so it gets numpy<2" in done.stderr
    assert "installing" not in laptop("run", "a.py").stderr


def test_a_companion_gives_way_to_a_package_that_needs_a_later_one(laptop, wheels):
    torch(wheels, "1.13.1", "11.7")
    wheel(wheels, "later", "1", ["numpy>=1.25"])
    for version in ("1.23.5", "1.26.4", "2.2.0"):
        wheel(wheels, "numpy", version)
    script = "import numpy; print(numpy.VERSION)"
    laptop.write({"requirements.txt": "torch==1.13.1\nlater", "a.py": script})
    assert laptop("run", "a.py").stdout == "1.26.4\n"
