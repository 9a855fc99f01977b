"""Try a command's imports in its environment, on a machine that need not have a GPU."""

import contextlib
import os
import re
import tempfile
from typing import Dict, List, Optional

from ..base import encoding, fs, location
from ..base.call import Call
from ..base.encoding import Json
from ..base.errors import Refusal
from ..envs import envs, packed
from ..host import programs, shell
from ..scripts import importer
from .package_names import package_of

PATIENCE_S = 300
# Errors that a GPU node may not have: it has a driver, and room that a login node does not give.
_NEEDS_THE_NODE = re.compile(
    r"libcuda\.|libnvidia|libnvcuvid|(?i:\bnvml|\bdriver|\bgpus?\b|\bdevices?\b|nvcc|nvidia-smi"
    r"|no cuda|cuda.{0,20}(available|found|error)|CUDA_HOME|\bdisplay\b|\bmpi\b|\bthreads?\b"
    r"|allocate|failed to map|\bavx)"
)
_OF_A_PACKAGE = re.compile(
    r"(Import|ModuleNotFound|Attribute|Type|Value|Name|Syntax|Runtime|System|Key|NotFound"
    r"|AlreadyExists|\w*Version\w*)Error|VersionConflict|DistributionNotFound"
)


def of_imports(call: Call, trial: Json) -> List[Json]:
    """Return findings for the imports that would fail in a run too.

    See `runs/stage/import_trial.py` for `trial`.
    """
    with contextlib.ExitStack() as held:
        folder = trial["environment"]
        place = folder and packed.on_this_node(
            held, folder, dict(os.environ), lambda: False, is_kept=trial["is_on_the_node"]
        )
        if folder and not place:  # this host has no room to unpack it
            return []
        variables = dict(trial["shell"]["variables"])
        if place != folder:
            variables[packed.variable_of(folder)] = place
            trial = dict(trial, built=trial["built"] and dict(trial["built"], folder=place))
        try:
            env = shell.variables_after(dict(trial["shell"], variables=variables))
        except Refusal:  # `setup` or the modules may need a compute node
            return []
        # A built environment keeps the bytecode, or the job would compile it while it holds a GPU.
        if not folder or place != folder:
            env["PYTHONDONTWRITEBYTECODE"] = "1"
        if place != folder:  # since a remedy installs other versions
            cache = held.enter_context(tempfile.TemporaryDirectory(prefix="ongpu-"))
            env = packed.with_caches_in(cache, env, call.root)
        return _findings(trial, env)


def _findings(trial: Json, env: Dict[str, str]) -> List[Json]:
    """Return one finding for all missing packages, and one for the first broken import."""
    failures = Importing(trial, env).failures()
    if not failures:
        return []
    if failures[0]["module"] == importer.COMPILES:
        message = "{where} has a syntax error for {what}".format(what=trial["what"], **failures[0])
        fix = "correct it; if it is right, name a Python for it with `python` in ongpu.toml"
        return [_finding("syntax-error", message, fix, failures[0]["messages"])]
    from .import_fixes import Remedy

    missing = [failure for failure in failures if _is_absent(failure)]
    broken = [failure for failure in failures if not _is_absent(failure)]
    remedy = Remedy(Importing(trial, env))
    findings = []
    if missing:
        findings.append(_of_missing(missing, trial, remedy.for_missing(missing)))
    if broken:
        findings.append(_of_broken(broken[0], trial, remedy.for_broken(broken[0])))
    return findings


def after_a_build(call: Call, order: Json, trial: Optional[Json]) -> Json:
    """Build an environment in a job, and try the imports. A failure keeps the run from starting."""
    built = envs.ensure(call, order)
    findings = of_imports(call, trial) if trial else []
    if findings:
        first = findings[0]
        raise Refusal(first["code"], first["message"], first["fix"], first["evidence"])
    return built


class Importing:
    def __init__(self, trial: Json, env: Dict[str, str]) -> None:
        self.trial, self.env = trial, env

    def failures(self, first: Optional[str] = None) -> List[Json]:
        """Run the imports, and return the failures that a run would have too.

        `first` is a folder of packages to try in place of the environment's.
        """
        imports = self.trial["imports"]
        env = dict(self.env, CUDA_VISIBLE_DEVICES="")
        with tempfile.TemporaryDirectory(prefix="ongpu-") as empty:
            path = os.path.join(empty, "asked.json")
            fs.write_json(path, {"imports": imports, "first": [first] if first else []})
            argv = [self.trial["python"], "-c", location.RUN_ALONE, importer.__file__, path]
            answer = programs.run(argv, env, PATIENCE_S, empty)
        lines = re.findall(f"(?m)^{importer.MARK}(.*)$", answer["out"])
        failures = [encoding.loads(line.encode()) for line in lines]
        failures = [
            dict(failure, stderr=answer["err"], **imports[failure["number"]])
            for failure in failures
        ]
        return [failure for failure in failures if self._would_fail_in_a_run(failure)]

    def _would_fail_in_a_run(self, failure: Json) -> bool:
        text = " ".join(failure["messages"])
        if failure["module"] == importer.COMPILES:
            return True
        if _is_absent(failure):
            if failure["missing"] in self.trial["own"]:
                return False
            return bool(package_of(failure["missing"]) or not self.trial["may_gain_modules"])
        if "cannot open shared object" in text and not self.trial["is_on_the_node"]:
            return False
        without_paths = re.sub(r"/\S*/", "", text)
        is_of_a_package = _OF_A_PACKAGE.match(failure["messages"][-1])
        return bool(is_of_a_package) and not _NEEDS_THE_NODE.search(without_paths)


def _is_absent(failure: Json) -> bool:
    """Return whether a whole package is missing, and not a part that another version has."""
    missing = failure["missing"]
    return bool(missing and ("." not in missing or package_of(missing)))


def _finding(code: str, message: str, fix: str, evidence: List[str]) -> Json:
    return {"code": code, "severity": "error", "message": message, "fix": fix, "evidence": evidence}


def _of_missing(failures: List[Json], trial: Json, fix: str) -> Json:
    names = list({failure["missing"]: None for failure in failures})
    message = "{} has no {}, which the command imports".format(trial["what"], ", ".join(names))
    evidence = ["{where} has `{statement}`".format(**failure) for failure in failures[:5]]
    return _finding("python-package-missing", message, fix, evidence)


def _of_broken(failure: Json, trial: Json, fix: str) -> Json:
    message = "{where} has `{statement}`, which fails in {what}".format(
        what=trial["what"], **failure
    )
    first_lines = [text.splitlines()[0][:300] for text in failure["messages"]]
    evidence = list(dict.fromkeys((first_lines[0], first_lines[-1])))
    return _finding("package-version-conflict", message, fix, evidence)
