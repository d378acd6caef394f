//! The route for the whole cluster's load over time.

use anthill_protocol::api::timeline::ClusterTimeline;
use anthill_protocol::rpc::request::Request;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use super::ApiBuilder;
use crate::server::parameters;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TimelineParameters {
    /// The start, as an instant such as `2027-03` or `-30d`. The default is the cluster's first record.
    from: Option<String>,
    /// The end, exclusive. The default is now.
    to: Option<String>,
    /// The time zone of `from` and `to`. The default is the collector's.
    zone: Option<String>,
}

pub(super) fn routes(api: &mut ApiBuilder) {
    api.json_route::<TimelineParameters, Box<ClusterTimeline>>(
        "GET /timeline",
        "The cluster's allocations, use, queue, waits and power over time",
        |_, asked| {
            let [from, to] = parameters::period(&asked.from, &asked.to, asked.zone.as_deref())?;
            Ok(Request::Timeline(
                from.unwrap_or(Timestamp::UNIX_EPOCH)..to.unwrap_or(Timestamp::MAX),
            ))
        },
    );
}
