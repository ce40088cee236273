//! Both ends of Salt's request channel, on which minions send requests to their master (port 4506).

pub mod broker;
pub mod client;
