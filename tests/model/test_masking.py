import pytest

from ongpu.model.fingerprints import fingerprints
from ongpu.model.masking import Mask

# Put together here, so that no scanner takes this file for a leak.
SHAPES = ["hf_" + "aB3" * 12, "ghp_" + "x1" * 18, "sk-" + "proj-" + "a" * 30, "AKIA" + "A2" * 8]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        *((f"using {shape}.", "using *.") for shape in SHAPES),
        ("HF_TOKEN=hf_abc123 x", "HF_TOKEN=* x"),
        ("{'api_key': 'sk-abc', 'lr': 1}", "{'api_key': '*', 'lr': 1}"),
        ('"clientSecret": "two words"', '"clientSecret": "*"'),
        ("--password hunter --epochs 3", "--password * --epochs 3"),
        ("--neptune-key A1b2C3d4", "--neptune-key *"),
        ("+logger.wandb.key=abcdef", "+logger.wandb.key=*"),
        ("SMTP_PWD=abcdef", "SMTP_PWD=*"),
        ("PGPASSWORD=abcdef AUTHTOKEN=abcdef", "PGPASSWORD=* AUTHTOKEN=*"),
        ("api_key  = Zx81Kq\nwandb_api_key:   Zx81Kq", "api_key  = *\nwandb_api_key:   *"),
        ("| api_key | Zx81Kq |", "| api_key | * |"),
        ("\x1b[1mAPI_KEY\x1b[0m=Zx81Kq", "\x1b[1mAPI_KEY\x1b[0m=*"),
        ("['--api-key', 'Zx81Kq', '--lr']", "['--api-key', '*', '--lr']"),
        ("PASSWORD=ab,cd;ef, pwd=Zx81Kq;user=me", "PASSWORD=*, pwd=*;user=me"),
        ("https://ghp_abc@example.org", "https://*@example.org"),
        ("git+https://me:to/ken@example.org/r.git@v1", "git+https://me:*@example.org/r.git@v1"),
        ("redis://:p@ss@db:6379", "redis://:*@db:6379"),
        ("https://b.org/o?X-Amz-Signature=abcdef12&x=1", "https://b.org/o?X-Amz-Signature=*&x=1"),
        ("https://discord.com/api/webhooks/1/abc", "https://discord.com/api/webhooks/*"),
        ("{'Authorization': 'Basic dXNlcg=='}", "{'Authorization': 'Basic *'}"),
        ("curl -u me:abcdef https://a.org", "curl -u me:* https://a.org"),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END", "*-----END"),
    ],
)
def test_what_is_hidden(text, shown):
    assert Mask()(text) == shown.replace("*", "(hidden)")


@pytest.mark.parametrize(
    "text",
    [
        "--sort_key accuracy tokens: 5000",
        "--max-token 1000 --use-auth-token true --pad-token <pad> eos_token='</s>'",
        "Unexpected token: <unk_42>; Invalid token: expired",
        "forward pass: 0.32s, ms per token: 12.5, KeyError: key=val_loss",
        "--password-file /home/me/pw --token $HF_TOKEN hub_token=None",
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8, sha256 " + "ab12" * 16,
        "ssh://git@example.org/r.git http://localhost:8080/a@b scikit-learn task-specific-adapters-v2",
        "Missing key: model.layers.0.Attn.weight secret_dim=1024 monitor_key='val/Loss_1'",
        "PRIMARY_KEY=user_id; pass: 3/10; credentials: /etc/creds.json --out-key=run_A1",
        "PWD=/scratch/me --label-key Label2 tokenizer=bert-base",
    ],
)
def test_what_is_not(text):
    assert Mask()(text) == text


def test_a_declared_secret_is_known_by_its_hash_however_it_is_printed():
    long = "abcdefghij0123456789klmnopqrst"
    prints = fingerprints([long, "line one\n\nsecond-line ", "1234", "no"])
    assert not any(word in repr(prints) for word in ("abcdefgh", "second"))
    text = f"x={long}; x {long[:20]} ... {long[15:]} y\nsecond-line, one line, pin 1234, 0.12345 no"
    shown = "x=*; x * ... * y\n*, one line, pin *, 0.12345 no"
    assert Mask(declared=prints)(text) == shown.replace("*", "(hidden)")
