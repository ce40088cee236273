//! Parses the output of `git ls-remote --symref`.

use git2::{Oid, Reference};

use crate::git::spec::refspec::{Advertisement, HEAD};
use crate::git::{Error, Result};

const SHA1_DIGITS: usize = 40;

/// Refs whose names are not UTF-8, or are not valid, are left out.
pub fn parse(output: &[u8]) -> Result<Advertisement> {
    let mut advertised = Advertisement::default();
    let lines = output.split(|&byte| byte == b'\n');
    let lines = lines.filter_map(|line| str::from_utf8(line).ok()?.split_once('\t'));
    for (target, name) in lines.filter(|(_, name)| !name.contains('\0')) {
        if let Some(branch) = target.strip_prefix("ref: ") {
            if name == HEAD {
                advertised.default_branch = Some(branch.to_owned());
            }
            continue;
        }
        let id = target.parse::<Oid>().ok();
        let id = id.filter(|_| target.len() == SHA1_DIGITS).ok_or_else(|| {
            Error::refused("its object ids are not SHA-1, which is the only supported format")
        })?;
        // An annotated tag is followed by its peeled entry, `<name>^{}`, which overwrites it.
        let name = name.strip_suffix("^{}").unwrap_or(name);
        if Reference::is_valid_name(name)
            && let Some(tag) = advertised.refs.insert(name.to_owned(), id)
        {
            advertised.tag_objects.insert(name.to_owned(), tag);
        }
    }
    Ok(advertised)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn tags_are_peeled_and_head_names_the_default_branch() {
        let [tag, commit] = ["1", "2"].map(|digit| digit.repeat(SHA1_DIGITS));
        let output = format!(
            "ref: refs/heads/main\tHEAD\n{commit}\tHEAD\nref: refs/heads/x\trefs/heads/link\n\
             {tag}\trefs/tags/v1\n{commit}\trefs/tags/v1^{{}}\n{commit}\trefs/heads/a..b\n"
        );
        let found = parse(output.as_bytes()).unwrap();
        assert_eq!(found.default_branch.as_deref(), Some("refs/heads/main"));
        assert!(found.refs.keys().eq(["HEAD", "refs/tags/v1"]));
        assert_eq!(found.refs["refs/tags/v1"].to_string(), commit);
        assert_eq!(found.tag_objects["refs/tags/v1"].to_string(), tag);
        assert!(parse(format!("{}\tHEAD\n", "1".repeat(64)).as_bytes()).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn any_output_yields_names_that_a_manifest_can_hold(
            output in r"((ref: |[0-9a-f]{40}|\+1)?\t?(refs/|HEAD)?[aé/ ^{}\x00\t]{0,5}\n){0,4}",
        ) {
            for name in parse(output.as_bytes()).unwrap_or_default().refs.keys() {
                prop_assert!(!name.contains([' ', '\n', '\t', '\0']));
            }
        }
    }
}
