//! Redacts the secrets in remote URLs from all output. Whatever may be a secret is hidden.
//!
//! `_core/redact.py` implements the same rule, for processes that do not load the native module.
//! Both are tested against `tests/redaction.tsv`, and `docs/monitoring.md` states the rule.

use std::cmp::Reverse;
use std::ops::Range;

use super::url::{percent_decode, split_login};

const REDACTED: &str = "<redacted>";

/// Replacing a shorter secret wherever it occurs would garble a message, and the gaps would reveal
/// it.
const MIN_SECRET_LENGTH: usize = 4;
/// A shorter user name beside a password counts as a plain name, such as `salt`, and not as a
/// token.
const MIN_TOKEN_LENGTH: usize = 12;

const SCHEME_ENDS: [&str; 2] = ["://", "%3a%2f%2f"];
const QUERY_MARKS: [&str; 6] = ["?", "#", "&", ";", "%3f", "%23"];
const OPENERS: [char; 6] = ['\'', '"', '`', '(', '[', '{'];
const CLOSERS: [char; 9] = ['\'', '"', '`', ')', ']', '}', ':', ',', '.'];

/// Redacts the login and the query of one remote. `written` may start with the name of a branch.
pub fn redact(written: &str) -> String {
    let (branch, url) = split_branch(written);
    format!("{branch}{}", Url::parse(url).redacted())
}

/// Redacts each URL in `message`, and every occurrence of `secrets` and of the secrets of
/// `remotes`.
fn redact_text(message: &str, remotes: &[&str], secrets: &[&str]) -> String {
    let urls = || {
        remotes
            .iter()
            .map(|remote| Url::parse(split_branch(remote).1))
    };
    let message = urls().fold(message.to_owned(), |message, url| {
        message.replace(&[url.scheme, url.rest].concat(), &url.redacted())
    });
    let known = urls().flat_map(|url| url.secrets());
    let mut known: Vec<String> = known
        .chain(secrets.iter().copied())
        .flat_map(|secret| [secret.to_owned(), percent_decode(secret)])
        .filter(|secret| secret.chars().count() >= MIN_SECRET_LENGTH)
        .collect();
    known.sort_by_cached_key(|secret| (Reverse(secret.chars().count()), secret.clone()));
    let message = known.iter().fold(message, |message, secret| {
        map_unredacted(&message, |piece| piece.replace(secret, REDACTED))
    });
    let message = map_words(&message, is_space, redact_word);

    // A login such as me:12/ab is misread as a host, a port and a path, and an error may quote each
    // of those alone.
    let misread = urls().flat_map(|url| url.misread_login().split(is_punctuation));
    let misread: Vec<_> = misread.map(str::to_lowercase).collect();
    map_unredacted(&message, |piece| {
        map_words(piece, is_punctuation, |word| {
            let is_secret = misread.contains(&word.to_lowercase());
            if is_secret { REDACTED } else { word }.to_owned()
        })
    })
}

/// [`redact_text`] for an error from a fetch, with advice if a login may have been misread.
pub fn redact_error(message: &str, urls: &[&str], secrets: &[&str]) -> String {
    let hidden = redact_text(message, urls, secrets);
    let is_misread = |url: &&str| !Url::parse(url).misread_login().is_empty();
    if hidden == message || !urls.iter().any(is_misread) {
        return hidden;
    }
    hidden + " (a login needs a URL with a scheme, and %2F for each / in it)"
}

/// Replaces only what is certain to be a login, so that different remotes stay different.
///
/// The result is not safe to show. Cache folders are named by its hash, so it must never change.
pub fn without_login(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else {
        return text.to_owned();
    };
    let is_ssh = scheme.ends_with("ssh") || scheme.ends_with("ssh+git");
    let is_plain_user = |login: &str| is_ssh && !login.contains(':');
    match split_login(rest) {
        (Some(login), location) if !is_plain_user(login) => {
            format!("{scheme}://{REDACTED}@{location}")
        }
        _ => text.to_owned(),
    }
}

fn split_branch(written: &str) -> (&str, &str) {
    match written.trim_start_matches(is_space).split_once(is_space) {
        Some((first, rest)) if !first.starts_with('/') && !first.contains(':') => {
            written.split_at(written.len() - rest.trim_start_matches(is_space).len())
        }
        _ => ("", written),
    }
}

