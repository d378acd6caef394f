//! Recognises daemons that are older than this command. Such a daemon cannot read a request of a
//! new kind, and silently drops the new fields of a request that it knows.

use anthill_protocol::VERSION;
use anthill_protocol::config::rules::{QueuePolicy, RuleChange};
use anthill_protocol::rpc::request::{AdminRequest, ApiError, Request};

/// Names the part of a request that a daemon of the first release would drop, if it has one.
pub(crate) fn newer_part(request: &Request) -> Option<&'static str> {
    let (is_newer, part) = match request {
        Request::Submit { spec, .. } => (
            spec.resources.is_new_since_first_release() || !spec.resources.qos.is_empty(),
            "a job with a class of service, licenses, temporary disk space, several partitions or \
             a range of nodes",
        ),
        Request::Reserve { request, .. } => {
            (request.extent.all_cpus && !request.extent.is_whole_nodes(), "--all-cpus")
        }
        Request::Jobs(filter) => (filter.finding.is_some(), "--finding"),
        Request::Usage(query) if !query.extra_tables.is_empty() => (true, "the monthly report"),
        Request::Usage(query) => (
            query.finding.is_some() || query.then_by.is_some(),
            "a report by two keys or with --finding",
        ),
        Request::Administer { order: AdminRequest::Rule(change), .. } => {
            (has_newer_settings(change), "this setting")
        }
        _ => return None,
    };
    is_newer.then_some(part)
}

fn has_newer_settings(change: &RuleChange) -> bool {
    let newer = |policy: &QueuePolicy| {
        (policy.public_queue, policy.max_reservation_seconds, policy.booking_horizon_seconds)
    };
    match change {
        RuleChange::Account(_, Some(account)) => account.has_newer_settings(),
        RuleChange::Policy(policy) => newer(policy) != newer(&QueuePolicy::default()),
        _ => false,
    }
}

/// Replaces the decoding error of an older daemon with advice, and leaves other errors as they are.
/// `what` is the subject of the advice.
///
/// A released daemon has no error of its own for this case, so the error is recognised by its text.
pub(crate) fn explain(error: ApiError, what: &str) -> ApiError {
    let is_too_old = match &error {
        ApiError::Invalid(why) => why.starts_with("a message is unreadable: unknown variant `"),
        // A collector has passed the request on to the one that `--collector` names.
        ApiError::Unavailable(why) => why.starts_with("unknown variant `"),
        _ => false,
    };
    if !is_too_old {
        return error;
    }
    ApiError::Invalid(format!(
        "{what} needs release {VERSION}, but this machine's daemon or a collector is older and must \
         be upgraded first; `anthill status` shows each one's version"
    ))
}

#[cfg(test)]
mod tests {
    use anthill_protocol::RandomId;
    use anthill_protocol::encoding::codec;
    use anthill_protocol::job::JobSpec;
    use anthill_protocol::job::resources::Resources;
    use anthill_transport::error::LinkError;

    use super::*;

    #[test]
    fn only_a_request_that_the_daemon_does_not_know_gets_advice_to_upgrade() {
        let undecoded = codec::decode::<Request>(&codec::encode(&"FromALaterRelease")).unwrap_err();
        let forwarded = ApiError::Unavailable(undecoded.to_string());
        let direct = ApiError::Invalid(LinkError::from(undecoded).to_string());
        for error in [direct, forwarded] {
            let told = explain(error, "this command").to_string();
            assert!(told.contains("is older and must be upgraded"), "{told}");
        }
        let typing_mistake = ApiError::Invalid("line 2: unknown variant `drian`".into());
        assert_eq!(explain(typing_mistake.clone(), "this command"), typing_mistake);
    }

    #[test]
    fn only_options_that_the_first_release_would_drop_are_newer() {
        let is_newer = |resources| {
            let spec = JobSpec {
                name: "job".into(),
                resources,
                program: Default::default(),
                after: Vec::new(),
                array: None,
                is_held: false,
            };
            newer_part(&Request::Submit { id: RandomId(1), spec: spec.into() }).is_some()
        };
        assert!(!is_newer(Resources { gpus: 1, ..Resources::default() }));
        assert!(is_newer(Resources { qos: "long".into(), ..Resources::default() }));
        assert!(is_newer(Resources { tmp_bytes: Some(1), ..Resources::default() }));

        let is_newer = |policy: QueuePolicy| has_newer_settings(&RuleChange::Policy(policy));
        assert!(!is_newer(QueuePolicy { offer_seconds: 7, ..QueuePolicy::default() }));
        assert!(is_newer(QueuePolicy { max_reservation_seconds: None, ..QueuePolicy::default() }));
    }
}
