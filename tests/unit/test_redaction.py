"""The redaction of secrets in URLs. The Rust tests read the same table of cases."""

import random
from pathlib import Path

import pytest

from saltext.hotpath._core import redact
from saltext.hotpath._native import GitRemote

LINES = (Path(__file__).parents[1] / "redaction.tsv").read_text().splitlines()
CASES = [line.split("\t") for line in LINES if line and not line.startswith("#")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[1])
def test_a_case_of_the_table(case):
    kind, given, shown, *remotes = case
    if kind == "remote":
        assert redact.remote(given) == GitRemote.redact(given) == shown
        assert redact.remote(shown) == shown
    else:
        assert redact.text(given, remotes) == shown
    assert "secr" not in shown.lower()
    # Redaction must be idempotent: alerts and the status redact text a second time.
    assert redact.text(shown) == shown


def test_python_and_rust_agree_on_any_remote():
    pieces = ["https://", "ssh://", "file://", "://", "%3A%2F%2F", "%3f", "%23", "git", "host"]
    pieces += [*"::@@//?#&;=%[] \t\x0b\x1c\n.1éİ"]
    rng = random.Random(1)
    for _ in range(20_000):
        written = "".join(rng.choices(pieces, k=rng.randrange(10)))
        assert redact.remote(written) == GitRemote.redact(written), written


def test_a_password_from_the_options_is_hidden():
    assert redact.text("bad: open sesame", secrets=["open sesame", "d"]) == "bad: <redacted>"
