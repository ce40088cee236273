//! A rule: one path of a beacon's `files`, with its mask, options and excludes.

mod regex;
mod wildcard;

use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use self::regex::PythonRegex;
use self::wildcard::Wildcard;
use crate::watch::mask::Mask;
use crate::watch::text::escape;

const PATH_MAX: usize = libc::PATH_MAX as usize;

/// Why a rule is invalid. Each message completes the sentence "Configuration for inotify beacon
/// ...".
#[derive(Debug, thiserror::Error)]
pub enum RuleError {
    #[error("invalid mask option {0}")]
    UnknownMask(String),
    #[error("has the path {0:?}, which is not absolute")]
    Relative(PathBuf),
    #[error("has the path {0:?}, but ** is not supported: use recurse")]
    DoubleStar(PathBuf),
    #[error("has the path {0:?}, which holds a NUL")]
    Nul(PathBuf),
    #[error("has a path of {0} bytes, but the limit is {PATH_MAX}")]
    TooLong(usize),
    #[error("has the exclude '{0}', which is not a valid regex: {1}")]
    BadRegex(String, Box<fancy_regex::Error>),
}

/// The options that add to what a rule reports. Stock's beacon has none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Audit {
    /// Add the time, the file's attributes and the source of a rename to each event.
    pub details: bool,
    /// Add the file's SHA-256.
    pub checksum: bool,
    /// Report what has changed while the minion was down.
    pub catch_up: bool,
}

/// A rule's options as configured, before validation.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub path: PathBuf,
    pub mask: Vec<String>,
    pub recurse: bool,
    pub auto_add: bool,
    pub coalesce: bool,
    pub audit: Audit,
    /// Prefixes, or wildcards if they have a `*`.
    pub exclude: Vec<String>,
    pub exclude_regex: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub path: PathBuf,
    /// The components of `path`, starting below `/`.
    pub segments: Vec<Segment>,
    pub mask: Mask,
    pub recurse: bool,
    pub auto_add: bool,
    pub coalesce: bool,
    pub audit: Audit,
    excludes: Vec<Exclude>,
}

impl Rule {
    pub fn new(options: &Options) -> Result<Self, RuleError> {
        let segments = segments(&options.path)?;
        let mask =
            Mask::parse(&options.mask).map_err(|name| RuleError::UnknownMask(name.clone()))?;
        let plain = options.exclude.iter().filter(|text| !text.is_empty());
        let mut excludes: Vec<_> = plain.map(|text| Exclude::plain(text)).collect();
        for pattern in &options.exclude_regex {
            let regex = PythonRegex::new(pattern)
                .map_err(|error| RuleError::BadRegex(pattern.clone(), error))?;
            excludes.push(Exclude {
                matcher: Matcher::Regex(regex),
                is_relative: false,
            });
        }
        Ok(Self {
            path: options.path.components().collect(),
            segments,
            mask,
            recurse: options.recurse,
            auto_add: options.auto_add,
            coalesce: options.coalesce,
            audit: options.audit,
            excludes,
        })
    }

    /// Adds an exclude for each of `prefixes` that this rule could reach. Others would only slow
    /// down its events.
    #[must_use]
    pub fn excluding(mut self, prefixes: &[PathBuf]) -> Self {
        for prefix in prefixes {
            let folders = prefix.parent().unwrap_or(prefix).iter().skip(1);
            let mut pairs = self.segments.iter().zip(folders);
            if pairs.all(|(segment, name)| segment.matches(name)) {
                self.excludes.push(Exclude {
                    matcher: Matcher::Prefix(escape(prefix).into_owned()),
                    is_relative: false,
                });
            }
        }
        self
    }

    pub fn has_excludes(&self) -> bool {
        !self.excludes.is_empty()
    }

    pub fn excludes(&self, path: &Path) -> bool {
        let text = escape(path);
        self.excludes
            .iter()
            .any(|exclude| exclude.matches(&text, self.segments.len()))
    }

    /// Whether `dir` and everything that could ever be below it is excluded, so that `dir` needs no
    /// watch.
    pub fn excludes_all_in(&self, dir: &Path) -> bool {
        self.excludes.iter().any(|exclude| {
            exclude.is_open_ended()
                && exclude.matches(&format!("{}/", escape(dir)), self.segments.len())
        })
    }
}

