//! Judges commits and tags. It starts no program and writes no file until it meets a signature.

use std::path::Path;

use git2::{ObjectType, Oid, Repository};

use super::keys::Keys;
use super::openpgp::OpenPgp;
use super::signature::{Format, Signed};
use super::ssh::Ssh;
use super::workspace::{Verdict, Workspace};
use crate::git::Result;

/// The reason for refusing an object that has no signature.
pub const NOT_SIGNED: &str = "is not signed";

/// A real signature has a few kilobytes at most, even with a certificate.
const MAX_SIGNATURE_LENGTH: usize = 64 * 1024;

pub struct Verifier<'a> {
    keys: &'a Keys,
    parent_folder: &'a Path,
    check: &'a dyn Fn() -> Result<()>,
    workspace: Option<Workspace<'a>>,
    ssh: Option<Ssh>,
    openpgp: Option<OpenPgp>,
}

impl<'a> Verifier<'a> {
    /// Its temporary folder will be in `parent_folder`. An error of `check` ends a verification.
    pub fn new(keys: &'a Keys, parent_folder: &'a Path, check: &'a dyn Fn() -> Result<()>) -> Self {
        Self {
            keys,
            parent_folder,
            check,
            workspace: None,
            ssh: None,
            openpgp: None,
        }
    }

    /// Whether one of the keys has signed the commit or the tag `id`.
    ///
    /// An error says nothing about the object: a program is missing, for example.
    pub fn verify(&mut self, repository: &Repository, id: Oid) -> Result<Verdict> {
        (self.check)()?;
        if self.keys.is_empty() {
            return Ok(Err(
                "has no trusted signature: the signers files list no key",
            ));
        }
        let odb = repository.odb()?;
        let object = odb.read(id)?;
        let signed = match object.kind() {
            ObjectType::Commit => Signed::commit(object.data()),
            ObjectType::Tag => Signed::tag(object.data()),
            _ => Signed::default(),
        };
        Ok(match Format::of(&signed.signature) {
            None if signed.signature.is_empty() => Err(NOT_SIGNED),
            None => Err("has a signature of an unknown kind"),
            Some(_) if signed.signature.len() > MAX_SIGNATURE_LENGTH => {
                Err("has a signature that is too long")
            }
            Some(Format::X509) => Err("has an X.509 signature, which is not supported"),
            Some(Format::Ssh) if self.keys.ssh.is_empty() => {
                Err("has an SSH signature, and no SSH key is listed")
            }
            Some(Format::OpenPgp) if self.keys.openpgp.is_empty() => {
                Err("has an OpenPGP signature, and no OpenPGP key is listed")
            }
            Some(format) => self.run_program(format, &signed)?,
        })
    }

    fn run_program(&mut self, format: Format, signed: &Signed) -> Result<Verdict> {
        let create = || Workspace::create(self.parent_folder, self.check);
        let workspace = get_or_create(&mut self.workspace, create)?;
        if format == Format::Ssh {
            let prepare = || Ssh::prepare(workspace, self.keys);
            get_or_create(&mut self.ssh, prepare)?.verify(workspace, signed)
        } else {
            let prepare = || OpenPgp::prepare(workspace, self.keys);
            get_or_create(&mut self.openpgp, prepare)?.verify(workspace, signed)
        }
    }
}

fn get_or_create<T>(slot: &mut Option<T>, create: impl FnOnce() -> Result<T>) -> Result<&mut T> {
    let value = slot.take().map_or_else(create, Ok)?;
    Ok(slot.insert(value))
}
