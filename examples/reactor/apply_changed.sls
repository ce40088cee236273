#!py
"""Applies the states that a push has changed, and refreshes pillar when that has changed.

This is a reaction to salt/hotpath/git/updated: see docs/git-updated-event.md.

Whoever can push chooses the names of paths and refs. So they are only compared here, and every
value in a job comes from the settings below.
"""

#: Changes in other environments are ignored.
SALTENV = "base"
#: Each state, and the minions that get it, as a compound target.
TARGETS = {
    "nginx": "web*",
    "postgres": "db*",
}


def run():
    event = data  # Salt's reactor sets this name.
    refs = [ref for ref in event["refs"] if ref["saltenv"] == SALTENV]
    # A truncated event may lack our environment's ref, or some of its paths.
    is_unknown = any(ref["truncated"] for ref in refs) if refs else event["truncated"]
    paths = [path for ref in refs for path in ref["paths"]]

    if event["role"] == "git_pillar" and (paths or is_unknown):
        return {"refresh_pillar": {"local.saltutil.refresh_pillar": [{"tgt": "*"}]}}
    if event["role"] != "gitfs":
        return {}
    return {
        f"apply_{state}": apply(state, target)
        for state, target in TARGETS.items()
        if is_unknown or any(belongs_to(state, path) for path in paths)
    }


def belongs_to(state, path):
    """The state a.b is the file a/b.sls, and all that is in the folder a/b."""
    folder = state.replace(".", "/")
    return path == f"{folder}.sls" or path.startswith(f"{folder}/")


def apply(state, target):
    # With queue, a run waits for the one that an earlier push has started.
    arguments = [{"mods": state}, {"saltenv": SALTENV}, {"queue": True}]
    return {"local.state.apply": [{"tgt": target}, {"tgt_type": "compound"}, {"args": arguments}]}
