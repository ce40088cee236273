//! Parsing and formatting with no I/O: URLs and their redaction, refspecs, and hashes.

pub mod digest;
pub mod redact;
pub mod refspec;
pub mod url;