fn redact_word(word: &str) -> String {
    let (before, rest) = word.split_at(word.len() - word.trim_start_matches(OPENERS).len());
    let (url, after) = rest.split_at(rest.trim_end_matches(CLOSERS).len());
    let may_be_url = find_all(url, &SCHEME_ENDS).next().is_some()
        || (url.contains('@') && url.contains([':', '/']))
        || parameters_start(url).is_some();
    if may_be_url {
        format!("{before}{}{after}", Url::parse(url).redacted())
    } else {
        word.to_owned()
    }
}

/// Where the query starts, if it has a `key=value`.
fn parameters_start(url: &str) -> Option<usize> {
    let start = find_all(url, &QUERY_MARKS).next()?.end;
    url[start..].contains('=').then_some(start)
}

/// A URL split into its scheme and the rest, with the ranges of the rest that may hold a secret.
struct Url<'a> {
    scheme: &'a str,
    rest: &'a str,
    /// All of `rest` before this is hidden.
    login_end: usize,
    /// All of `rest` from here on is hidden.
    query_start: usize,
}

impl<'a> Url<'a> {
    fn parse(url: &'a str) -> Self {
        let is_scheme = |name: &str| {
            !name
                .replace("::", "")
                .contains([':', '@', '?', '#', '&', ';'])
        };
        let found = find_all(url, &SCHEME_ENDS).next();
        let found = found.filter(|found| is_scheme(&url[..found.start]));
        let (scheme, rest) = url.split_at(found.map_or(0, |found| found.end));
        let (login_end, query_start) = Self::find_secrets(&scheme.to_ascii_lowercase(), rest);
        Self {
            scheme,
            rest,
            login_end,
            query_start,
        }
    }

    /// Returns `login_end` and `query_start`.
    fn find_secrets(scheme: &str, rest: &str) -> (usize, usize) {
        let end = rest.len();
        if !scheme.is_empty() && !scheme.ends_with("://") {
            return (end, end);
        }

        let is_path = scheme.ends_with("file://") || (scheme.is_empty() && !rest.starts_with("//"));
        if is_path && rest.starts_with('/') && find_all(rest, &SCHEME_ENDS).next().is_none() {
            return (0, parameters_start(rest).unwrap_or(end));
        }

        let at = rest.rfind('@');
        // The login ends here at the latest. Within it, only ? and # can start a query.
        let login_limit = at.map_or(0, |at| at.min(rest.find('/').unwrap_or(at)));
        let mark = find_all(rest, &QUERY_MARKS)
            .find(|mark| matches!(&rest[mark.clone()], "?" | "#") || mark.end > login_limit)
            .unwrap_or(end..end);
        let authority = rest[..mark.start].split('/').next().unwrap_or_default();
        let login_end = match at {
            Some(at) if is_ssh_user(scheme, &rest[..at], &rest[at + 1..]) => 0,
            Some(at) => at,
            None if scheme.is_empty() || is_host_and_port(authority) => 0,
            None => end,
        };
        (login_end, mark.end)
    }

    fn redacted(&self) -> String {
        if self.login_end > 0 && self.login_end >= self.query_start {
            return format!("{}{REDACTED}", self.scheme);
        }
        let hide = |part: &str| if part.is_empty() { "" } else { REDACTED };
        let location = &self.rest[self.login_end..self.query_start];
        [
            self.scheme,
            hide(self.login()),
            location,
            hide(self.query()),
        ]
        .concat()
    }

    fn login(&self) -> &'a str {
        &self.rest[..self.login_end]
    }

    fn query(&self) -> &'a str {
        &self.rest[self.query_start..]
    }

    /// The hidden parts, and the pieces of them that a message may quote alone.
    fn secrets(&self) -> Vec<&'a str> {
        let (user, password) = self.login().split_once(':').unwrap_or((self.login(), ""));
        let mut secrets = vec![self.login(), password, self.query()];
        if user.chars().count() >= MIN_TOKEN_LENGTH || password.is_empty() {
            secrets.push(user);
        }
        for parameter in self.query().split(['?', '#', '&', ';']) {
            let value = parameter.split_once('=').map_or("", |(_, value)| value);
            secrets.extend([parameter, value]);
            secrets.extend(if value.is_empty() { parameter } else { value }.split('/'));
        }
        secrets
    }

    /// The login, if a URL parser would take parts of it for the host or the path. Otherwise empty.
    fn misread_login(&self) -> &'a str {
        let is_misread = self.login().contains(['/', '?', '#']) || self.scheme.is_empty();
        if is_misread { self.login() } else { "" }
    }
}

