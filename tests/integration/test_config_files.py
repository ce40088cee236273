"""A real Salt program reads a config file that was saved on Windows, with a BOM and CRLF."""

import codecs

from tests.support.daemons import Minion


def test_the_config_takes_effect_and_each_mistake_is_logged_once(scratch):
    minion = Minion(scratch / "minion")
    lines = ['hotpath: "true"', "hotpath_inotify_backlog: lots", "hotpath_git_timout: 5"]
    (minion.conf / "minion.d").mkdir()
    content = codecs.BOM_UTF8 + "\r\n".join(lines).encode()
    (minion.conf / "minion.d" / "hotpath.conf").write_bytes(content)

    assert minion.call("hotpath.status")["parts"]["beacons"]["state"] == "on"
    assert minion.log().count("hotpath_inotify_backlog is 'lots'") == 1
    assert minion.log().count("The closest is hotpath_git_timeout") == 1
