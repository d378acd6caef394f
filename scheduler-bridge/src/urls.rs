//! The addresses of the collectors' web pages.

use anthill_protocol::config::settings::CollectorEntry;
use anthill_protocol::{JobId, https_url};

pub(crate) struct Urls {
    /// The URL of this collector's web interface, without a trailing slash.
    pub(crate) base: String,
    pub(crate) pages_port: u16,
}

impl Urls {
    pub(crate) fn job(&self, id: JobId) -> String {
        format!("{}/jobs/{id}", self.base)
    }

    /// Returns the URL of any collector's web interface. The port is that of the collector's
    /// address, unless the site has moved it, in which case it is assumed to be the same as ours.
    pub(crate) fn collector(&self, collector: &CollectorEntry) -> String {
        https_url(&https_url(&collector.url, collector.address.port), self.pages_port)
    }
}
