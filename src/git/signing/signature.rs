//! Splits a commit or a tag into its signature and the signed bytes, as gitformat-signature(5)
//! describes. No I/O.

const OPENPGP: [&[u8]; 2] = [
    b"-----BEGIN PGP SIGNATURE-----",
    b"-----BEGIN PGP MESSAGE-----",
];
const SSH: &[u8] = b"-----BEGIN SSH SIGNATURE-----";
const X509: &[u8] = b"-----BEGIN SIGNED MESSAGE-----";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    OpenPgp,
    Ssh,
    X509,
}

impl Format {
    pub fn of(signature: &[u8]) -> Option<Self> {
        if OPENPGP.iter().any(|start| signature.starts_with(start)) {
            Some(Self::OpenPgp)
        } else if signature.starts_with(SSH) {
            Some(Self::Ssh)
        } else {
            signature.starts_with(X509).then_some(Self::X509)
        }
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Signed {
    pub payload: Vec<u8>,
    /// Empty if the object has none.
    pub signature: Vec<u8>,
}

impl Signed {
    /// A commit's signature is the header `gpgsig`. That for SHA-256 ids is not signed either.
    pub fn commit(object: &[u8]) -> Self {
        let (mut signed, mut lines) = (Self::default(), lines(object).peekable());
        while let Some(line) = lines.next_if(|line| *line != b"\n") {
            let continued = std::iter::from_fn(|| lines.next_if(|line| line.starts_with(b" ")));
            if let Some(first) = line.strip_prefix(b"gpgsig ") {
                signed.signature.extend(first);
                (signed.signature).extend(continued.flat_map(|line| &line[1..]));
            } else if line.starts_with(b"gpgsig-sha256 ") {
                continued.for_each(drop);
            } else {
                signed.payload.extend(line);
            }
        }
        signed.payload.extend(lines.flatten());
        signed
    }

    /// A tag's signature runs from the last line that starts one to the end.
    pub fn tag(object: &[u8]) -> Self {
        let (mut offset, mut start) = (0, object.len());
        for line in lines(object) {
            if Format::of(line).is_some() {
                start = offset;
            }
            offset += line.len();
        }
        Self {
            payload: object[..start].to_vec(),
            signature: object[start..].to_vec(),
        }
    }

    /// The Unix time at which the committer or the tagger claims to have signed.
    pub fn time(&self) -> Option<u32> {
        let mut headers = lines(&self.payload).take_while(|line| *line != b"\n");
        let line =
            headers.find(|line| line.starts_with(b"committer ") || line.starts_with(b"tagger "))?;
        let date = line.rsplit(|&byte| byte == b'>').next()?;
        let seconds = str::from_utf8(date).ok()?.split_whitespace().next()?;
        seconds.parse().ok().filter(|&seconds| seconds > 0)
    }
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SIGNATURE: &str = "-----BEGIN SSH SIGNATURE-----\n\nabc\n";

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn all_but_the_signature_is_signed(
            headers in "((parent|mergetag|gpgsigx) a\n( gpgsig b\n)?){0,3}",
            message in "((gpgsig |-----BEGIN PGP SIGNATURE-----| |\0|x)\n){0,4}",
        ) {
            let head = format!("tree a\n{headers}committer A <a> 77 +0100\n");
            let expected = Signed {
                payload: format!("{head}\n{message}").into(),
                signature: SIGNATURE.into(),
            };
            let header = SIGNATURE.trim_end().replace('\n', "\n ");
            let commit = format!("{head}gpgsig {header}\ngpgsig-sha256 a\n b\n\n{message}");
            prop_assert_eq!(&Signed::commit(commit.as_bytes()), &expected);
            let tag = format!("{head}\n{message}{SIGNATURE}");
            prop_assert_eq!(&Signed::tag(tag.as_bytes()), &expected);
            prop_assert_eq!(expected.time(), Some(77));
            prop_assert!(Signed::commit(&expected.payload).signature.is_empty());
        }

        #[test]
        fn any_bytes_are_split(object: Vec<u8>) {
            Signed::commit(&object).time();
            let tag = Signed::tag(&object);
            prop_assert_eq!([tag.payload, tag.signature].concat(), object);
        }
    }
}
