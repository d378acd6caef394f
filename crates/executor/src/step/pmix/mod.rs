//! PMIx, the protocol through which Open MPI's ranks find each other.
//!
//! On each node, the step daemon's `gateway` gives the ranks the address of a socket. Only when a
//! rank connects does the gateway start the `server` process, which loads libpmix. A step that is
//! not MPI therefore costs one socket, and no fault of libpmix's can reach it. The servers share
//! their ranks' data through the launcher's `exchange`, in the `messages` defined here.

mod exchange;
mod gateway;
mod library;
mod messages;
pub mod server;

pub(super) use exchange::{PmixExchange, PmixOutcome};
pub(super) use gateway::PmixGateway;
pub(super) use messages::{PmixOffer, PmixReply, PmixRequest};

/// The server's own name, which is part of the address that ranks are given.
const SERVER_NAMESPACE: &str = "anthill";
const NAMESPACE_VARIABLE: &str = "PMIX_NAMESPACE";
