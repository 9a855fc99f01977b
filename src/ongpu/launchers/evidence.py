"""What a script, and the modules of the project that it imports, show of being distributed.

The code is parsed, never run; so a comment or a string is no evidence.
"""

import ast
import posixpath
import re
import warnings
from collections.abc import Iterator, Sequence

import msgspec

from ongpu.model import command
from ongpu.model.text import LARGEST
from ongpu.model.tree import Tree

MOST_FILES, MOST_FILES_ON_A_SITE = 400, 12
# By a call's full name. Each is for a launcher, but for `own`: the script starts its workers.
_CALLS = (
    ("own", r"torch\.multiprocessing\.(spawn|start_processes)|horovod(\.runner)?\.run"),
    (
        "own",
        r"accelerate\.(\w+\.)?notebook_launcher|torch\.distributed\..*(elastic_launch|run\.main)",
    ),
    ("horovod", r"horovod\..*init"),
    ("torchrun", r"torch\.distributed\.(\w+\.)?(init_process_group|init_device_mesh)"),
    ("torchrun", r"deepspeed\.(initialize|init_distributed)"),
    ("library", r"(pytorch_)?lightning\.(.*\.)?(Trainer|Fabric|LightningCLI)"),
    ("library", r"accelerate\.(\w+\.)?(Accelerator|PartialState)|(transformers|trl)\.\w*Trainer"),
    ("tensorflow", r"tensorflow\..*MultiWorkerMirroredStrategy"),
    ("jax", r"jax\.distributed\.initialize"),
    ("process", r"(torch\.)?multiprocessing\.(Process|get_context)"),
)
_WORTH_PARSING = re.compile(
    rb"horovod|distributed|deepspeed|lightning|accelerate|Trainer|MultiWorker|mpi4py|multiprocessing"
)
HUBS = re.compile(rb"(?i)huggingface|transformers|diffusers|\btimm\b|load_dataset|\bhf_|wandb")
_TAKES_ITS_RANK = re.compile(rb"""['"](LOCAL_)?RANK['"](?!\]\s*=[^=])|is_torchelastic_launched""")
_SETS_ITS_RANK = re.compile(rb"""['"]RANK['"]\]\s*=[^=]""")
_LOOKS_AROUND = re.compile(rb"WORLD_SIZE|device_count\(|is_initialized\(\)")
_A_SWITCH = re.compile(r"(?i)dist|ddp|fsdp|parallel|launcher|horovod|hvd|multi")
_IMPORTS = re.compile(r"(?m)^\s*(?:from +([\w.]+) +import +(\([^)]*|[^#\n]*)|import +([^#\n]+))")


class Sign(msgspec.Struct, frozen=True):
    launcher: str
    said: str  # such as "train.py calls init_process_group"
    needed: bool = False  # even for one process: the call is not under any condition
    devices: int | None = None  # that the script has fixed for Lightning; 0 for all its GPUs
    is_off: bool = False  # it is under a condition, and nothing shows that a launcher meets it


class Evidence(msgspec.Struct, frozen=True):
    is_python: bool = False
    signs: tuple[Sign, ...] = ()
    uses_hubs: bool = False  # Hugging Face's, or Weights & Biases


def reached(words: Sequence[str], main: str | None, subfolder: str, tree: Tree) -> dict[str, bytes]:
    """The command's own code, and then the project's modules that it imports."""
    roots = list(dict.fromkeys([posixpath.dirname(main or ""), subfolder, "", "src"]))
    pending, sources = [main] if main else [], {}
    kind, target, _ = _what_python_runs(words)
    if kind == "-m":
        pending = list(_files([target, f"{target}.__main__"], roots))
    if kind == "-c":
        sources["the command"] = target.encode(errors="replace")
    seen, left = set(pending), MOST_FILES if tree.code else MOST_FILES_ON_A_SITE
    for path in pending:
        if not left or (tree.code and path not in tree.code):
            continue
        left -= 1
        source = tree.read(path, LARGEST + 1)
        if source and len(source) <= LARGEST:  # a larger one is generated, and calls no launcher
            sources[path] = source
            found = [x for x in _imported(path, source, roots) if x not in seen]
            pending += found
            seen.update(found)
    return sources


def _what_python_runs(words: Sequence[str]) -> tuple[str, str, int]:
    kind, at = ("file", 0) if words[0].endswith(".py") else command.past_python_options(words)
    return kind, "".join(words[at : at + 1]).removeprefix(kind), at


