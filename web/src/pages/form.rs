//! A page's form of filters. It reads dates in the browser's time zone, and keeps each bad value
//! with its error, so that the page can show the form again instead of an error page.

use std::convert::Infallible;
use std::fmt::Display;

use anthill_protocol::rpc::request::{ApiError, FromResponse, Request};
use anthill_protocol::units::{self, UnitError};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::Html;
use jiff::civil::Time;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::format;
use crate::server::error::HttpError;
use crate::server::parameters;
use crate::server::state::Session;

pub(super) type FormPageResult = Result<(StatusCode, Html<String>), HttpError>;

/// The cookie in which `assets/zone.js` puts the name of the browser's time zone.
const ZONE_COOKIE: &str = "anthill-zone=";
const PERIOD_FIELDS: [&str; 3] = ["from", "to", "zone"];
/// No form has this many fields. The bound keeps the search for bad ones short.
const MAX_FIELDS: usize = 100;

pub(super) struct FilterForm {
    /// The fields that are not empty, as they were typed.
    fields: Vec<(String, String)>,
    zone: TimeZone,
    zone_name: String,
    period: [Option<Timestamp>; 2],
    /// Each error's field, which is empty if no one field is at fault, and its message.
    errors: Vec<(String, String)>,
}

impl<S: Sync> FromRequestParts<S> for FilterForm {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let lines = parts.headers.get_all(header::COOKIE).into_iter();
        let mut cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        let zone = cookies.find_map(|one| one.trim_ascii().strip_prefix(ZONE_COOKIE.as_bytes()));
        Ok(Self::new(parts.uri.query(), zone.and_then(|zone| str::from_utf8(zone).ok())))
    }
}

impl FilterForm {
    fn new(query: Option<&str>, browser_zone: Option<&str>) -> Self {
        let fields = form_urlencoded::parse(query.unwrap_or_default().as_bytes())
            .map(|(name, value)| (name.into_owned(), value.trim().to_owned()))
            .filter(|(_, value)| !value.is_empty())
            .take(MAX_FIELDS + 1)
            .collect();
        let mut form = Self {
            fields,
            zone: TimeZone::UTC,
            zone_name: "UTC".into(),
            period: [None; 2],
            errors: Vec::new(),
        };
        if form.fields.len() > MAX_FIELDS {
            form.refuse(format!("the address has more than {MAX_FIELDS} parameters"));
        }
        let typed = form.parse("zone", |name| units::parse_zone(Some(name)).map(|_| name.into()));
        // A zone that the browser knows but the collector does not is ignored. The page names the
        // zone that it used.
        let names = [typed, browser_zone.map(String::from), units::own_zone_name()];
        let mut names = names.into_iter().flatten();
        if let Some(found) = names.find_map(|it| Some((units::parse_zone(Some(&it)).ok()?, it))) {
            (form.zone, form.zone_name) = found;
        }
        form
    }

    /// Returns what was typed in a field, which may be nothing.
    pub(super) fn typed(&self, name: &str) -> &str {
        self.fields.iter().find(|field| field.0 == name).map_or("", |field| &field.1)
    }

    pub(super) fn has_filters(&self) -> bool {
        self.fields.iter().any(|(name, _)| name != "zone")
    }

