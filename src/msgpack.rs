//! A zero-copy pull parser for msgpack, which the codec and the broker share.
//!
//! It never allocates, whatever lengths the input claims, and it accepts strings that are not
//! UTF-8. `docs/internals/codec.md` says why it is not a library.

use rmp::Marker;

/// A scalar, or the start of a container whose items follow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    Nil,
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    /// Salt sends arbitrary bytes, such as ciphertext, as a string, so this need not be UTF-8.
    Str(&'a [u8]),
    Bin(&'a [u8]),
    Ext(i8, &'a [u8]),
    Array(usize),
    Map(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the message ends before its last value does")]
    Truncated,
    #[error("the message holds a byte that msgpack never uses")]
    Reserved,
}

#[derive(Clone, Debug)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self(input)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[expect(clippy::inline_always, reason = "callers' matches fuse with this one")]
    #[inline(always)]
    pub fn token(&mut self) -> Result<Token<'a>, Error> {
        let [marker] = self.array()?;
        Ok(match Marker::from_u8(marker) {
            Marker::Null => Token::Nil,
            Marker::False => Token::Bool(false),
            Marker::True => Token::Bool(true),
            Marker::FixPos(value) => Token::Unsigned(value.into()),
            Marker::U8 => Token::Unsigned(u8::from_be_bytes(self.array()?).into()),
            Marker::U16 => Token::Unsigned(u16::from_be_bytes(self.array()?).into()),
            Marker::U32 => Token::Unsigned(u32::from_be_bytes(self.array()?).into()),
            Marker::U64 => Token::Unsigned(u64::from_be_bytes(self.array()?)),
            Marker::FixNeg(value) => Token::Signed(value.into()),
            Marker::I8 => Token::Signed(i8::from_be_bytes(self.array()?).into()),
            Marker::I16 => Token::Signed(i16::from_be_bytes(self.array()?).into()),
            Marker::I32 => Token::Signed(i32::from_be_bytes(self.array()?).into()),
            Marker::I64 => Token::Signed(i64::from_be_bytes(self.array()?)),
            Marker::F32 => Token::Float(f32::from_be_bytes(self.array()?).into()),
            Marker::F64 => Token::Float(f64::from_be_bytes(self.array()?)),
            Marker::FixStr(length) => Token::Str(self.take(length.into())?),
            Marker::Str8 => Token::Str(self.prefixed::<1>()?),
            Marker::Str16 => Token::Str(self.prefixed::<2>()?),
            Marker::Str32 => Token::Str(self.prefixed::<4>()?),
            Marker::Bin8 => Token::Bin(self.prefixed::<1>()?),
            Marker::Bin16 => Token::Bin(self.prefixed::<2>()?),
            Marker::Bin32 => Token::Bin(self.prefixed::<4>()?),
            Marker::FixArray(length) => Token::Array(length.into()),
            Marker::Array16 => Token::Array(self.length::<2>()?),
            Marker::Array32 => Token::Array(self.length::<4>()?),
            Marker::FixMap(length) => Token::Map(length.into()),
            Marker::Map16 => Token::Map(self.length::<2>()?),
            Marker::Map32 => Token::Map(self.length::<4>()?),
            Marker::FixExt1 => self.ext(1)?,
            Marker::FixExt2 => self.ext(2)?,
            Marker::FixExt4 => self.ext(4)?,
            Marker::FixExt8 => self.ext(8)?,
            Marker::FixExt16 => self.ext(16)?,
            Marker::Ext8 => self.length::<1>().and_then(|length| self.ext(length))?,
            Marker::Ext16 => self.length::<2>().and_then(|length| self.ext(length))?,
            Marker::Ext32 => self.length::<4>().and_then(|length| self.ext(length))?,
            Marker::Reserved => return Err(Error::Reserved),
        })
    }

    /// Skips one complete value without recursion, and returns its first token.
    pub fn skip(&mut self) -> Result<Token<'a>, Error> {
        let items = |token| match token {
            Token::Array(length) => length,
            Token::Map(length) => length.saturating_mul(2),
            _ => 0,
        };
        let first = self.token()?;
        let mut remaining = items(first);
        while remaining > 0 {
            remaining = (remaining - 1).saturating_add(items(self.token()?));
        }
        Ok(first)
    }

    #[inline]
    fn take(&mut self, length: usize) -> Result<&'a [u8], Error> {
        self.0.split_off(..length).ok_or(Error::Truncated)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Error::Truncated)?;
        self.0 = rest;
        Ok(*bytes)
    }

    /// Reads a big-endian length of `N` bytes.
    #[inline]
    fn length<const N: usize>(&mut self) -> Result<usize, Error> {
        let bytes = self.array::<N>()?;
        let push_byte = |length, byte| length << 8 | usize::from(byte);
        Ok(bytes.into_iter().fold(0, push_byte))
    }

    /// Reads a length of `N` bytes, and then that many bytes.
    #[inline]
    fn prefixed<const N: usize>(&mut self) -> Result<&'a [u8], Error> {
        let length = self.length::<N>()?;
        self.take(length)
    }

    fn ext(&mut self, length: usize) -> Result<Token<'a>, Error> {
        let code = i8::from_be_bytes(self.array()?);
        Ok(Token::Ext(code, self.take(length)?))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use rmp::encode;

    use super::*;

    #[test]
    fn deep_nesting_does_not_overflow_the_stack() {
        let mut deep = vec![0x91; 1_000_000];
        assert_eq!(Reader::new(&deep).skip(), Err(Error::Truncated));
        deep.push(0xc0);
        assert_eq!(Reader::new(&deep).skip(), Ok(Token::Array(1)));
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn reads_what_rmp_writes(number: i64, code: i8, bytes in vec(any::<u8>(), 0..300)) {
            let mut out = Vec::new();
            encode::write_sint(&mut out, number).unwrap();
            encode::write_bin(&mut out, &bytes).unwrap();
            encode::write_ext_meta(&mut out, bytes.len().try_into().unwrap(), code).unwrap();
            out.extend(&bytes);

            let mut reader = Reader::new(&out);
            let expected = u64::try_from(number).map_or(Token::Signed(number), Token::Unsigned);
            prop_assert_eq!(reader.token(), Ok(expected));
            prop_assert_eq!(reader.token(), Ok(Token::Bin(&bytes)));
            prop_assert_eq!(reader.token(), Ok(Token::Ext(code, &bytes)));
            prop_assert!(reader.is_empty());
        }

        #[test]
        fn a_value_cut_short_is_truncated(noise in vec(any::<u8>(), 0..100)) {
            let mut reader = Reader::new(&noise);
            if reader.skip().is_ok() {
                for end in 0..noise.len() - reader.0.len() {
                    prop_assert_eq!(Reader::new(&noise[..end]).skip(), Err(Error::Truncated));
                }
            }
        }
    }
}
