"""Checks whether Salt's own git providers would accept the configured remotes."""

from __future__ import annotations

import contextlib
import copy
import importlib
import logging
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from saltext.hotpath import _git, config
from saltext.hotpath._core import redact
from saltext.hotpath._git import configured, remote_settings, selection, signers, transports
from saltext.hotpath._monitoring.finding import Finding
from saltext.hotpath._monitoring.rollback.finding import differs, refuses

#: Where Salt lists the valid options of each role's remotes: the module that has the lists, and,
#: from 3008.7 on, the prefix of their names in ``salt.utils.gitfs``.
_OPTION_LISTS = {
    "gitfs": ("salt.fileserver.gitfs", "GITFS_"),
    "git_pillar": ("salt.pillar.git_pillar", "PILLAR_"),
    "winrepo": ("salt.runners.winrepo", "WINREPO_"),
}
_SWITCHES = ("ssl_verify", "insecure_auth", "disable_saltenv_mapping")
_SECRETS = ("password", "passphrase", "privkey")


def findings(opts: config.Opts) -> Iterator[Finding]:
    for role in _git.ROLES:
        if _git.is_named(role, opts):
            yield refuses(
                f"{role}_provider is hotpath, which stock Salt lacks. The master would not start.",
                f"Take {role}_provider out of the config.",
            )
    roles = configured.in_use(opts)
    for role in roles:
        yield from _check_role(_StockRole(role, opts), opts)
        if signed := signers.requiring(role, opts):
            yield differs(
                f"Stock Salt ignores signers, so it would serve unsigned commits of these {role} "
                f"remotes: {', '.join(signed)}.",
                "Have the git server require signatures. Then take the signers out of the config: "
                "while this package is installed, stock may not serve a remote that has any.",
            )
    if roles and config.GIT_SUBMODULES.judge(opts)[0]:
        yield differs(
            "hotpath_git_submodules is on, and stock Salt serves no submodules.",
            "Add each submodule as a remote with a mountpoint.",
        )


def _check_role(stock: _StockRole, opts: config.Opts) -> Iterator[Finding]:
    role = stock.role
    if error := stock.error_for([]):
        yield refuses(
            f"Stock Salt cannot serve {role}: {error}",
            "Install pygit2 with salt-pip. GitPython will do if no credentials are in the config.",
        )
        return
    for entry in configured.entries(role, opts):
        if error := stock.error_for([entry]):
            yield refuses(
                f"Stock's {stock.provider} refuses the {role} remote {_shown(entry)}: {error}",
                "Change the remote, or if its credentials are the cause, install pygit2.",
            )
    for key in ("proxy", "ref_types"):
        if key not in stock.option_names["per_remote_overrides"] and opts.get(f"{role}_{key}"):
            yield differs(f"This Salt ignores {role}_{key}.", "Check that the site can do without.")
    if selection.serves(role, opts):
        for written, own in configured.remotes(role, opts):
            yield from _check_served_remote(stock, opts, written, own)


def _check_served_remote(
    stock: _StockRole, opts: config.Opts, written: str, own: Mapping[str, Any]
) -> Iterator[Finding]:
    """Find the options that our provider accepts, and that stock would treat differently."""

    def option(key: str) -> Any:
        return own.get(key, opts.get(f"{stock.role}_{key}"))

    remote = f"The {stock.role} remote {_shown(written)}"
    *first, url = written.split(None, 1) or [""]
    ref = str(option("base") if stock.role == "gitfs" else first[0] if first else option("branch"))
    if ref == "HEAD" or (stock.role != "gitfs" and re.fullmatch("[0-9a-fA-F]{7,40}", ref)):
        message = (
            f"{remote} follows {ref}, which stock Salt may look for only as a branch or a tag."
        )
        yield differs(message, "Name a branch or a tag.")
    if str(option("root")).startswith("/"):
        message = f"{remote} has a root that starts with a slash, which stock Salt does not ignore."
        yield differs(message, "Take the slash out.")
    for key in _SWITCHES:
        if option(key) and config.as_bool(option(key)) is False:
            message = f"{remote} has {key}: {option(key)!r}, which stock Salt takes for true."
            yield differs(message, "Write False, without quotes.")
    if stock.provider == "gitcli" and str(option("depth")) not in ("0", "None"):
        message = f"{remote} would be fetched by gitcli, whose depth hides older commits."
        yield differs(message, "Set depth to 0, or install pygit2 or GitPython.")
    is_ssh = "ssh" in url.partition("://")[0] if "://" in url else not url.startswith("/")
    runs_git = _transport(stock.role, opts, written, own) == "git"
    if runs_git and stock.provider == "pygit2":
        yield differs(
            f"{remote} is fetched by the git command. Stock's pygit2 reads no ~/.ssh/config, "
            "and uses no credential helper.",
            f"Put its credentials into Salt's config, or set {stock.role}_provider: gitpython.",
        )
    if is_ssh and not runs_git:
        yield differs(
            f"{remote} uses SSH. Stock Salt knows no host from hotpath's known_hosts files.",
            "Check that the host's key is in ~/.ssh/known_hosts of Salt's user.",
        )


