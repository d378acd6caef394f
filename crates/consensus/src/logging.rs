//! Names a command, request or order in a log without showing its contents.

use std::fmt::{self, Debug, Write};

/// Returns the name of the variant of an enum that derives `Debug`. The fields are left out,
/// because they may hold a token, a script or an environment.
pub fn variant_name(value: &impl Debug) -> String {
    /// Keeps the first piece of text, and then fails so that the rest is never formatted.
    struct FirstPiece(String);

    impl Write for FirstPiece {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.extend(text.chars().take_while(char::is_ascii_alphanumeric));
            Err(fmt::Error)
        }
    }

    let mut name = FirstPiece(String::new());
    let _ = write!(name, "{value:?}");
    name.0
}

#[cfg(test)]
mod tests {
    use anthill_protocol::rpc::request::Request;

    use super::*;

    #[test]
    fn a_variant_is_named_without_its_fields() {
        assert_eq!(variant_name(&Request::Status), "Status");
        assert_eq!(variant_name(&Some("secret")), "Some");
        let token = Request::Token { lifetime_seconds: 1, administers: true, name: None };
        assert_eq!(variant_name(&token), "Token");
    }
}
