"""The gitfs role: our replacement for Salt's ``GitFS``, which the file server's backend calls."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import salt.utils.event
import salt.utils.gzip_util
import salt.utils.stringutils

from saltext.hotpath import config
from saltext.hotpath._core import compat
from saltext.hotpath._git import Declared, scope
from saltext.hotpath._git.changes import ANY_SALTENV, LinkReach, View
from saltext.hotpath._git.options import GITFS_KEYS, Options, normalize_path
from saltext.hotpath._git.remote import Remote, fetch_history, run_updates, update
from saltext.hotpath._git.role import GitRole, remove_other_caches
from saltext.hotpath._native import FetchReason, GitRemote, GitSaltenv

Load = dict[str, Any]
Lists = tuple[list[str], list[str], dict[str, str]]

#: How many seconds a scheduled update holds back its event of a change while other remotes fetch.
_EVENT_DELAY = 2
#: A length that exceeds every blob's, to read a whole one.
_WHOLE_BLOB = 1 << 62


class Layer(NamedTuple):
    """One remote's share of a saltenv. ``src/git/read/saltenv.rs`` overlays these."""

    remote: GitRemote
    always_listed: bool
    #: The branch or tag whose presence lists the saltenv.
    listed_with: str | None
    base_is_head: bool
    ref_types: list[str]
    reference: str | None
    fallback: str | None
    root: str
    mountpoint: str
    links_may_leave_root: bool
    lists_linked_folders: bool


class FileRemote(Remote):
    def __init__(self, opts: config.Opts, options: Options, cache: str | None = None) -> None:
        super().__init__(opts, options, cache)
        self.update_interval = options.update_interval()
        self._whitelist = options.words("saltenv_whitelist")
        self._blacklist = options.words("saltenv_blacklist")
        self._maps_by_name = not options.flag("disable_saltenv_mapping")
        self._lists_linked_folders = config.GIT_LIST_LINKED_DIRS.read(opts)
        own, shared = options.saltenvs()
        self.base = own.get("base", {}).get("ref", self.base)
        self._saltenvs = {
            name: {**shared.get(name, {}), **own.get(name, {})} for name in {*shared, *own}
        }
        #: The ref of each saltenv that the config maps to one.
        self.mapped = {
            name: settings["ref"] for name, settings in self._saltenvs.items() if "ref" in settings
        }

    def layer(self, saltenv: str) -> Layer | None:
        """Return this remote's share of `saltenv`, or None if the saltenv is excluded."""
        # Minions use a saltenv as a path in their cache, and a fallback would serve any name.
        is_path = saltenv.startswith("/") or ".." in saltenv.split("/") or "\0" in saltenv
        if is_path or not self.env_is_exposed(saltenv):
            return None
        by_name = saltenv if self._maps_by_name else None
        listed_with = self.base if saltenv == "base" else by_name
        # A ref that is mapped to another saltenv is not also listed under its own name.
        if listed_with in self.mapped.values() or (saltenv != "base" and saltenv == self.base):
            listed_with = None
        is_pinned = saltenv == "base" and salt.utils.stringutils.is_hex(self.base)
        return Layer(
            remote=self.native,
            always_listed=is_pinned or saltenv in self.mapped,
            listed_with=listed_with,
            base_is_head=self.base == "HEAD",
            ref_types=self.ref_types,
            reference=self.ref(saltenv),
            fallback=self.fallback,
            root=self.root(saltenv),
            mountpoint=self.mountpoint(saltenv),
            links_may_leave_root=compat.gitfs_links_may_leave_root(),
            lists_linked_folders=self._lists_linked_folders,
        )

    def views(self) -> list[View]:
        def view(saltenv: str, ref: str | None) -> View:
            place = (self.root(saltenv), self.mountpoint(saltenv))
            reach: LinkReach = "any_file" if compat.gitfs_links_may_leave_root() else "root"
            return View(saltenv, ref, self.fallback, self.ref_types, *place, reach)

        named = list(dict.fromkeys(["base", *sorted(self._saltenvs)]))
        views = [
            view(name, ref)
            for name in named
            if self.env_is_exposed(name) and (ref := self.ref(name))
        ]
        if shared_ref := self.all_saltenvs or (self._maps_by_name and self.fallback):
            views.append(view(ANY_SALTENV, shared_ref))
        if self._maps_by_name and not self.all_saltenvs:
            by_name = view(ANY_SALTENV, None)._replace(
                saltenv=None,
                excluded=[*named, self.base, *sorted(self.mapped.values())],
                whitelist=self._whitelist,
                blacklist=self._blacklist,
            )
            views.append(by_name)
        return views

    def _path(self, option: str, saltenv: str) -> str:
        return normalize_path(
            self._saltenvs.get(saltenv, {}).get(option, self.options.text(option))
        )

    def env_is_exposed(self, tgt_env: str) -> bool:
        is_allowed = salt.utils.stringutils.check_whitelist_blacklist
        return bool(is_allowed(tgt_env, whitelist=self._whitelist, blacklist=self._blacklist))

    def ref(self, tgt_env: str = "base") -> str | None:
        by_name = tgt_env if self._maps_by_name else None
        mapped = self.base if tgt_env == "base" else self.mapped.get(tgt_env) or by_name
        return self.all_saltenvs or mapped

    def _own_saltenv(self, saltenv: str) -> GitSaltenv:
        """Return the saltenv as it would be if this were the only remote."""
        layer = self.layer(saltenv)
        return GitSaltenv(saltenv, [layer] if layer else [])

    def _saltenv_with_history(self, name: str) -> GitSaltenv:
        saltenv = self._own_saltenv(name)
        if saltenv.too_shallow_caches():
            fetch_history(self.opts, [self], name)
        return saltenv

    def envs(self, known: Collection[str] = ()) -> set[str]:
        """Return the saltenvs of this remote, except for those that are `known` already."""
        names = {"base", *self.mapped, *self.native.ref_names(self.ref_types)}
        return {name for name in names if name not in known and self._own_saltenv(name).exists()}

    def file_list(self, tgt_env: str) -> tuple[set[str], dict[str, str]]:
        files, _, links = self._saltenv_with_history(tgt_env).lists()
        return set(files), links

    def dir_list(self, tgt_env: str) -> set[str]:
        return set(self._saltenv_with_history(tgt_env).lists()[1])

    def find_file(self, path: str, tgt_env: str) -> tuple[str, str, int] | tuple[None, None, None]:
        """Return what `write_file` takes, the blob's id and its mode. `path` includes the root."""
        self._saltenv_with_history(tgt_env)
        layer = self.layer(tgt_env)
        root = layer.root if layer and path.startswith(f"{layer.root}/") else ""
        layers = [layer._replace(root=root, mountpoint=root)] if layer else []
        if (found := GitSaltenv(tgt_env, layers).find(path)) is None:
            return None, None, None
        blob = os.path.basename(found[0])
        return blob, blob, found[1]

    def write_file(self, blob: str, dest: str) -> None:
        Path(dest).write_bytes(self.native.chunk(blob, 0, _WHOLE_BLOB))


