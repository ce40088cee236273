//! The native core of saltext-hotpath.
//!
//! Each part that replaces a piece of Salt is a module:
//!
//! - [`watch`] is the inotify beacon, and [`service`] the service beacon's state machine.
//!   [`journal`] keeps the undelivered events of all beacons.
//! - [`lock`] has git locks that end with their holder, and [`git`] the provider, which uses them.
//! - [`request`] has both ends of the request channel.
//!
//! Otherwise parts do not import each other. They share [`sys`], which deals with forks, threads
//! and file ownership, and [`msgpack`], which reads the format of Salt's messages.
//!
//! Only the private `python` module, behind the feature of that name, uses Python's API.

pub mod git;
pub mod journal;
pub mod lock;
pub mod msgpack;
pub mod request;
pub mod service;
pub mod sys;
pub mod watch;

#[cfg(feature = "python")]
mod python;

/// Settings for a property test that tries the same `cases` on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
