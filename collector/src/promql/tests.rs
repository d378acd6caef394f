//! Tests of PromQL over a lone collector's store.
