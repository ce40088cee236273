"""Salt's pillar compiler in the test's own process, with the part on and off."""

import copy

import salt.pillar

from saltext.hotpath._pillar import cache
from tests.support import pillar_site
from tests.support.git_provider import master_opts


class Compiler:
    """Compiles the pillar in `root` as a master's worker does."""

    def __init__(self, folder, files=None, **opts):
        self.root, self.modules = folder / "pillar", folder / "extmods"
        self.root.mkdir(parents=True)
        self.opts = master_opts(
            folder,
            **{
                "pillar_roots": {"base": [str(self.root)]},
                "pillar_safe_render_error": False,
                **opts,
            },
        )
        self.write(files or {})

    def write(self, files):
        pillar_site.write(self.root, files)

    def ours(self, minion="web0", **arguments):
        return self._compile(["pillar"], minion, **arguments)

    def stock(self, minion="web0", **arguments):
        return self._compile(False, minion, **arguments)

    def both(self, minion="web0", **arguments):
        """Return the pillar, which must be stock's, down to its types and the order of its keys."""
        ours = self.ours(minion, **arguments)
        assert repr(ours) == repr(self.stock(minion, **arguments))
        return ours

    def _compile(self, hotpath, minion, **arguments):
        opts = {**copy.deepcopy(self.opts), "hotpath": hotpath}
        grains = pillar_site.grains(minion, int(minion[-1]))
        compiler = salt.pillar.get_pillar(opts, grains, minion, **copy.deepcopy(arguments))
        return compiler.compile_pillar()


def one_sls(text, **others):
    """Return the files of a pillar that gives every minion the SLS `text`."""
    return {"top.sls": "base: {'*': [data]}\n", "data.sls": text, **others}


def counter(name, key="hits"):
    return cache.statistics().get(name, {}).get(key, 0)
