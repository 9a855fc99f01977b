"""The inputs of `[data]`: where each comes from, and where it appears."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from ongpu.model.findings import choose_from
from ongpu.model.units import Invalid

Kind = Literal["url", "git", "local", "site", "run", "bucket", "hub"]
_PLACES = ("url", "git", "path", "source")
_OPTIONS = ("sha256", "extract", "ref", "writable", "local")
_KEYS = (*_PLACES, *_OPTIONS)
_KINDS: dict[str, Kind] = {"http": "url", "https": "url", "s3": "bucket", "oci": "bucket"}
_FLAGS = {"": True, "true": True, "1": True, "false": False, "0": False}
_ON_THE_HUB = re.compile(r"hf://((?:datasets/)?(?:\w[\w.-]*/)?\w[\w.-]*)/?(?:@(\w[\w./-]*))?")
_A_REPOSITORY = re.compile(r"git\+\w+://|(git|ssh)://|[\w.-]+@[\w.-]+:|\w+://.*\.git/?(@[^/]*)?$")


class Source(msgspec.Struct, frozen=True):
    kind: Kind
    where: str
    sha256: str | None = None
    extract: bool = False
    ref: str | None = None
    writable: bool = False
    only: list[str] | None = None  # the paths to send, of a folder that the code names
    local: bool = False  # copied to each node's own disk

    def __str__(self) -> str:
        """Show the source without any password or signature."""
        if self.kind in ("site", "run"):
            return f"{self.kind}:{self.where}"
        if self.kind not in ("url", "git", "hub"):
            return self.where
        address = re.sub(r"(?<=://)[^/]*@|[?#].*", "", self.where)
        return f"{address}@{self.ref}" if self.ref else address


def target(value: Any) -> str:
    """Check and normalise the path at which an input appears in the run."""
    if "://" in str(value):
        raise Invalid("a source stands where its path should", "write PATH=SOURCE")
    path = posixpath.normpath(str(value).strip().replace("\\", "/"))
    if path.startswith(("/", "~")) or path.split("/")[0] in (".", "..") or not path.isprintable():
        raise Invalid(
            f"{value!r} is no path inside the run's folder", 'write it like "data/images"'
        )
    return path


def entry(value: Any) -> dict[str, Any]:
    """Check an input in any of its forms, and return it as a table that a job file could have."""
    table = dict(value) if isinstance(value, Mapping) else {"source": value}
    for key in table.keys() - set(_KEYS):
        fix = choose_from(str(key), _KEYS)
        if isinstance(table[key], str | Mapping) and not table.keys() & set(_PLACES):
            fix = 'a path with a dot goes in quotes: "labels.csv" = ...'
        raise Invalid(f"there is no key {key}", fix)
    places = [key for key in _PLACES if key in table]
    if len(places) != 1 or not isinstance(where := table.pop(places[0]), str) or not where.strip():
        raise Invalid("it needs one source", 'write a URL or folder in quotes, or { url = "..." }')
    if not where.strip().isprintable():
        raise Invalid(f"{where!r} has a control character", "a backslash needs single quotes")
    where, options = _split_options(where.strip())
    for key, option in options.items():
        table.setdefault(key, option)
    is_git = places[0] == "git" or (places[0] == "source" and _A_REPOSITORY.match(where))
    if is_git and (tagged := re.fullmatch(r"(.*\.git|git\+\w+://[^/]*/.*)@([^@]+)", where)):
        where = tagged[1]
        table.setdefault("ref", tagged[2])
    table = {"git" if is_git else "source": where.removeprefix("git+"), **table}
    source_of(table)  # for its checks
    return table


def _split_options(where: str) -> tuple[str, dict[str, Any]]:
    """Split an address like `URL#extract&sha256=...` into the URL and its options."""
    if not re.match(r"(?!s3:|oci:)[\w+]+://", where):  # a file's or an object's name may have a #
        return where, {}
    where, _, fragment = where.partition("#")
    return where, options_in(fragment)


def options_in(fragment: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, _, text in (option.partition("=") for option in fragment.split("&") if option):
        if key not in _OPTIONS:
            raise Invalid(f"there is no option #{key}", choose_from(key, _OPTIONS))
        is_a_flag = key not in ("sha256", "ref")
        options.setdefault(key, _FLAGS.get(text.lower(), text) if is_a_flag else text)
    return options


def source_of(table: Mapping[str, Any]) -> Source:
    kind, where = _kind(table)
    for key in ("extract", "writable", "local"):
        if not isinstance(table.get(key, False), bool):
            raise Invalid(f"{key} is neither true nor false", f"write {key} = true, with no quotes")
    digest = None
    if "sha256" in table:
        digest = str(table["sha256"]).strip().lower().removeprefix("sha256:")
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise Invalid("sha256 is not 64 hexadecimal digits", "`sha256sum FILE` prints it")
    ref = table.get("ref")
    if ref is not None and (
        kind != "git" or not isinstance(ref, str) or not re.fullmatch(r"[^-\s]\S*", ref)
    ):
        raise Invalid(
            "ref is a tag or commit of a git source, in quotes", '{ git = "...", ref = "v1.0" }'
        )
    if kind == "hub":
        where, _, revision = where.partition("@")
        where, ref = where.rstrip("/"), revision or None
    if kind in ("git", "site", "hub") and (digest or table.get("extract")):
        raise Invalid(f"sha256 and extract are not for a {kind} source", "leave them out")
    extract, writable, local = (table.get(key, False) for key in ("extract", "writable", "local"))
    if writable and local:
        message = "a local input is read-only, since what is written on a node's disk is lost"
        raise Invalid(message, "leave out `writable` or `local`")
    return Source(kind, where, digest, extract, ref, writable, table.get("only"), local)


def _kind(table: Mapping[str, Any]) -> tuple[Kind, str]:
    if "git" in table:
        if table["git"].startswith("-") or "::" in table["git"].partition("/")[0]:
            raise Invalid(f"{table['git']!r} is no repository", "give its https:// or ssh address")
        return "git", table["git"]
    where = table["source"]
    scheme, _, rest = where.partition(":")
    if scheme == "site" and rest:
        return "site", rest
    if scheme == "run" and rest:
        if ".." in rest.split("/"):
            raise Invalid(f"{where} leads out of that run's outputs", "write it like run:ID/PATH")
        return "run", posixpath.normpath(rest)
    if scheme.lower() == "file" and rest.startswith("///"):
        from urllib.parse import unquote

        return "local", unquote(rest[2:])
    if not re.match(r"[\w+]+://", where):
        return "local", where
    return _kind_of_an_address(where)


def _kind_of_an_address(where: str) -> tuple[Kind, str]:
    scheme, _, rest = where.partition(":")
    if scheme == "hf":
        if not _ON_THE_HUB.fullmatch(where) or ".." in where:
            fix = "write hf://OWNER/NAME or hf://datasets/OWNER/NAME, and perhaps @REVISION"
            raise Invalid(f"{where} is no repository of the Hub", fix)
        return "hub", where
    if scheme.lower() not in _KINDS or not re.match(r"//[^/\s]", rest):
        fix = "use https://, s3://, oci://, hf://, git or a folder; or fetch it in `prepare`"
        raise Invalid(f"ongpu cannot fetch {scheme}:// addresses like that", fix)
    if not re.match(r"//([^/]*@)?(\[[\da-fA-F:.]+\]|[^][/:@]+)(:\d{0,5})?([/?]|$)", rest):
        raise Invalid("its host cannot be read", "write it like https://example.org/a.zip")
    return _KINDS[scheme.lower()], scheme.lower() + ":" + rest


def repository_of(source: Source) -> tuple[str, str]:
    """Return the kind, `model` or `dataset`, and the name of a repository of the Hub."""
    name = source.where.removeprefix("hf://")
    if name.startswith("datasets/"):
        return "dataset", name.removeprefix("datasets/")
    return "model", name


def path_for_the_hub(address: str) -> str:
    """Return where an `hf://` input lies in the run's folder, if no path is given for it."""
    return ".ongpu-hub/" + address.removeprefix("hf://").partition("#")[0].strip("/").replace(
        "/", "--"
    )


def is_under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def on_the_way_to(path: str) -> list[str]:
    """Return each folder above the path, from the top down, and then the path itself."""
    return [path[:at] for at, letter in enumerate(f"{path}/") if letter == "/"]