fn segments(path: &Path) -> Result<Vec<Segment>, RuleError> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.len() > PATH_MAX {
        return Err(RuleError::TooLong(bytes.len()));
    }
    if bytes.contains(&0) {
        return Err(RuleError::Nul(path.into()));
    }
    if !path.is_absolute() {
        return Err(RuleError::Relative(path.into()));
    }
    let names = path.components().filter(|part| *part != Component::RootDir);
    names
        .map(|name| match escape(name.as_os_str()) {
            text if text == "**" => Err(RuleError::DoubleStar(path.into())),
            text => Ok(Segment {
                name: name.as_os_str().to_owned(),
                wildcard: text.contains(['*', '?', '[']).then(|| Wildcard::new(&text)),
            }),
        })
        .collect()
}

/// One component of a configured path, which may be a wildcard.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub name: OsString,
    wildcard: Option<Wildcard>,
}

impl Segment {
    pub fn is_wildcard(&self) -> bool {
        self.wildcard.is_some()
    }

    pub fn matches(&self, name: &OsStr) -> bool {
        name == self.name
            || self
                .wildcard
                .as_ref()
                .is_some_and(|pattern| pattern.matches_name(&escape(name)))
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Exclude {
    matcher: Matcher,
    /// The pattern cannot match an absolute path, so it is matched against the part below the
    /// configured path.
    is_relative: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Matcher {
    Prefix(String),
    Wildcard {
        pattern: Wildcard,
        is_open_ended: bool,
    },
    Regex(PythonRegex),
}

impl Exclude {
    fn plain(text: &str) -> Self {
        let matcher = if text.contains('*') {
            Matcher::Wildcard {
                pattern: Wildcard::new(text),
                is_open_ended: text.ends_with('*'),
            }
        } else {
            Matcher::Prefix(text.to_owned())
        };
        let is_relative = !text.starts_with(['/', '*']);
        Self {
            matcher,
            is_relative,
        }
    }

    /// `depth` is the number of components in the configured path.
    fn matches(&self, path: &str, depth: usize) -> bool {
        let subject = if self.is_relative {
            path.splitn(depth + 2, '/').nth(depth + 1)
        } else {
            Some(path)
        };
        subject.is_some_and(|subject| match &self.matcher {
            Matcher::Prefix(prefix) => subject.starts_with(prefix),
            Matcher::Wildcard { pattern, .. } => pattern.matches_path(subject),
            Matcher::Regex(regex) => regex.is_found_in(subject),
        })
    }

    /// Whether a path that matches still matches with anything appended.
    fn is_open_ended(&self) -> bool {
        match &self.matcher {
            Matcher::Prefix(_) => true,
            Matcher::Wildcard { is_open_ended, .. } => *is_open_ended,
            Matcher::Regex(regex) => regex.ignores_what_follows(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(exclude: &[&str], exclude_regex: &[&str]) -> Rule {
        let owned = |texts: &[&str]| texts.iter().map(|&text| text.to_owned()).collect();
        Rule::new(&Options {
            path: "/srv//app/".into(),
            exclude: owned(exclude),
            exclude_regex: owned(exclude_regex),
            ..Options::default()
        })
        .unwrap()
    }

    #[test]
    fn redundant_slashes_are_ignored() {
        assert_eq!(rule(&[], &[]).path.as_os_str(), "/srv/app");
    }

    #[test]
    fn an_exclude_removes_what_it_matches() {
        let rule = rule(&["/srv/app/a.b", "*.swp", ".git", ""], &[r"\d$"]);
        for excluded in ["a.b", "a.b/c", "d/.e.swp", ".git/HEAD", "log.1"] {
            assert!(
                rule.excludes(&Path::new("/srv/app").join(excluded)),
                "{excluded}"
            );
        }
        for kept in ["axb", "e.swp/f", "d/.git", "1/log"] {
            assert!(!rule.excludes(&Path::new("/srv/app").join(kept)), "{kept}");
        }
    }

    #[test]
    fn a_directory_is_left_unwatched_only_if_all_its_contents_are_excluded() {
        let rule = rule(&["/srv/app/tmp", "*/cache/*", "*.d"], &["/log", "/run$"]);
        for (name, is_unwatched) in [
            ("tmp", true),
            ("cache", true),
            ("log", true),
            ("conf.d", false),
            ("run", false),
        ] {
            let dir = Path::new("/srv/app").join(name);
            assert_eq!(rule.excludes_all_in(&dir), is_unwatched, "{name}");
        }
    }
}