class GitFS(GitRole[FileRemote]):
    role = "gitfs"
    remote_class = FileRemote

    def init_remotes(
        self, remotes: Iterable[object], *args: Iterable[str], **kwargs: Iterable[str]
    ) -> None:
        super().init_remotes(remotes, *args, **kwargs)
        self._by_folder = {remote.native.folder: remote for remote in self.remotes}
        # Minions choose the saltenvs, so these caches are bounded. The revisions in their keys make
        # them miss after an update.
        self._saltenv = functools.lru_cache(256)(self._new_saltenv)
        self._lists_at = functools.lru_cache(8)(self._new_lists)
        self._envs_at = functools.lru_cache(1)(self._new_envs)
        if self.opts.get("__role") == "minion":
            self._fetch_empty_caches()

    def _fetch_empty_caches(self) -> None:
        """Fetch the remotes that have no cache yet."""
        empty = [remote for remote in self.remotes if remote.native.revision() is None]
        update(self.opts, empty, FetchReason.EMPTY_CACHE)

    def _new_saltenv(self, name: str) -> GitSaltenv:
        layers = (remote.layer(name) for remote in self.remotes)
        return GitSaltenv(name, [layer for layer in layers if layer])

    def _saltenv_with_history(self, name: str) -> GitSaltenv:
        saltenv = self._saltenv(name)
        if folders := saltenv.too_shallow_caches():
            remotes = [self._by_folder[folder] for folder in folders]
            # The next update will find nothing new, so the change must be announced here.
            if fetch_history(self.opts, remotes, name):
                self._fire_event(changed=True)
        return saltenv

    def _revisions(self) -> tuple[int | None, ...]:
        return tuple(remote.native.revision() for remote in self.remotes)

    def envs(self, ignore_cache: bool = False) -> list[str]:
        return list(self._envs_at(self._revisions()))

    def _new_envs(self, _revisions: object) -> list[str]:
        found: set[str] = set()
        for remote in self.remotes:
            found |= remote.envs(found)
        return sorted(found)

    def _lists(self, load: Load) -> Lists:
        name = str(load["saltenv"])
        try:
            saltenv = self._saltenv_with_history(name)
        except UnicodeError:
            return [], [], {}
        return self._lists_at(saltenv, self._revisions())

    def _new_lists(self, saltenv: GitSaltenv, _revisions: object) -> Lists:
        lists = saltenv.lists()
        for remote in self.remotes:
            remote.log_warnings()
        return lists

    def file_list(self, load: Load) -> list[str]:
        return list(self._lists(load)[0])

    def dir_list(self, load: Load) -> list[str]:
        return list(self._lists(load)[1])

    def file_list_emptydirs(self, load: Load) -> list[str]:
        return []

    def symlink_list(self, load: Load) -> dict[str, str]:
        prefix = load.get("prefix", "").strip("/")
        return {
            path: target for path, target in self._lists(load)[2].items() if path.startswith(prefix)
        }

    def find_file(self, path: str, tgt_env: str = "base", **_: object) -> dict[str, Any]:
        try:
            found = self._saltenv_with_history(str(tgt_env)).find(path)
        except UnicodeError:
            found = None
        if found is None:
            return {"path": "", "rel": ""}
        unpacked, mode = found
        self._blob(unpacked)[0].log_warnings()
        return {"path": unpacked, "rel": path, "stat": [mode]}

    def _blob(self, unpacked: str) -> tuple[Remote, str]:
        """Return the remote and the blob id of a path that `find_file` has returned."""
        folder, _, blob = unpacked.rsplit(os.sep, 2)
        return self._by_folder[folder], blob

    def file_hash(self, load: Load, fnd: dict[str, Any]) -> Any:
        if not ("path" in load and "saltenv" in load and fnd["path"]):
            return "", None
        remote, blob = self._blob(fnd["path"])
        algorithm: str = self.opts["hash_type"]
        digest = remote.native.digest(blob, algorithm)
        if digest is None:
            digest = hashlib.new(algorithm, remote.native.chunk(blob, 0, _WHOLE_BLOB)).hexdigest()
        return {"hash_type": algorithm, "hsum": digest}

    def serve_file(self, load: Load, fnd: dict[str, Any]) -> dict[str, Any]:
        if not ("path" in load and "loc" in load and "saltenv" in load and fnd["path"]):
            return {"data": "", "dest": ""}
        remote, blob = self._blob(fnd["path"])
        data = remote.native.chunk(blob, load["loc"], self.opts["file_buffer_size"])
        if data and (level := load.get("gzip")):
            packed = salt.utils.gzip_util.compress(data, level)
            return {"data": packed, "dest": fnd["rel"], "gzip": level}
        return {"data": _decode_if_text(data), "dest": fnd["rel"]}

    def update_intervals(self) -> dict[tuple[str, str | None], int]:
        # Remotes that differ only in a secret have the same id. The shortest interval wins.
        remotes = sorted(self.remotes, key=lambda remote: remote.update_interval, reverse=True)
        return {(remote.id, remote.name): remote.update_interval for remote in remotes}

    def clear_old_remotes(self) -> bool:
        return remove_other_caches(self.cache, self.role, self.remotes)

    def update(self, remotes: Any = None) -> None:
        reason = _update_reason()
        if reason == FetchReason.OPPORTUNISTIC and scope.is_compiling.get():
            self._fetch_empty_caches()
            return
        changed, has_fired = self.clear_old_remotes(), False
        deadline = time.monotonic() + _EVENT_DELAY
        for ended in run_updates(self.opts, [(remote, reason) for remote in self._select(remotes)]):
            changed = changed or any(ended.values())
            if reason == FetchReason.SCHEDULED and changed and time.monotonic() > deadline:
                self._fire_event(changed)
                changed, has_fired = False, True
                deadline = time.monotonic() + _EVENT_DELAY
        if changed or not has_fired:
            self._fire_event(changed)

    def _fire_event(self, changed: bool) -> None:
        opts = self.opts
        if opts.get("fileserver_events"):
            data = {"changed": changed, "backend": "gitfs"}
            with salt.utils.event.get_event(
                "master", opts["sock_dir"], opts=opts, listen=False
            ) as bus:
                bus.fire_event(data, "salt/fileserver/gitfs/update")


