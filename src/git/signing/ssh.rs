//! Verifies SSH signatures with `ssh-keygen -Y`.

use super::keys::Keys;
use super::signature::Signed;
use super::workspace::{Verdict, Workspace};
use crate::git::{Error, Result};

pub struct Ssh {
    /// The path of the allowed-signers file.
    allowed: String,
    /// The principal of the last good signature. Trying it first halves the number of processes.
    last_principal: Option<String>,
}

impl Ssh {
    pub fn prepare(workspace: &Workspace, keys: &Keys) -> Result<Self> {
        Ok(Self {
            allowed: workspace.write("allowed-signers", keys.ssh.as_bytes())?,
            last_principal: None,
        })
    }

    /// As in git, the key must have been valid at the time that the object states.
    pub fn verify(&mut self, workspace: &Workspace, signed: &Signed) -> Result<Verdict> {
        let signature = workspace.write("signature", &signed.signature)?;
        let time = signed
            .time()
            .map(|time| format!("-Overify-time={}", format_time(time)));
        let run = |action: &[&str]| {
            let mut arguments = [action, &["-f", &self.allowed, "-s", &signature]].concat();
            arguments.extend(time.as_deref());
            workspace.run("ssh-keygen", &arguments, &signed.payload)
        };
        let is_signed_by = |principal: &str| -> Result<bool> {
            let output = run(&["-Y", "verify", "-n", "git", "-I", principal])?;
            Ok(output.succeeded && output.stdout.starts_with("Good"))
        };
        if let Some(principal) = &self.last_principal
            && is_signed_by(principal)?
        {
            return Ok(Ok(()));
        }

        let found = run(&["-Y", "find-principals"])?;
        if found.stderr.contains("usage:") {
            return Err(Error::refused(
                "its signatures need the ssh-keygen of OpenSSH 8.2 or later",
            ));
        }
        if !found.succeeded {
            return Ok(Err(
                "is signed by an SSH key that is not listed, or was not valid then",
            ));
        }
        for principal in found.stdout.lines().filter(|line| !line.is_empty()) {
            if is_signed_by(principal)? {
                self.last_principal = Some(principal.to_owned());
                return Ok(Ok(()));
            }
        }
        Ok(Err(
            "has a bad SSH signature, or one whose key may not sign for git",
        ))
    }
}

/// Formats a Unix time as `YYYYMMDDHHMMSS`, in UTC.
fn format_time(time: u32) -> String {
    let is_leap = |year: u32| year.is_multiple_of(4) && year != 2100;
    let (mut year, mut month, mut day) = (1970, 1, time / 86_400);
    loop {
        let length = match month {
            2 => 28 + u32::from(is_leap(year)),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if day < length {
            break;
        }
        (year, month, day) = (year + month / 12, month % 12 + 1, day - length);
    }
    let (day, hour, minute, second) = (day + 1, time / 3600 % 24, time / 60 % 60, time % 60);
    format!("{year}{month:02}{day:02}{hour:02}{minute:02}{second:02}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_those_of_the_calendar() {
        assert_eq!(format_time(1), "19700101000001");
        assert_eq!(format_time(951_868_799), "20000229235959");
        assert_eq!(format_time(1_735_689_600), "20250101000000");
        assert_eq!(format_time(u32::MAX), "21060207062815");
    }
}
