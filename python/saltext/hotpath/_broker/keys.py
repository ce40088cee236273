"""The broker's read-only access to the master's keys. Decryption is by Salt's own code."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any

import salt.crypt
import salt.master

from saltext.hotpath._broker import ciphers
from saltext.hotpath._broker.read_failures import ReadFailures
from saltext.hotpath._core import compat
from saltext.hotpath.config import Opts

_MAX_CIPHERS = 20_000
#: Anyone can claim any minion id, and each id without a key leaves an error.
_MAX_KEY_ERRORS = 2_000


class Keys:
    """Implements the Rust trait ``Keys``. Nothing that a client sends makes it raise or log.

    In each method, `minion` is the id that a request claims. It is None if the request's protocol
    has only the shared key.
    """

    def __init__(self, opts: Opts) -> None:
        self.read_failures = ReadFailures()
        self._opts = opts
        in_cluster = opts.get("cluster_id")
        self._secret_name = "cluster_aes" if in_cluster else "aes"
        self._pki = opts.get("cluster_pki_dir" if in_cluster else "pki_dir") or ""
        self._accepted = os.path.join(self._pki, "minions")
        self._sessions = os.path.join(opts.get("cachedir") or "", "sessions")
        self._has_session_keys = compat.has_session_keys()
        self._derives_session_keys = bool(
            in_cluster
            and opts.get("cluster_isolated_filesystem")
            and compat.can_derive_session_keys()
        )
        #: For each minion, the cipher that last decrypted one of its requests.
        self._ciphers: dict[str | None, Any] = {}
        #: For each minion, the error from the last attempt to load its current key.
        self._key_errors: dict[str | None, str] = {}
        self._first_shared_key: bytes | None = None
        with contextlib.suppress(Exception):
            self._first_shared_key = self._shared_key()

    def decrypt(self, minion: str | None, ciphertext: bytes) -> bytes | None:
        """Decrypt with the key that worked last time, or else with the current one."""
        cipher = self._ciphers.get(minion)
        if (plain := _decrypt(cipher, ciphertext)) is None:
            cipher = self._current_crypticle(minion)
            if (plain := _decrypt(cipher, ciphertext)) is None:
                return None
            if len(self._ciphers) >= _MAX_CIPHERS:
                self._ciphers.clear()
            self._ciphers[minion] = cipher
        self.read_failures.forget(minion)
        return plain

    def cipher(self, minion: str | None) -> ciphers.CbcCipher | ciphers.GcmCipher | None:
        """Return an incremental cipher with the current key, or None if that cannot be loaded."""
        try:
            crypticle = self._current_crypticle(minion)
            return crypticle and ciphers.for_crypticle(crypticle, self._uses_session_key(minion))
        except Exception as error:
            self._note_key_error(minion, error)
            return None

    def note_read_failure(self, minion: str | None, was_decrypted: bool) -> str | None:
        """Record that a worker accepted a request that the broker could not read.

        Return the cause to log. Return None if a key rotation explains the failure, since a worker
        keeps an old key for a while.
        """
        if was_decrypted:
            cause = "its plain text has an unknown format"
        elif minion in self._key_errors:
            cause = f"its key cannot be loaded ({self._key_errors[minion]})"
        elif minion in self._ciphers or self._has_shared_key_rotated(minion):
            return None
        else:
            cause = f"it does not decrypt with {self._describe_key(minion)}"
        self.read_failures.add(minion, cause)
        return cause

    def epoch(self, minion: str, sent_at: int | None) -> int | None:
        """Return a fingerprint of the keys that a request depends on, for the reply cache.

        Return None if a worker might refuse the request, which must then share no reply.
        """
        now = time.time()
        try:
            ttl = self._opts.get("request_server_ttl", 0)
            if sent_at is not None and 0 < ttl < now - sent_at:
                return None
            files = [os.stat(_file_of(minion, self._accepted))]
            if self._derives_session_keys:
                files.append(os.stat(self._cluster_key_file))
            elif sent_at is not None:
                with contextlib.suppress(FileNotFoundError):
                    files.append(os.stat(_file_of(minion, self._sessions)))
                    if now - files[-1].st_mtime > self._opts["publish_session"]:
                        return None
            return hash((self._shared_key(), *((file.st_ino, file.st_mtime_ns) for file in files)))
        except Exception:
            return None

    def _current_crypticle(self, minion: str | None) -> Any:
        """Return Salt's cipher with the current key, or None."""
        try:
            if minion is not None and self._uses_session_key(minion):
                key = self._session_key(minion)
            else:
                key = self._shared_key()
            crypticle = salt.crypt.Crypticle(self._opts, key)
        except Exception as error:
            self._note_key_error(minion, error)
            return None
        self._key_errors.pop(minion, None)
        return crypticle

    def _note_key_error(self, minion: str | None, error: Exception) -> None:
        if len(self._key_errors) >= _MAX_KEY_ERRORS:
            del self._key_errors[next(iter(self._key_errors))]
        self._key_errors[minion] = f"{type(error).__name__}: {error}"

    def _uses_session_key(self, minion: str | None) -> bool:
        # A master that predates session keys uses the shared key, whatever a request claims.
        return minion is not None and self._has_session_keys

    def _has_shared_key_rotated(self, minion: str | None) -> bool:
        """Return whether the minion's key depends on the shared key, and that has rotated."""
        depends = self._derives_session_keys or not self._uses_session_key(minion)
        with contextlib.suppress(Exception):
            return depends and self._shared_key() != self._first_shared_key
        return False

    def _describe_key(self, minion: str | None) -> str:
        if not self._uses_session_key(minion):
            return "the master's shared key"
        if self._derives_session_keys:
            return f"the session key derived from {self._cluster_key_file}"
        return f"the session key in {self._sessions}"

    @property
    def _cluster_key_file(self) -> Path:
        return Path(self._pki, "cluster.pem")

    def _session_key(self, minion: str) -> bytes | str:
        if not self._derives_session_keys:
            return Path(_file_of(minion, self._sessions)).read_bytes()
        algorithm = self._opts.get("symmetric_algorithm", salt.crypt.AES192_CBC_HMAC_SHA256)
        key: str = salt.crypt.Crypticle.derive_session_key(
            self._cluster_key_file.read_bytes(),
            self._shared_key(),
            minion,
            symmetric_algorithm=algorithm,
        )
        return key

    def _shared_key(self) -> bytes:
        secret = salt.master.SMaster.secrets[self._secret_name]["secret"]
        # Bypass the secret's lock. If the broker were killed while holding it, every worker would
        # hang.
        return bytes(secret.get_obj().value)


def _decrypt(crypticle: Any, ciphertext: bytes) -> bytes | None:
    try:
        return crypticle and bytes(crypticle.decrypt(ciphertext))
    except Exception:
        return None


def _file_of(minion: str, folder: str) -> str:
    if "/" in minion:
        raise ValueError("a minion's id is not a path")
    return os.path.join(folder, minion)
