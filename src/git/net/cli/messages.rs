//! What the operator is told about a run of git, and about the lines that ssh prints.

pub const NEEDLESS_LOGIN: &str = "git failed with the user, password or privkey in Salt's config, \
    and succeeded without. Remove them, or bring them up to date";

/// The warning for the operator, if this `line` of ssh's says that it has accepted a new host.
pub fn first_use_notice(line: &str) -> Option<String> {
    let host = line.strip_prefix("Warning: Permanently added ")?;
    let host = host.split(" to the list").next()?;
    Some(format!("ssh trusts the host key of {host} on first use"))
}

/// What to add to an error in which ssh names a cause, but no fix.
pub fn advice(stderr: &str) -> &'static str {
    if stderr.contains("Unable to negotiate") {
        " (allow one of the offered algorithms for this host in ~/.ssh/config)"
    } else if stderr.contains("Host key verification failed") && !stderr.contains("has changed") {
        " (add the host's key to ~/.ssh/known_hosts or to hotpath_git_known_hosts)"
    } else {
        ""
    }
}
