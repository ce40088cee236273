//! Regular expressions in the syntax of Python's `re`, translated for the `fancy-regex` crate.

use fancy_regex::{Regex, RegexBuilder};

/// Raised from the crate's default, which `\w{1,255}` exceeds because `\w` covers all of Unicode.
const MAX_COMPILED_BYTES: usize = 64 << 20;

#[derive(Clone, Debug)]
pub struct PythonRegex(Regex);

impl PythonRegex {
    pub fn new(pattern: &str) -> Result<Self, Box<fancy_regex::Error>> {
        let mut builder = RegexBuilder::new(&translate(pattern));
        Ok(Self(
            builder.delegate_size_limit(MAX_COMPILED_BYTES).build()?,
        ))
    }

    /// Like `re.search`. A search that exceeds the backtracking limit counts as no match.
    pub fn is_found_in(&self, text: &str) -> bool {
        self.0.is_match(text).unwrap_or(false)
    }

    /// Whether a text that matches is sure to still match with more text appended.
    pub fn ignores_what_follows(&self) -> bool {
        const LOOKS_AHEAD: [&str; 12] = [
            "$", r"\z", r"\b", r"\B", "(?=", "(?!", "(?>", "(?(", "*+", "++", "?+", "}+",
        ];
        !LOOKS_AHEAD
            .iter()
            .any(|token| self.0.as_str().contains(token))
    }
}

impl PartialEq for PythonRegex {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

/// Rewrites the few constructs that mean something else in Rust's regex syntax.
fn translate(pattern: &str) -> String {
    let (mut rust, pattern, is_ascii) = take_ascii_flag(pattern);
    // Inside a character class `[...]`, the offset in `rust` of its first member.
    let mut class = None;
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        match (character, class) {
            ('\\', _) => match characters.next() {
                Some('Z') => rust.push_str(r"\z"),
                Some(set @ ('d' | 's' | 'w' | 'D' | 'S' | 'W')) if is_ascii => {
                    let not = if set.is_uppercase() { "^" } else { "" };
                    rust.extend([
                        "[",
                        not,
                        "[[:ascii:]&&\\",
                        &set.to_lowercase().to_string(),
                        "]]",
                    ]);
                }
                Some(first @ '0'..='7') => {
                    let mut digits = String::from(first);
                    digits.extend(
                        (0..2).map_while(|_| characters.next_if(|digit| digit.is_digit(8))),
                    );
                    // These forms are octal escapes. Any other is a backreference.
                    if first == '0' || digits.len() == 3 || class.is_some() {
                        let code = u32::from_str_radix(&digits, 8).expect("the digits are octal");
                        rust.extend([format!("\\x{{{code:x}}}")]);
                    } else {
                        rust.extend(["\\", &digits]);
                    }
                }
                Some(plain) if matches!(plain, '<' | '>') || !plain.is_ascii() => rust.push(plain),
                next => rust.extend(['\\'].into_iter().chain(next)),
            },
            ('[', None) => {
                rust.push('[');
                rust.extend(characters.next_if_eq(&'^'));
                class = Some(rust.len());
            }
            (']', Some(start)) if rust.len() > start => {
                rust.push(']');
                class = None;
            }
            // Python has no nested classes and no set operations.
            ('[' | ']' | '&' | '~', Some(_)) => rust.extend(['\\', character]),
            ('-', Some(start)) if rust.len() == start || rust.ends_with('-') => {
                rust.push_str(r"\x2d");
            }
            _ => rust.push(character),
        }
    }
    rust
}

/// Returns the leading inline flags without Python's `a` (ASCII), the rest of the pattern, and
/// whether `a` was set.
fn take_ascii_flag(pattern: &str) -> (String, &str, bool) {
    match pattern
        .strip_prefix("(?")
        .and_then(|rest| rest.split_once(')'))
    {
        Some((flags, rest))
            if flags.contains('a') && flags.chars().all(|flag| "aimsx".contains(flag)) =>
        {
            (format!("(?{})", flags.replace('a', "u")), rest, true)
        }
        _ => (String::new(), pattern, false),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn finds(pattern: &str, text: &str) -> bool {
        PythonRegex::new(pattern).unwrap().is_found_in(text)
    }

    #[test]
    fn python_specific_syntax_keeps_its_meaning() {
        assert!(finds(r"(?<!\.conf)\Z", "/a/b.txt"));
        assert!(!finds(r"(?<!\.conf)\Z", "/a/b.conf"));
        assert!(finds(r"(?P<twice>a.)(?P=twice)", "/abab"));
        assert!(finds(r"\<[][&~]+\>", "<[&&]~>"));
        assert!(finds(r"^a{,2}{$", "aa{"));
    }

    proptest! {
        #![proptest_config(crate::seeded(1000))]

        #[test]
        fn a_regex_that_ignores_what_follows_still_matches_a_longer_text(
            pattern in r"([ab/.]|[ab][*+?]|\$|\\Z|\\b|\(\?!a\)|\[\^?[]a&-]{1,3}\]|[\\(\[]){1,4}",
            text in "[ab/]{0,4}",
            more in "[ab/]{1,3}",
        ) {
            if let Ok(regex) = PythonRegex::new(&pattern)
                && regex.ignores_what_follows()
                && regex.is_found_in(&text)
            {
                prop_assert!(regex.is_found_in(&(text + &more)));
            }
        }
    }
}