/// Whether `login` is a plain SSH user, which is no secret. Over HTTP the user is often a token.
fn is_ssh_user(scheme: &str, login: &str, location: &str) -> bool {
    if login.contains([':', '/', '@', '%', '?', '#']) {
        return false;
    }
    if !scheme.is_empty() {
        return scheme.ends_with("ssh://") || scheme.ends_with("ssh+git://");
    }
    // The scp-style git@host:path. If only a number follows the colon, this may be a proxy's
    // address.
    location.split_once(':').is_some_and(|(host, path)| {
        let port = path.strip_suffix('/').unwrap_or(path);
        !host.contains('/') && (port.is_empty() || !is_digits(port))
    })
}

fn is_host_and_port(authority: &str) -> bool {
    let (host, port) = authority.split_once(':').unwrap_or((authority, ""));
    authority.starts_with('[') || (!host.contains('%') && is_digits(port))
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_space(c: char) -> bool {
    c.is_ascii() && c.is_whitespace()
}

fn is_punctuation(c: char) -> bool {
    c.is_ascii() && !c.is_ascii_alphanumeric()
}

/// The range of each match of one of the ASCII `needles` in `text`, ignoring case.
fn find_all<'a>(text: &'a str, needles: &'a [&str]) -> impl Iterator<Item = Range<usize>> + 'a {
    (0..text.len()).filter_map(move |start| {
        needles.iter().find_map(|needle| {
            let range = start..start + needle.len();
            let found = text.get(range.clone())?;
            found.eq_ignore_ascii_case(needle).then_some(range)
        })
    })
}

/// Applies `change` to each piece of `text` between the parts that are redacted already.
fn map_unredacted(text: &str, change: impl Fn(&str) -> String) -> String {
    let pieces: Vec<_> = text.split(REDACTED).map(change).collect();
    pieces.join(REDACTED)
}

/// Applies `change` to each word of `text`. Words are separated by characters for which `is_gap`
/// holds.
fn map_words(text: &str, is_gap: fn(char) -> bool, change: impl Fn(&str) -> String) -> String {
    let pieces = text.split_inclusive(is_gap);
    pieces
        .map(
            |piece| match piece.split_at(piece.trim_end_matches(is_gap).len()) {
                ("", gap) => gap.to_owned(),
                (word, gap) => change(word) + gap,
            },
        )
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_case_of_the_table_holds() {
        let table = include_str!("../../../tests/redaction.tsv").lines();
        for line in table.filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (found, shown) = match line.split('\t').collect::<Vec<_>>()[..] {
                ["remote", written, shown] => (redact(written), shown),
                ["text", message, shown, ref remotes @ ..] => {
                    (redact_text(message, remotes, &[]), shown)
                }
                _ => panic!("{line:?} is not a valid case"),
            };
            assert_eq!(found, shown);
        }
    }

    #[test]
    fn the_identity_of_a_cache_keeps_all_but_a_certain_login() {
        for (written, identity) in [
            ("dev https://me:pw@h/a", "dev https://<redacted>@h/a"),
            ("https://h/a?token=1", "https://h/a?token=1"),
            ("https://one:8443/@scope/a", "https://one:8443/@scope/a"),
            ("ssh://git@h/a", "ssh://git@h/a"),
        ] {
            assert_eq!(without_login(written), identity);
        }
    }

    #[test]
    fn an_error_from_a_misread_login_has_advice() {
        let message = "cannot connect to me port 12: no such name";
        let hidden = redact_error(message, &["https://Me:12/ab@h/a"], &[]);
        assert!(hidden.starts_with("cannot connect to <redacted> port <redacted>: no such name ("));
        assert_eq!(redact_error(message, &["https://me:12/ab"], &[]), message);
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn no_text_causes_a_panic(
            text in r"(a )?(https?://|ssh://|file://)?([a0é :@/%?#&=\[\].']|%3F|%3a%2f%2f){0,16}",
        ) {
            let _ = (redact(&text), redact_text(&text, &[&text], &[&text]));
        }

        #[test]
        fn no_password_and_no_query_survives(
            scheme in "(dev )?(https://|ssh://)?",
            password in "[1S:%#?&/@. ]{0,8}",
            query in "([?#][S=&@/:]{0,8})?",
        ) {
            let url = format!("{scheme}me:{password}@host/a{query}");
            prop_assert!(!redact(&url).contains('S'));
            let message = redact_text(&format!("no '{url}': it is gone"), &[&url], &[]);
            prop_assert!(!message.contains('S'), "{message}");
        }
    }
}
