//! Users' requests and their validation, and the messages between agents and collectors.

pub mod message;
pub mod request;
pub mod validation;
