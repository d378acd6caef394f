//! Compresses samples. A chunk's frames become `columns`, which are encoded as a `block`: each
//! column as `deltas`, written in `gamma` codes.

pub(crate) mod block;
pub(crate) mod columns;
mod deltas;
mod gamma;
