"""Checks and decrypts one ciphertext in pieces. Salt's own functions take only whole ones."""

from __future__ import annotations

import hmac
from typing import Any

import salt.crypt


class CbcCipher:
    """AES-CBC with an HMAC, which is Salt's default."""

    #: The lengths of the initial vector, and of the signature at the end.
    framing = 16, 32

    def __init__(self, crypticle: Any, has_session_key: bool) -> None:
        self.has_session_key = has_session_key
        self._crypticle = crypticle
        _, self._signing_key = crypticle.keys
        self._digest = hmac.new(self._signing_key, digestmod="sha256")

    def update(self, piece: bytes) -> None:
        self._digest.update(piece)

    def verify(self, signature: bytes) -> bool:
        return hmac.compare_digest(self._digest.digest(), signature)

    def decrypt_blocks(self, _number: int, blocks: bytes) -> bytes | None:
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


class GcmCipher:
    """AES-GCM, through the ``cryptography`` classes that Salt has imported."""

    #: The lengths of the nonce and of the tag.
    framing = 12, 16

    def __init__(self, crypticle: Any, has_session_key: bool) -> None:
        self.has_session_key = has_session_key
        self._aes = salt.crypt.algorithms.AES(crypticle.keys[0])
        self._nonce = b""
        self._check: Any = None

    def update(self, piece: bytes) -> None:
        if self._check is None:
            self._nonce, piece = piece[: self.framing[0]], piece[self.framing[0] :]
            mode = salt.crypt.modes.GCM(self._nonce)
            self._check = salt.crypt.Cipher(self._aes, mode).decryptor()
        self._check.update(piece)

    def verify(self, signature: bytes) -> bool:
        try:
            self._check.finalize_with_tag(signature)
        except Exception:
            return False
        return True

    def decrypt_blocks(self, number: int, blocks: bytes) -> bytes | None:
        """Decrypt from the block of that `number` on. `blocks` starts a nonce's length earlier."""
        # GCM encrypts in counter mode, and gives the first block the count 2.
        mode = salt.crypt.modes.CTR(self._nonce + (number + 2).to_bytes(4, "big"))
        decryptor = salt.crypt.Cipher(self._aes, mode).decryptor()
        return bytes(decryptor.update(blocks[self.framing[0] :]))


def of(crypticle: Any, has_session_key: bool) -> CbcCipher | GcmCipher:
    is_gcm = "gcm" in getattr(crypticle, "symmetric_algorithm", "")
    return (GcmCipher if is_gcm else CbcCipher)(crypticle, has_session_key)
