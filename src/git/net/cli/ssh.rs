//! Gives the `ssh` that git runs Salt's key and our settings for host keys.
//!
//! If none of those is configured, git's choice of the command and its options is left alone.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use git2::{Config, ConfigLevel};
use rustix::fs::{MemfdFlags, memfd_create};

use super::invocation::{Invocation, quote};
use crate::git::Result;
use crate::git::spec::url::Scheme;
use crate::sys::fork::PrivateFd;
use crate::sys::subprocess::ATTACHMENT_FD;

/// Answers ssh's questions. ssh asks about an unknown host only if its config leaves that open.
const ASKPASS: &str = r#"#!/bin/sh
case $1 in
"Enter passphrase for key "*) answer=$HOTPATH_SSH_PASSPHRASE ;;
"The authenticity of host "*"different type"*) answer=no ;;
"The authenticity of host "*) answer=$HOTPATH_SSH_TRUST ;;
*"$HOTPATH_SSH_ACCOUNT"[\'\)]*assword*) answer=$HOTPATH_SSH_PASSWORD ;;
*) answer= ;;
esac
test -n "$answer" && printf '%s\n' "$answer"
"#;

/// ssh's default for `GlobalKnownHostsFile`, which the option on its command line replaces.
const SYSTEM_KNOWN_HOSTS: [&str; 2] = ["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"];

pub fn configure(git: &mut Invocation) -> Result<()> {
    let access = &git.caller.settings.access;
    let hosts = &access.known_hosts;
    let key = access.private_key.as_deref();
    let key = key.filter(|_| git.is_origin && git.has_salts_login);
    let server = git.server.as_ref();
    let server = server.filter(|server| server.scheme == Scheme::Ssh);
    let login = server.and_then(|server| {
        let account = format!("{}@{}", server.user.as_ref()?, server.host);
        Some((account, server.password.clone()?))
    });
    // The other providers that take a `privkey` accept an unknown host, so sites rely on that.
    let trusts_on_first_use = (key.is_some() || login.is_some()) && !hosts.strict;

    let mut options: Vec<OsString> = Vec::new();
    if let Some(key) = key {
        options.extend(["-oIdentitiesOnly=yes".into(), "-i".into()]);
        options.push(std::path::absolute(key)?.into());
    }
    if login.is_some() {
        options.push("-oNumberOfPasswordPrompts=1".into());
    } else if key.is_some() {
        // Otherwise a server could word a question of its own like the one for the passphrase.
        options.push("-oPreferredAuthentications=publickey".into());
    }
    if hosts.strict {
        options.push("-oStrictHostKeyChecking=yes".into());
    }
    let remembered = Some(&hosts.remembered).filter(|file| trusts_on_first_use && file.exists());
    let files: Vec<_> = hosts.additional_files().iter().chain(remembered).collect();
    if !files.is_empty() {
        let system = SYSTEM_KNOWN_HOSTS.map(Path::new).into_iter();
        let files = system.chain(files.into_iter().map(AsRef::as_ref));
        let files: Vec<_> = files
            .map(|file| format!("\"{}\"", file.display()))
            .collect();
        options.push(format!("-oGlobalKnownHostsFile={}", files.join(" ")).into());
    }
    if options.is_empty() {
        return Ok(());
    }

    let mut command = OsString::new();
    if key.is_some() || login.is_some() {
        let passphrase = key.and(access.passphrase.as_deref()).unwrap_or_default();
        let (account, password) = login.unwrap_or_default();
        let trust = if trusts_on_first_use { "yes" } else { "no" };
        git.command
            .env("HOTPATH_SSH_PASSPHRASE", passphrase)
            .env("HOTPATH_SSH_ACCOUNT", account)
            .env("HOTPATH_SSH_PASSWORD", password)
            .env("HOTPATH_SSH_TRUST", trust);
        command.push(attach_askpass(git)?);
    }
    command.push(with_options(&site_command(), &options));
    git.command.env("GIT_SSH_COMMAND", command);
    git.command.env("GIT_SSH_VARIANT", "ssh");
    Ok(())
}

/// Hands git the [`ASKPASS`] script as a file in memory, which works on a full disk and on one that
/// is mounted `noexec`. Returns the shell commands that make ssh use it.
fn attach_askpass(git: &mut Invocation) -> io::Result<String> {
    let script = PrivateFd::create(|| Ok(memfd_create("askpass", MemfdFlags::CLOEXEC)?))?;
    rustix::io::write(&*script, ASKPASS.as_bytes())?;
    git.command.attachment = Some(script);
    // ssh closes the descriptors that it inherits, so the path is that of git's. An ssh before 8.4
    // needs a `DISPLAY`.
    Ok(format!(
        "export SSH_ASKPASS=/proc/$PPID/fd/{ATTACHMENT_FD} SSH_ASKPASS_REQUIRE=force DISPLAY=none; "
    ))
}

/// The shell command that git would run for SSH. Asking git itself would cost a second process.
fn site_command() -> String {
    let configured = || {
        let mut config = Config::open_default()?;
        // libgit2 knows `HOME` only as it was at the start, and Salt changes it when it drops root.
        let in_home = || Some(env::home_dir()?.join(".gitconfig"));
        if let Some(file) = env::var_os("GIT_CONFIG_GLOBAL")
            .map(Into::into)
            .or_else(in_home)
        {
            config.add_file(&file, ConfigLevel::Global, true)?;
        }
        config.get_string("core.sshCommand")
    };
    let program = || env::var("GIT_SSH").map(|path| quote(path).to_string_lossy().into_owned());
    let command = env::var("GIT_SSH_COMMAND").or_else(|_| configured());
    command.or_else(|_| program()).unwrap_or("ssh".into())
}

/// Adds `options` to a shell command. ssh takes an option's first value, so ours come first if the
/// command is ssh itself. A wrapper may have arguments of its own, and gets them last.
fn with_options(command: &str, options: &[OsString]) -> OsString {
    let command = command.trim();
    let (before, after) = match command.split_once(' ') {
        Some((program, rest)) if Path::new(program).ends_with("ssh") => (program, rest),
        _ => (command, ""),
    };
    let mut words = vec![OsString::from(before)];
    words.extend(options.iter().map(quote).chain([after.into()]));
    words.join(OsStr::new(" "))
}
