//! One remote's folder on disk, and the files in it. Start at [`store::Cache`].
//!
//! Nothing here needs a remote's URL or credentials.

pub mod freshness;
pub mod health;
pub mod manifest;
pub mod objects;
pub mod pin;
pub mod staging;
pub mod store;
pub mod verification;