    /// Parses a field unless it is empty, and notes the error if that fails.
    pub(super) fn parse<T, E: Display>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        let parsed = Some(self.typed(name)).filter(|text| !text.is_empty()).map(parse)?;
        parsed.map_err(|error| self.refuse_field(name, error)).ok()
    }

    /// Parses the number of a list's page. It is then dropped, since it is not one of the filters.
    pub(super) fn take_page_number(&mut self) -> Option<usize> {
        let number = self.parse("page", |text| text.parse().map_err(|_| "write a whole number"));
        self.fields.retain(|(name, _)| name != "page");
        number
    }

    /// Parses every field but those of the period. A bad field is left out, and its error is noted.
    pub(super) fn read<T: DeserializeOwned + Default>(&mut self) -> T {
        let mut parsed = T::default();
        let mut accepted = Vec::new();
        // Serde's error does not say which field was bad, so the fields are added one at a time.
        for field in self.fields.clone() {
            if PERIOD_FIELDS.contains(&field.0.as_str()) {
                continue;
            }
            accepted.push(field.clone());
            match serde_urlencoded::from_str(&parameters::written(&accepted)) {
                Ok(with_field) => parsed = with_field,
                Err(error) => {
                    accepted.pop();
                    self.refuse_field(&field.0, error);
                }
            }
        }
        parsed
    }

    /// Parses From and To into a start and an exclusive end. A To that names a day, a month or a
    /// year includes it. `default_from` is used only if neither is given.
    pub(super) fn period(&mut self, default_from: Option<&str>) -> [Option<Timestamp>; 2] {
        if self.typed("from").is_empty() && self.typed("to").is_empty() {
            self.fields.extend(default_from.map(|from| ("from".into(), from.into())));
        }
        let now = Timestamp::now().to_zoned_datetime(self.zone.clone());
        type Parser = fn(&str, &ZonedDateTime) -> Result<Timestamp, UnitError>;
        let parsers: [(&str, Parser); 2] =
            [("from", units::parse_instant), ("to", units::parse_inclusive_end)];
        self.period = parsers.map(|(name, parse)| self.parse(name, |text| parse(text, &now)));
        if matches!(self.period, [Some(from), Some(to)] if to <= from) {
            self.refuse_field("to", "the period must end after it starts");
        }
        self.period
    }

    pub(super) fn zone(&self) -> &TimeZone {
        &self.zone
    }

    pub(super) fn zone_name(&self) -> String {
        self.zone_name.clone()
    }

    /// Notes an error that is about no one field.
    pub(super) fn refuse(&mut self, message: impl Display) {
        self.errors.push((String::new(), format::sentence(&message.to_string())));
    }

    fn refuse_field(&mut self, name: &str, error: impl Display) {
        let message =
            format!("{name:.40} cannot be \u{201c}{:.60}\u{201d}: {error}", self.typed(name));
        self.errors.push((name.into(), format::sentence(&message)));
    }

    pub(super) fn errors(&self) -> impl Iterator<Item = &str> {
        self.errors.iter().map(|(_, message)| message.as_str())
    }

    pub(super) fn has_error_in(&self, name: &str) -> bool {
        self.errors.iter().any(|(field, _)| field == name)
    }

    pub(super) fn is_valid(&self) -> bool {
        self.errors.is_empty()
    }

    pub(super) fn status(&self) -> StatusCode {
        if self.is_valid() { StatusCode::OK } else { StatusCode::BAD_REQUEST }
    }

    /// Sends a request unless the form has an error. If the request is refused because of a typed
    /// value, the refusal becomes an error of the form.
    pub(super) async fn request<T: FromResponse>(
        &mut self,
        session: &Session,
        request: Request,
    ) -> Result<Option<T>, ApiError> {
        if !self.is_valid() {
            return Ok(None);
        }
        match session.request(request).await {
            Err(
                refusal @ (ApiError::Invalid(_) | ApiError::NoSuchNode(_) | ApiError::NoSuchJob(_)),
            ) => {
                self.refuse(refusal);
                Ok(None)
            }
            answer => answer.map(Some),
        }
    }

    /// Writes the query string of a link to a page: `others`, and the period as it was typed.
    pub(super) fn link(&self, others: &impl Serialize) -> String {
        let period = self.fields.iter().filter(|(name, _)| PERIOD_FIELDS.contains(&name.as_str()));
        with_period(others, period.map(|(name, value)| (name.as_str(), value.clone())))
    }

    /// Writes the query string of a link to the API, which has no browser's zone and whose `to` is
    /// exclusive: `others`, and the period as exact instants.
    pub(super) fn api_link(&self, others: &impl Serialize) -> String {
        let ends = ["from", "to"].into_iter().zip(self.period);
        let ends = ends.filter_map(|(name, at)| Some((name, format!("{:.0}", at?))));
        with_period(others, ends.chain([("zone", self.zone_name())]))
    }

    /// Describes the period that was used, such as `From 2027-01-01 00:00 to the end of 2027-01-31`.
    pub(super) fn describe_period(&self) -> String {
        let [from, to] = self.period.map(|at| at.map(|at| at.to_zoned_datetime(self.zone.clone())));
        let minute = |at: ZonedDateTime| at.strftime("%F %R").to_string();
        let to = to.map(|to| match to.date().yesterday() {
            Ok(last_day) if to.time() == Time::midnight() => format!("the end of {last_day}"),
            _ => minute(to),
        });
        match (from.map(minute), to) {
            (Some(from), Some(to)) => format!("From {from} to {to}"),
            (Some(from), None) => format!("From {from} until now"),
            (None, Some(to)) => format!("From the beginning to {to}"),
            (None, None) => "From the beginning until now".into(),
        }
    }
}

