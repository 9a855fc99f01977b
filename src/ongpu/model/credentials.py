"""Files that hold a private key or a login, and so stay on this machine."""

import contextlib
import pwd
import re
from collections.abc import Sequence
from pathlib import Path

from ongpu.model.findings import Finding, info

LARGEST_KEY = 16_000  # bytes
_NAMED = re.compile(
    r"""(?ix)(?:^|/)(?:
        \.(?:ssh|aws|gnupg|oci|azure|kube) | \.config/(?:gcloud|gh|rclone)
        | id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)? | [^/]*\.(?:ppk|p12|pfx|keytab)
        | [._]netrc | \.(?:git-credentials|pypirc|pgpass|s3cfg|boto|vault-token|cdsapirc)
        | kaggle\.json | rclone\.conf | \.docker/config\.json | \.?huggingface/(?:stored_)?tokens?
        | (?:application_default_)?credentials\.json | client_secrets?(?:_[^/]*)?\.json
    )$"""
)
_A_KEY = re.compile(
    rb'(?m)(^|"private_key": ?")-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----\r?(\\n|\n)'
    rb"(.*: .*\n|\r?\n){0,4}[A-Za-z0-9+/]{40}"
)
_CODE = (".py", ".ipynb", ".md", ".rst")  # which a run needs, whatever example they show
_DOTENV = re.compile(r"(?i)(^|/)(\.env(\.(?!example|sample|template|dist)[^/]*)?|[^/]+\.env)$")


def is_named_so(path: str) -> bool:
    """A file, or a folder of such files."""
    return bool(_NAMED.search(path[-100:]))


def is_a_key(name: str, data: bytes) -> bool:
    return len(data) <= LARGEST_KEY and not name.endswith(_CODE) and bool(_A_KEY.search(data))


def holds_a_key(path: str, size: int) -> bool:
    return size <= LARGEST_KEY and is_a_key(path, Path(path).read_bytes())


def is_a_dotenv(name: str) -> bool:
    return "env" in name and bool(_DOTENV.search(name))


def kept_home(names: Sequence[str], fix: str) -> Finding:
    shown = ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")
    return info("credentials-kept", f"keys and logins stay on this machine: {shown}", fix)


def is_a_home(folder: Path) -> bool:
    """Or a folder above one, such as `/`."""
    real = folder.resolve()
    homes = [Path.home()]
    with contextlib.suppress(KeyError, OSError):  # in a container, a user may have no name
        homes.append(Path(pwd.getpwuid(real.stat().st_uid).pw_dir))
    is_windows = re.fullmatch(r"/mnt/[a-z](/Users(/[^/]+)?)?", str(real))  # as WSL shows it
    return bool(is_windows) or any(home.resolve().is_relative_to(real) for home in homes)
