pub mod message;
pub mod request;
pub mod validation;
