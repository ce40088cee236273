//! Shell wildcards with the semantics of Python's `fnmatch`, on top of the `glob` crate.

use glob::{MatchOptions, Pattern};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wildcard(Pattern);

impl Wildcard {
    pub fn new(text: &str) -> Self {
        let mut pattern = String::new();
        for character in text.chars() {
            // The glob crate gives `**` a special meaning. To fnmatch it is the same as `*`.
            if !(character == '*' && pattern.ends_with('*')) {
                pattern.push(character);
            }
        }
        loop {
            match Pattern::new(&pattern) {
                Ok(pattern) => return Self(pattern),
                // The only possible error now is an unclosed bracket, which fnmatch takes
                // literally.
                Err(error) => {
                    let (at, _) = pattern
                        .char_indices()
                        .nth(error.pos)
                        .expect("the error is inside the pattern");
                    let rest = pattern.split_off(at);
                    for character in rest.chars() {
                        match character {
                            '[' => pattern.push_str("[[]"),
                            other => pattern.push(other),
                        }
                    }
                }
            }
        }
    }

    /// Matches a whole path: `*` also matches slashes and leading dots.
    pub fn matches_path(&self, path: &str) -> bool {
        self.0.matches(path)
    }

    /// Matches one name as a shell does: a leading dot must be written out.
    pub fn matches_name(&self, name: &str) -> bool {
        let options = MatchOptions {
            require_literal_leading_dot: true,
            ..MatchOptions::new()
        };
        self.0.matches_with(name, options)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn stars_cross_slashes_in_paths_and_skip_hidden_names() {
        assert!(Wildcard::new("**.swp").matches_path("/etc/.hosts.swp"));
        assert!(Wildcard::new("*.conf").matches_name("é.conf"));
        assert!(!Wildcard::new("*.conf").matches_name(".new.conf"));
    }

    #[test]
    fn an_unclosed_bracket_is_literal() {
        assert!(Wildcard::new("[ab]*[c").matches_name("b-[c"));
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn any_text_is_a_pattern(text in r"[\[\]!*?/é-]{0,8}") {
            let pattern = Wildcard::new(&text);
            prop_assert!(text.contains('[') || pattern.matches_path(&text));
        }
    }
}
