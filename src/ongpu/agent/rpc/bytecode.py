"""Import the agent's modules from one file of bytecode, which saves ten file calls for each.

This text is put before `boot.py` and into `__main__.py`, since it imports everything else. The
agent's folder is named by its content, so bytecode compiled from it never goes stale. The files lie
flat, as `ongpu_agent/base.fs.py`, so that one listing shows whether all are there.
"""

import marshal
import os
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType


class Importer:
    def __init__(self, folder: str, packages: "list[str]") -> None:
        self.folder, self.packages = folder, packages
        self.path = "{}/bytecode.{}".format(folder, sys.implementation.cache_tag)
        try:
            with open(self.path, "rb", 0) as file:
                self.compiled: "dict[str, bytes]" = dict(marshal.loads(file.read()))
        except (OSError, EOFError, ValueError, TypeError):
            self.compiled = {}
        self.saved = len(self.compiled)
        self.importing: "list[str]" = []

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name.partition(".")[0] not in ("ongpu_agent", "pynvml"):
            return None
        is_package = name in self.packages
        origin = "{}/{}.py".format(self.folder, name.replace(".", "/", 1))
        return ModuleSpec(name, self, origin=origin, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        if (
            module.__name__ in self.packages
        ):  # `__init__.py` files are only docstrings, and not sent
            return
        module.__file__ = module.__spec__.origin
        self.importing.append(module.__name__)
        try:
            exec(self._code(module.__name__, module.__file__), module.__dict__)
        finally:
            self.importing.pop()
        if not self.importing and len(self.compiled) > self.saved:  # once for all that it imported
            self._save()

    def _code(self, name: str, source: str) -> CodeType:
        if name not in self.compiled:
            with open(source, "rb", 0) as file:
                self.compiled[name] = marshal.dumps(compile(file.read(), source, "exec"))
        code: CodeType = marshal.loads(self.compiled[name])
        return code

    def _save(self) -> None:
        self.saved = len(self.compiled)
        # Beside the folder, since HTCondor fails a job if a file vanishes from one that it sends.
        partial = "{}.{}".format(self.folder, os.urandom(6).hex())
        try:
            with open(partial, "wb") as file:
                file.write(marshal.dumps(self.compiled))
            os.replace(partial, self.path)
        except OSError:  # as on a full disk or in a container; modules are then compiled each time
            if os.path.exists(partial):
                os.unlink(partial)


def import_from(folder: str, packages: "list[str]") -> None:
    sys.meta_path.insert(0, Importer(folder, packages))
    # Otherwise every import from the standard library would look in that folder first.
    sys.path[:] = [place for place in sys.path if os.path.abspath(place) != folder]
