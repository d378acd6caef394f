//! Sends e-mail through the SMTP server in this machine's configuration. Sending blocks.

use std::time::Duration;

use lettre::message::header::ContentType;
use lettre::message::{Mailbox, Message};
use lettre::{SmtpTransport, Transport};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::http::DeliveryError;

const SMTP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MailConfig {
    #[serde(deserialize_with = "server")]
    server: String,
    #[serde(deserialize_with = "mailbox")]
    from: Mailbox,
    /// The domain appended to a bare user name. The default is that of `from`.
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

impl MailConfig {
    /// Sends one message. `id` becomes its Message-ID, so the recipient's mail program treats
    /// retries as one message.
    pub(crate) fn send(
        &self,
        to: &str,
        id: &str,
        subject: &str,
        body: String,
    ) -> Result<(), DeliveryError> {
        let permanent = |error: &dyn std::fmt::Display| DeliveryError::Permanent(error.to_string());
        let own = self.from.email.domain();
        let domain = self.domain.as_deref().unwrap_or(own);
        let to = if to.contains('@') { to.to_owned() } else { format!("{to}@{domain}") };
        let message = Message::builder()
            .from(self.from.clone())
            .to(Mailbox::new(None, to.parse().map_err(|error| permanent(&error))?))
            .message_id(Some(format!("<{id}@{own}>")))
            .subject(format!("{:.200}", subject.replace(char::is_control, " ")))
            .header(ContentType::TEXT_PLAIN)
            .body(body)
            .map_err(|error| permanent(&error))?;
        let server = SmtpTransport::from_url(&self.server).map_err(|error| permanent(&error))?;
        match server.timeout(Some(SMTP_TIMEOUT)).build().send(&message) {
            Ok(_) => Ok(()),
            Err(error) if error.is_permanent() => Err(permanent(&error)),
            Err(error) => Err(DeliveryError::Transient(error.to_string())),
        }
    }
}
