pub mod clustercockpit;
pub mod export;
pub mod prometheus;