def _transport(role: str, opts: config.Opts, written: str, own: Mapping[str, Any]) -> str:
    branch, url = configured.split_branch(role, opts, written.strip())
    target = remote_settings.target_of(role, str(own.get("name") or "") or None, branch, url)
    return transports.resolve(remote_settings.of(target, opts).get("transport"), role, opts)


def _shown(entry: object) -> str:
    return redact.remote(_written(entry))


def _written(entry: object) -> str:
    return str(next(iter(entry), "") if isinstance(entry, Mapping) else entry)


class _StockRole:
    """Runs stock's set-up of a role's remotes in a temporary folder, without fetching."""

    def __init__(self, role: str, opts: config.Opts) -> None:
        import salt.utils.gitfs as gitfs

        self.role = role
        self.provider: str | None = None
        self._gitfs = gitfs
        # Pose as a master: on a minion, Salt would fetch each new remote at once.
        self._opts = {**opts, "hotpath": None, "__role": "master"}
        self._opts.update(dict.fromkeys([config.GIT_SIGNERS.key, config.GIT_REMOTES.key]))
        self._opts.pop(f"verified_{role}_provider", None)
        if _git.is_named(role, opts):
            self._opts[f"{role}_provider"] = None
        module, prefix = _OPTION_LISTS[role]
        if not hasattr(gitfs, f"{prefix}PER_REMOTE_OVERRIDES"):
            gitfs, prefix = importlib.import_module(module), ""
        names = ("per_remote_overrides", "per_remote_only", "global_only")
        self.option_names = {name: getattr(gitfs, prefix + name.upper(), ()) for name in names}

    def error_for(self, entries: list[Any]) -> str | None:
        """Return why stock would not serve these remotes, redacted, or None if it would."""
        trial_class = type("Trial", (self._gitfs.GitBase,), {"role": self.role})
        with tempfile.TemporaryDirectory() as folder, _capturing_logs(self._gitfs.log) as messages:
            try:
                opts = {**self._opts, "cachedir": folder}
                trial = trial_class(opts, copy.deepcopy(entries), **self.option_names)
                self.provider = trial.provider
                if len(trial.remotes) == len(entries):
                    return None
            except Exception as error:
                messages = messages or [str(error)]
        return self._without_secrets(" ".join(messages) or "It skips the remote.", entries)

    def _without_secrets(self, text: str, entries: list[Any]) -> str:
        own = [options for _, options in configured.remotes(self.role, self._opts)]
        secrets = [options.get(key) for options in own for key in _SECRETS]
        secrets += [self._opts.get(f"{self.role}_{key}") for key in _SECRETS]
        text = redact.text(
            text, map(_written, entries), [str(secret) for secret in secrets if secret]
        )
        return " ".join(text.split())


@contextlib.contextmanager
def _capturing_logs(logger: logging.Logger) -> Iterator[list[str]]:
    """Collect this thread's warnings instead of logging them. Salt's exception omits the cause."""
    messages: list[str] = []
    thread = threading.get_ident()

    def capture(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread:
            return True
        if record.levelno >= logging.WARNING:
            messages.append(record.getMessage())
        return False

    logger.addFilter(capture)
    try:
        yield messages
    finally:
        logger.removeFilter(capture)
