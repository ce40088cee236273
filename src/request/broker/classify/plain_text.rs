//! Random access to the plain text of a large ciphertext, without holding either in memory.

use std::ops::Range;

use super::keys::{Cipher, Framing};
use super::scan::{Error, Source, yield_now};

/// The most bytes that are added to the signature check in one step.
pub const VERIFY_STEP: usize = 256 << 10;
/// The block size of AES.
pub const BLOCK: usize = 16;

/// Decrypts any range of a verified ciphertext on demand. The padding is not removed.
pub struct PlainText<'a, S> {
    request: &'a mut S,
    /// Where the IV and the blocks are in `request`.
    signed: Range<usize>,
    iv_len: usize,
    cipher: Box<dyn Cipher>,
}

impl<'a, S: Source> PlainText<'a, S> {
    /// Verifies the signature. Nothing is decrypted before that, so a forger learns nothing about
    /// any plain text.
    pub async fn verify(
        request: &'a mut S,
        ciphertext: Range<usize>,
        mut cipher: Box<dyn Cipher>,
    ) -> Result<Self, Error> {
        let Framing {
            iv_len,
            signature_len,
        } = cipher.framing().ok_or(Error::Unreadable)?;
        let signed = ciphertext.start..ciphertext.end - signature_len;
        for start in signed.clone().step_by(VERIFY_STEP) {
            if start > signed.start {
                yield_now().await;
            }
            let piece = request
                .read(start..signed.end.min(start + VERIFY_STEP))
                .await?;
            cipher.update(&piece);
        }
        let signature = request.read(signed.end..ciphertext.end).await?;
        if !cipher.verify(&signature) {
            return Err(Error::Unreadable);
        }
        Ok(Self {
            request,
            signed,
            iv_len,
            cipher,
        })
    }
}

impl<S: Source> Source for PlainText<'_, S> {
    fn len(&self) -> usize {
        self.signed.len() - self.iv_len
    }

    async fn read(&mut self, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let skipped = range.start % BLOCK;
        let first = self.signed.start + range.start - skipped;
        let end = self.signed.start + self.iv_len + range.end.next_multiple_of(BLOCK);
        let blocks = self.request.read(first..end.min(self.signed.end)).await?;
        let plain_text = self.cipher.decrypt_blocks(range.start / BLOCK, &blocks);
        let plain_text = plain_text.unwrap_or_default();
        let wanted = plain_text.get(skipped..skipped + range.len());
        wanted.map(<[u8]>::to_vec).ok_or(Error::Unreadable)
    }
}
