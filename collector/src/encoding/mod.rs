//! Compresses samples. A chunk's frames become `columns`, which are encoded as a `block`: each
//! column as `deltas`, written in `gamma` codes. Floats are first turned into `decimals`.

pub(crate) mod block;
pub(crate) mod columns;
mod decimals;
mod deltas;
mod gamma;
