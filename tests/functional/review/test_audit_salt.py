"""``make audit-salt``, and the releases that ``make sweep`` picks, on copies of this Salt."""

import shutil
from pathlib import Path

import pytest
import salt.version

from ci import audit_salt, salt_releases, sweep
from saltext.hotpath import _review
from tests.support.edited_salt import insert

pytestmark = pytest.mark.oldest_and_newest

THIS = salt.version.__version__
NEXT = f"{THIS.partition('.')[0]}.99"


@pytest.fixture
def audit(tmp_path, capsys):
    """Audit `NEXT`, which is this Salt with one check added, against a record of this Salt."""
    package = Path(salt.__path__[0])
    for release in (THIS, NEXT):
        for names in audit_salt.DECLARED:
            if source := _review.source_path([package], names.module):
                copy = tmp_path / release / "salt" / Path(source).relative_to(package)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, copy)
    insert(tmp_path / NEXT / "salt/payload.py", "loads", "refuse_bombs(msg)")
    insert(tmp_path / NEXT / "salt/payload.py", "dumps", "# Only a comment")
    shutil.copy(_review.RECORD, tmp_path / "record")

    def audit(*, accept):
        record = audit_salt.Record(tmp_path / "record")
        record.releases = [release for release in record.releases if release in (THIS, NEXT)]
        return audit_salt.audit(NEXT, record, tmp_path, accept=accept), capsys.readouterr().out

    return audit


def test_the_audit_shows_a_diff_and_records_the_release_only_once_accepted(audit, tmp_path):
    status, shown = audit(accept=False)
    assert status == 1
    (heading,) = [line for line in shown.splitlines() if line.startswith("==")]
    assert "salt.payload.loads (codec;" in heading
    assert "CHECKS INPUT" in heading
    assert f"--- {THIS}\n+++ {NEXT}\n" in shown
    assert "\n+    refuse_bombs(msg)\n" in shown
    assert (tmp_path / "record").read_text() == Path(_review.RECORD).read_text()

    assert audit(accept=True)[0] == 0
    assert audit(accept=False) == (0, f"Salt {NEXT} has 0 unreviewed definitions.\n")
    assert "refuse_bombs" not in (tmp_path / "record").read_text()


@pytest.mark.parametrize("wanted", ["", "latest", "3008.", "../3008.7"])
def test_an_invalid_release_name_is_refused(tmp_path, wanted):
    with pytest.raises(salt_releases.FetchError, match="neither a release"):
        salt_releases.fetch(wanted, tmp_path)


def test_the_sweep_covers_every_variant():
    record = audit_salt.Record(Path(_review.RECORD))
    chosen = set(sweep.covering(record))
    assert all(chosen & releases for releases in record.variants())
    assert len(chosen) < len(record.releases)
