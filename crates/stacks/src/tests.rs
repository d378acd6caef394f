//! Tests of the recorder, the encoding and the reports, through the public interface.