fn with_period<'a>(
    others: &impl Serialize,
    period: impl Iterator<Item = (&'a str, String)>,
) -> String {
    let others = parameters::written(others);
    let others = form_urlencoded::parse(others.as_bytes())
        .filter(|(name, _)| !PERIOD_FIELDS.contains(&name.as_ref()));
    form_urlencoded::Serializer::new(String::new())
        .extend_pairs(others)
        .extend_pairs(period)
        .finish()
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    const TOKYO: Option<&str> = Some("JST-9");

    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Filters {
        user: Option<String>,
        limit: Option<u32>,
    }

    #[test]
    fn dates_are_in_the_browsers_zone_unless_one_is_typed_and_to_includes_its_day() {
        let mut form = FilterForm::new(Some("from=2027-12-01&to=31+December+2027"), TOKYO);
        let expected = ["2027-11-30T15:00Z", "2027-12-31T15:00Z"].map(|at| at.parse().ok());
        assert_eq!(form.period(Some("-30d")), expected);
        assert_eq!(form.describe_period(), "From 2027-12-01 00:00 to the end of 2027-12-31");
        assert_eq!(
            form.api_link(&Filters::default()),
            "from=2027-11-30T15%3A00%3A00Z&to=2027-12-31T15%3A00%3A00Z&zone=JST-9"
        );
        let mut form = FilterForm::new(Some("to=2027-12-31+12:00&zone=UTC"), TOKYO);
        assert_eq!(form.period(Some("-30d")), [None, "2027-12-31T12:00Z".parse().ok()]);
    }

    #[test]
    fn each_bad_field_is_kept_and_named_and_the_others_are_read() {
        let mut form = FilterForm::new(Some("limit=ten&user=u1&from=soon&zone=Mars"), TOKYO);
        assert_eq!(form.read::<Filters>(), Filters { user: Some("u1".into()), limit: None });
        assert_eq!(form.period(None), [None, None]);
        assert!(["limit", "from", "zone"].iter().all(|name| form.has_error_in(name)));
        assert_eq!((form.typed("from"), form.status()), ("soon", StatusCode::BAD_REQUEST));
        assert!(form.errors().any(|error| error.starts_with("From cannot be \u{201c}soon")));

        let mut backwards = FilterForm::new(Some("from=2027-02-02&to=2027-02-01"), TOKYO);
        backwards.period(None);
        assert!(backwards.has_error_in("to"));
    }

    #[test]
    fn an_address_may_have_a_hundred_parameters() {
        let is_valid = |count| FilterForm::new(Some(&"a=1&".repeat(count)), None).is_valid();
        assert_eq!([100, 101].map(is_valid), [true, false]);
    }
}
