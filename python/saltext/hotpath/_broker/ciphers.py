"""Incremental verification and decryption of Salt's ciphertexts, for large requests.

Salt's own functions take only a whole ciphertext. These classes implement the Rust trait
``Cipher``.
"""

from __future__ import annotations

import hmac
from typing import Any

import salt.crypt


class CbcCipher:
    """AES-CBC with an HMAC, which is Salt's default."""

    #: The lengths of the initialization vector (IV), and of the signature at the end.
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
        """Decrypt any run of blocks. The first block serves as the IV, and is not returned."""
        # In CBC, a block's plain text depends only on that block and the one before it. So we
        # append the ciphertext of an empty message, which decrypts to one block of noise and the
        # padding that Salt expects.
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
        self._verifier: Any = None

    def update(self, piece: bytes) -> None:
        if self._verifier is None:
            self._nonce, piece = piece[: self.framing[0]], piece[self.framing[0] :]
            mode = salt.crypt.modes.GCM(self._nonce)
            self._verifier = salt.crypt.Cipher(self._aes, mode).decryptor()
        self._verifier.update(piece)

    def verify(self, signature: bytes) -> bool:
        try:
            self._verifier.finalize_with_tag(signature)
        except Exception:
            return False
        return True

    def decrypt_blocks(self, number: int, blocks: bytes) -> bytes | None:
        """Decrypt from block `number` on. `blocks` starts one nonce's length before that block."""
        # GCM encrypts in counter mode, and the first block's counter is 2.
        mode = salt.crypt.modes.CTR(self._nonce + (number + 2).to_bytes(4, "big"))
        decryptor = salt.crypt.Cipher(self._aes, mode).decryptor()
        return bytes(decryptor.update(blocks[self.framing[0] :]))


def for_crypticle(crypticle: Any, has_session_key: bool) -> CbcCipher | GcmCipher:
    """Return an incremental cipher with the key and the algorithm of Salt's `crypticle`."""
    is_gcm = "gcm" in getattr(crypticle, "symmetric_algorithm", "")
    return (GcmCipher if is_gcm else CbcCipher)(crypticle, has_session_key)
