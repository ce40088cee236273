"""Lends the broker the master's keys. It only reads them, and decrypts with Salt's own code."""

from __future__ import annotations

import contextlib
import hmac
import os
import time
from typing import Any

import salt.crypt
import salt.master

from saltext.hotpath.config import Opts

_MAX_CIPHERS = 20_000


class Cipher:
    """Checks and decrypts one ciphertext in pieces. Salt's own functions take only whole ones."""

    def __init__(self, crypticle: Any, has_session_key: bool) -> None:
        self.has_session_key = has_session_key
        self._crypticle = crypticle
        _, self._signing_key = crypticle.keys
        self._digest = hmac.new(self._signing_key, digestmod="sha256")

    def update(self, piece: bytes) -> None:
        self._digest.update(piece)

    def verify(self, signature: bytes) -> bool:
        return hmac.compare_digest(self._digest.digest(), signature)

    def decrypt_blocks(self, blocks: bytes) -> bytes | None:
        """Decrypt any run of blocks, of which the first serves as the initial vector."""
        # In CBC, a block's plain text depends only on it and the block before. So the ciphertext
        # of nothing, put at the end, adds one block of noise and the padding that Salt expects.
        try:
            size = self._crypticle.AES_BLOCK_SIZE
            signed = blocks + self._crypticle.encrypt(b"")[: 2 * size]
            signature = hmac.digest(self._signing_key, signed, "sha256")
            return bytes(self._crypticle.decrypt(signed + signature)[:-size])
        except Exception:
            return None


class Keys:
    """What `_native.run_broker` calls. Nothing that a client sends makes it raise or log."""

    def __init__(self, opts: Opts) -> None:
        self._opts = opts
        in_cluster = opts.get("cluster_id")
        self._secret = "cluster_aes" if in_cluster else "aes"
        self._accepted = os.path.join(
            opts.get("cluster_pki_dir" if in_cluster else "pki_dir") or "", "minions"
        )
        self._sessions = os.path.join(opts.get("cachedir") or "", "sessions")
        self._ciphers: dict[str | None, Any] = {}

    def decrypt(self, minion: str | None, ciphertext: bytes) -> bytes | None:
        """Decrypt with the key that worked last time, or else with the current one."""
        if minion in self._ciphers:
            try:
                return bytes(self._ciphers[minion].decrypt(ciphertext))
            except Exception:
                del self._ciphers[minion]
        try:
            cipher = salt.crypt.Crypticle(
                self._opts, self._session_key(minion) or self._shared_key()
            )
            plain = bytes(cipher.decrypt(ciphertext))
        except Exception:
            return None
        if len(self._ciphers) >= _MAX_CIPHERS:
            self._ciphers.clear()
        self._ciphers[minion] = cipher
        return plain

    def cipher(self, minion: str | None) -> Cipher | None:
        """Return a cipher with the current key."""
        try:
            session_key = self._session_key(minion)
            crypticle = salt.crypt.Crypticle(self._opts, session_key or self._shared_key())
            return Cipher(crypticle, has_session_key=session_key is not None)
        except Exception:
            return None

    def stamp(self, minion: str, sent_at: int | None) -> int | None:
        """Sum up the keys behind a request, or return None if a worker might refuse it."""
        now = time.time()
        try:
            ttl = self._opts.get("request_server_ttl", 0)
            if sent_at is not None and 0 < ttl < now - sent_at:
                return None
            files = [os.stat(_file_of(minion, self._accepted))]
            if sent_at is not None:
                with contextlib.suppress(FileNotFoundError):
                    files.append(os.stat(_file_of(minion, self._sessions)))
                    if now - files[-1].st_mtime > self._opts["publish_session"]:
                        return None
            return hash((self._shared_key(), *((file.st_ino, file.st_mtime_ns) for file in files)))
        except Exception:
            return None

    def _session_key(self, minion: str | None) -> bytes | None:
        if minion is not None:
            # A master from before session keys uses the shared key, whatever a request says.
            path = _file_of(minion, self._sessions)
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                return file.read()
        return None

    def _shared_key(self) -> bytes:
        secret = salt.master.SMaster.secrets[self._secret]["secret"]
        # Without its lock: were the broker killed while holding that, every worker would hang.
        return bytes(secret.get_obj().value)


def _file_of(minion: str, folder: str) -> str:
    if "/" in minion:
        raise ValueError("a minion's id is not a path")
    return os.path.join(folder, minion)
