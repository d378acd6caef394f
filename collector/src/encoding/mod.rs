pub(crate) mod block;
pub(crate) mod columns;
mod deltas;
mod gamma;
