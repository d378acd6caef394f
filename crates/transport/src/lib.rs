pub mod answer_budget;
pub mod blocking;
pub mod error;
pub mod link;
pub mod memory_budget;
pub mod mesh;
pub mod tls;
