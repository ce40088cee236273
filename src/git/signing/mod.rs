//! Checks the signatures of commits and tags against the keys that the operator has listed.
//!
//! [`Signers`] is the setting, [`Keys`] is what its files hold now, and a [`Verifier`] judges one
//! object at a time. The cryptography is that of `ssh-keygen` and `gpg`, which are called as git
//! calls them. `docs/internals/signed-commits.md` has the design.

mod keys;
mod openpgp;
mod signature;
mod ssh;
mod verifier;
mod workspace;

pub use keys::{Keys, Signers};
pub use verifier::{NOT_SIGNED, Verifier};
pub use workspace::{Verdict, WORKSPACE_PREFIX};
