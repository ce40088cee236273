"""A minion parses its private key once, and notices a new one."""

import pytest

from tests.support.daemons import Minion, _write_keys
from tests.support.requests import run_script

SCRIPT = """
    import json, os, shutil, sys
    import salt.config, salt.crypt
    import saltext.hotpath

    opts = {**salt.config.minion_config(sys.argv[1]), "master_uri": "tcp://127.0.0.1:1"}

    def key():
        auth = salt.crypt.SAuth(opts)
        salt.crypt.SAuth.instances.clear()
        found = auth.get_keys()
        return getattr(found, "key", found)

    first, second = key(), key()
    path = os.path.join(opts["pki_dir"], "minion.pem")
    before = os.stat(path)
    shutil.copyfile(sys.argv[2], path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    print(json.dumps({
        "has_cache": not hasattr(getattr(salt.crypt, "PrivateKey", None), "from_str"),
        "is_reused": first is second,
        "is_stale": key() is first,
    }))
"""


@pytest.mark.parametrize("is_on", [False, True])
def test_the_key_is_parsed_once_for_each_content(scratch, is_on):
    minion = Minion(scratch / "minion", hotpath=["request_client"] if is_on else False)
    (scratch / "minion/pki").mkdir()
    for name in ("minion", "next"):
        _write_keys(str(scratch / "minion/pki"), name, 2048)
    (scratch / "minion/pki/minion.pem").chmod(0o600)
    found = run_script(SCRIPT, str(minion.conf / "minion"), str(scratch / "minion/pki/next.pem"))
    # The cache of Salts before 3008 goes by the file's time, which the script keeps.
    assert found["is_reused"] == (is_on or found["has_cache"])
    assert found["is_stale"] == found["has_cache"]
