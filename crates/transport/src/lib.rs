//! Authenticated connections between Anthill's machines. This crate is internal to Anthill.
//!
//! From the lowest layer up:
//!
//! - `blocking`: runs blocking calls off the async threads.
//! - `error`: the error type of `tls` and `link`.
//! - `tls`: the cluster's certificate authority, and each machine's credentials.
//! - `link`: the QUIC endpoint, message framing, joining a cluster, the streams that carry samples,
//!   and the TCP connections of a job's steps.
//! - `mesh`: the network between collectors, with gossip, heartbeats and relayed calls.
//! - `memory_budget` and `answer_budget`: limits on the memory held by requests and by answers.
//!
//! Start with `link::Endpoint`.

pub mod answer_budget;
pub mod blocking;
pub mod error;
pub mod link;
pub mod memory_budget;
pub mod mesh;
pub mod tls;
