//! Sends e-mail through the machine's SMTP server. It blocks.

use std::time::Duration;

use lettre::message::header::ContentType;
use lettre::message::{Mailbox, Message};
use lettre::{SmtpTransport, Transport};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::http::Undelivered;

const DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Mail {
    #[serde(deserialize_with = "server")]
    server: String,
    #[serde(deserialize_with = "mailbox")]
    from: Mailbox,
    /// What goes after a user's name. By default, that of `from`.
    domain: Option<String>,
}

fn server<'de, D: Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    let text = String::deserialize(value)?;
    let url = if text.contains("://") { text } else { format!("smtp://{text}") };
    let how = "write a host, or a URL such as smtps://user:password@mail.example.org";
    SmtpTransport::from_url(&url).map(|_| url.clone()).map_err(|_| D::Error::custom(how))
}

fn mailbox<'de, D: Deserializer<'de>>(value: D) -> Result<Mailbox, D::Error> {
    let how = "write an address such as anthill@example.org";
    String::deserialize(value)?.trim().parse().map_err(|_| D::Error::custom(how))
}

impl Mail {
    /// Repeats with one `id` are one message to the recipient's mail program.
    pub(crate) fn send(
        &self,
        to: &str,
        id: &str,
        subject: &str,
        body: String,
    ) -> Result<(), Undelivered> {
        let for_good = |error: &dyn std::fmt::Display| Undelivered::ForGood(error.to_string());
        let own = self.from.email.domain();
        let to = match to.contains('@') {
            true => to.to_owned(),
            false => format!("{to}@{}", self.domain.as_deref().unwrap_or(own)),
        };
        let message = Message::builder()
            .from(self.from.clone())
            .to(Mailbox::new(None, to.parse().map_err(|error| for_good(&error))?))
            .message_id(Some(format!("<{id}@{own}>")))
            .subject(format!("{:.200}", subject.replace(char::is_control, " ")))
            .header(ContentType::TEXT_PLAIN)
            .body(body)
            .map_err(|error| for_good(&error))?;
        let server = SmtpTransport::from_url(&self.server).map_err(|error| for_good(&error))?;
        match server.timeout(Some(DEADLINE)).build().send(&message) {
            Ok(_) => Ok(()),
            Err(error) if error.is_permanent() => Err(for_good(&error)),
            Err(error) => Err(Undelivered::ForNow(error.to_string())),
        }
    }
}
