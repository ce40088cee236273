//! The transports: listing a remote's refs, and downloading its objects into a staging repository.
//!
//! The layers above reach a remote only through [`Transport`], and watch and abort the transfer
//! through [`FetchControl`]. Nothing here publishes, takes the update lock or decides what to keep.
//!
//! [`cli`] is the `git` transport. The `builtin` one is [`session`] for a server, and [`local`] for a
//! path.

mod cli;
mod control;
mod known_hosts;
mod libgit2;
mod libssh2;
mod local;
mod request;
mod resolve;
mod session;
mod stream;
mod transport;
mod wants;

pub use cli::Scope;
pub use control::{AbortReason, FetchControl, Progress};
pub use libgit2::init;
pub use request::PackRequest;
pub use transport::Transport;