def _update_reason() -> FetchReason:
    if scope.is_opening_file_client.get():
        return FetchReason.OPPORTUNISTIC
    return FetchReason.SCHEDULED if scope.is_scheduled.get() else FetchReason.EXPLICIT


def _decode_if_text(data: bytes) -> str | bytes:
    """Decode text, as stock does. A chunk that splits a character has to stay bytes."""
    try:
        return data.decode() if data and b"\0" not in data else data
    except UnicodeDecodeError:
        return data


class _Instances:
    """Caches ``GitFS`` objects by settings, since Salt constructs one for each pillar compile."""

    _MAX_SIZE = 4

    def __init__(self) -> None:
        self._by_settings: dict[str, GitFS] = {}

    def get(
        self, opts: config.Opts, entries: Any, cache_root: str | None, declared: Declared
    ) -> GitFS:
        keys = (*GITFS_KEYS, *(f"gitfs_{name}" for name in declared.per_remote_overrides))
        settings = repr((entries, cache_root, declared, [opts.get(key) for key in keys]))
        gitfs = self._by_settings.get(settings)
        if gitfs is None:
            gitfs = GitFS(dict(opts), entries, cache_root, declared)
            kept = list(self._by_settings.items())[1 - self._MAX_SIZE :]
            self._by_settings = dict([*kept, (settings, gitfs)])
        return gitfs


instances = _Instances()