def gather(words: Sequence[str], main: str | None, subfolder: str, tree: Tree) -> Evidence:
    if not re.fullmatch(r"(.*/)?python[\d.]*|.*\.py", words[0]):
        return Evidence()
    kind, target, at = _what_python_runs(words)
    if kind == "-m" and re.match(r"torch\.distributed\.|accelerate\.|deepspeed|horovod\.", target):
        return Evidence(True, (Sign("own", f"{target} starts the workers"),))
    if kind == "-m" and target.startswith("mpi4py"):
        return Evidence(True, (Sign("mpi", f"it runs {target}"),))
    sources = reached(words, main, subfolder, tree)
    whole, asked = b"\n".join(sources.values()), any(map(_A_SWITCH.search, words[at + 1 :]))
    signs = [
        sign
        for number, (path, source) in enumerate(sources.items())
        if _WORTH_PARSING.search(source)
        for sign in _signs(path, source, whole, is_main=not number, asked=asked)
    ]
    return Evidence(True, tuple(dict.fromkeys(signs)), bool(HUBS.search(whole)))


def _files(modules: Sequence[str], roots: Sequence[str]) -> Iterator[str]:
    for root in roots:
        for module in modules:
            stem = posixpath.normpath(posixpath.join(root, module.replace(".", "/")))
            yield from (f"{stem}.py", f"{stem}/__init__.py")


def _imported(path: str, source: bytes, roots: Sequence[str]) -> Iterator[str]:
    for package, members, plain in _IMPORTS.findall(source.decode("utf-8-sig", "replace")):
        names = re.findall(r"(?:^|[,(])\s*([\w.]+)", members or plain)
        base = package.lstrip(".")
        modules = [base, *(f"{base}.{name}".lstrip(".") for name in names)]
        if dots := len(package) - len(base):
            yield from _files(modules, [posixpath.normpath(posixpath.join(path, *[".."] * dots))])
        else:
            yield from _files([module for module in modules if module], roots)


def _signs(path: str, source: bytes, whole: bytes, is_main: bool, asked: bool) -> list[Sign]:
    """`whole` is all the code that is reached; `asked`, that the command has a switch for it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return []
    names: dict[str, str] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            names |= {a.asname or a.name: a.name for a in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    uses_mpi = any(name.startswith("mpi4py") for name in names.values())
    found = [Sign("mpi", f"{path} imports mpi4py")] if uses_mpi else []
    if not is_main:
        module.body = [node for node in module.body if not _is_never_named(node, whole)]
    takes_rank = _TAKES_ITS_RANK.search(whole)
    for call, certain in _calls(module):
        written = _dotted(call.func)
        first, dot, rest = written.partition(".")
        full = names.get(first, first) + dot + rest
        kind = next((kind for kind, pattern in _CALLS if re.fullmatch(pattern, full)), None)
        stated = {keyword.arg: keyword.value for keyword in call.keywords}
        if full.endswith("init_process_group") and (
            isinstance(stated.get("rank"), ast.Constant)
            or (("rank" in stated or _SETS_ITS_RANK.search(whole)) and not takes_rank)
        ):
            kind = "by-hand"  # it would not take the rank that a launcher gives it
        if kind:
            may_be_off = not certain and kind in ("torchrun", "horovod", "jax", "tensorflow")
            is_on = asked or takes_rank or _LOOKS_AROUND.search(whole) or b"TF_CONFIG" in whole
            needed = certain and kind in ("torchrun", "jax")
            devices = _devices(stated.get("devices", stated.get("gpus")))
            said = f"{path} calls {written}"
            found.append(Sign(kind, said, needed, devices, may_be_off and not is_on))
    return found


def _is_never_named(node: ast.stmt, whole: bytes) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.decorator_list:
        return False
    return whole.count(node.name.encode()) == 1


def _devices(node: ast.expr | None) -> int | None:
    if isinstance(node, ast.List | ast.Tuple):
        return len(node.elts)
    written = ast.unparse(node) if node else ""
    return 0 if written in ("'auto'", "-1") else int(written) if written.isdigit() else None


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _calls(module: ast.Module) -> Iterator[tuple[ast.Call, bool]]:
    """Each call, and whether it is reached whatever the conditions around it."""
    pending: list[tuple[ast.AST, bool]] = [(module, True)]
    for node, certain in pending:
        if isinstance(node, ast.Call):
            yield node, certain
        if isinstance(node, ast.ClassDef):  # a Trainer of the user's own is one too
            yield from ((ast.Call(base, [], []), certain) for base in node.bases)
        if isinstance(node, ast.If | ast.IfExp):
            certain &= "__name__" in ast.dump(node.test)
        for child in ast.iter_child_nodes(node):
            pending.append((child, certain))
            if isinstance(child, ast.If) and any(
                isinstance(x, ast.Return) for x in ast.walk(child)
            ):
                certain = False
