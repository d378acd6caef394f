//! What a request handler works with: the server's shared state, and the caller's session.

use std::sync::Arc;

use anthill_protocol::alert::{AlertFilter, AlertView};
use anthill_protocol::api::listing::AlertCursor;
use anthill_protocol::rpc::request::{ApiError, FromResponse, Request};
use anthill_scheduler_bridge::{Bridge, Caller};
use anthill_transport::answer_budget::AnswerBudget;

use super::auth::Proxy;
use super::openid::OpenId;
use super::rate_limit;

/// The state that all requests share.
pub(crate) struct AppState {
    pub(crate) bridge: Arc<Bridge>,
    /// The path of the public URL, without a trailing slash. Every link begins with it.
    pub(crate) base: String,
    pub(crate) proxy: Option<Proxy>,
    pub(crate) openid: Option<OpenId>,
    pub(crate) rate_limiter: rate_limit::RateLimiter,
    pub(crate) response_budget: AnswerBudget,
}

/// An authenticated caller, with the handle through which their requests reach the bridge.
#[derive(Clone)]
pub(crate) struct Session {
    pub(crate) state: Arc<AppState>,
    pub(crate) caller: Caller,
    /// Whether the authenticating proxy vouched for this particular request.
    pub(crate) is_proxied: bool,
}

impl Session {
    pub(crate) async fn request<T: FromResponse>(&self, request: Request) -> Result<T, ApiError> {
        T::from_response(self.state.bridge.handle(&self.caller, request).await?)
    }

    /// Fetches one page of alerts, and if there are older ones, the `before` cursor that selects
    /// them.
    pub(crate) async fn alert_page(
        &self,
        filter: AlertFilter,
    ) -> Result<(Vec<AlertView>, Option<AlertCursor>), ApiError> {
        let alerts: Vec<AlertView> = self.request(Request::Alerts(filter.clone())).await?;
        let Some(next) = filter.next_page(&alerts) else { return Ok((alerts, None)) };
        let one_more = AlertFilter { last: Some(1), ..next.clone() };
        let older: Vec<AlertView> = self.request(Request::Alerts(one_more)).await?;
        Ok((alerts, next.before.filter(|_| !older.is_empty())))
    }
}
