//! Splits a list into numbered pages.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::server::error::HttpError;
use crate::server::parameters;

#[derive(Serialize, Deserialize)]
struct PageNumber {
    page: Option<usize>,
}

/// The part of a list that is shown. The template macro `parts::pager` renders it.
pub(super) struct Pager {
    pub(super) rows: Range<usize>,
    pub(super) total: usize,
    /// The query string of the previous page. `next` is that of the next one.
    pub(super) previous: Option<String>,
    pub(super) next: Option<String>,
}

/// Returns how many rows come before a page. Pages are numbered from 1, which is the default.
pub(super) fn offset(page: Option<usize>, size: usize) -> usize {
    page.unwrap_or(1).saturating_sub(1).saturating_mul(size)
}

impl Pager {
    pub(super) fn new(
        page: Option<usize>,
        size: usize,
        total: usize,
        query_of_page: impl Fn(usize) -> String,
    ) -> Self {
        let start = offset(page, size).min(total);
        let end = (start + size).min(total);
        Self {
            rows: start..end,
            total,
            // Count from `start`, because a live list may have shrunk so that it ends before this
            // page.
            previous: (start > 0).then(|| query_of_page(start.div_ceil(size))),
            next: (end < total).then(|| query_of_page(end / size + 1)),
        }
    }

    /// Builds the pager of a page whose only parameter is `page`.
    pub(super) fn from_query(
        query: Option<&str>,
        size: usize,
        total: usize,
    ) -> Result<Self, HttpError> {
        let PageNumber { page } = parameters::read(query)?;
        let query_of_page = |page| parameters::written(&PageNumber { page: Some(page) });
        Ok(Self::new(page, size, total, query_of_page))
    }

    pub(super) fn is_cut(&self) -> bool {
        self.rows.len() < self.total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_cover_the_list_and_one_past_its_end_leads_back() {
        let page = |number, total| {
            let pager = Pager::new(Some(number), 10, total, |page| page.to_string());
            let neighbours = [&pager.previous, &pager.next].map(|it| it.as_deref().unwrap_or("-"));
            format!("{:?} {} {}", pager.rows, neighbours.join(" "), pager.is_cut())
        };
        assert_eq!(page(1, 10), "0..10 - - false");
        assert_eq!(page(0, 11), "0..10 - 2 true");
        assert_eq!(page(2, 11), "10..11 1 - true");
        assert_eq!(page(usize::MAX, 11), "11..11 2 - true");
    }
}
