"""The doctor's checks of the remotes that may serve only signed commits."""

from __future__ import annotations

from collections.abc import Iterator

from saltext.hotpath import _git, config
from saltext.hotpath._git import configured, refusals, selection, signers, withheld
from saltext.hotpath._monitoring.finding import SERIOUS, Finding
from saltext.hotpath._monitoring.report import Status


def remotes(status: Status) -> Iterator[Finding]:
    for remote in status["remotes"]:
        subject, signatures = f"The {remote['role']} remote {remote['url']}", remote["signatures"]
        if signatures and signatures["refused"]:
            refused = [refusals.Refused(**one) for one in signatures["refused"]]
            yield Finding(
                SERIOUS,
                "signature_refused",
                f"{subject} has commits with no trusted signature: "
                f"{refusals.summary(refused, signatures['refused_total'])}.",
                "Find out who pushed them. Then push a signed commit, delete the ref, or add the "
                "signer's key to the signers file.",
            )
        elif signatures and not signatures["verified"] and remote["last_success"]:
            is_winrepo = remote["role"] == "winrepo"
            effect = "its checkout may be unsigned" if is_winrepo else "it serves nothing"
            yield Finding(
                SERIOUS,
                "signatures_unverified",
                f"{subject} has not been verified against its signers, so {effect}.",
                "Update it, as with winrepo.update_git_repos, and read the log if that fails.",
            )


def providers(opts: config.Opts, status: Status) -> Iterator[Finding]:
    """Find the remotes with signers whose role is served by stock."""
    # The daemon may have stood down for a cause that this process does not have.
    part = status["parts"][_git.PART]
    for role in configured.in_use(opts):
        remotes = signers.requiring(role, opts)
        if remotes and (part["state"] == "stood down" or not selection.serves(role, opts)):
            cause = part.get("reason") or withheld.why_stock_serves(role, opts)
            yield Finding(
                SERIOUS,
                "signers_unsupported",
                f"These {role} remotes have signers, which Salt's own providers cannot verify, so "
                f"they are not served: {', '.join(remotes)}. Those providers run since {cause}.",
                f"Set hotpath: true, name no other provider in {role}_provider, remove any other "
                "cause that the message names, and restart.",
            )
