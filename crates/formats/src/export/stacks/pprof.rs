//! Writes pprof's format: a gzipped `perftools.profiles.Profile` message. The messages here have
//! only the fields that Anthill fills, and their text fields are indexes into a table of strings.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};

use anthill_protocol::api::stacks::StackReport;
use anthill_protocol::job::stacks::Frame;
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "9")]
    time_nanos: i64,
    #[prost(int64, tag = "10")]
    duration_nanos: i64,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    /// The stack's locations, innermost first.
    #[prost(uint64, repeated, tag = "1")]
    location_ids: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "5")]
    file: i64,
    /// Tells pprof that the names are already resolved. Otherwise it looks for the binary, to read
    /// its symbols.
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}

/// Fills a profile's tables, with one entry for each distinct value.
#[derive(Default)]
struct Tables {
    profile: Profile,
    string_indexes: HashMap<String, i64>,
    mapping_ids: HashMap<i64, u64>,
    function_ids: HashMap<(i64, i64), u64>,
}

impl Tables {
    fn string(&mut self, text: &str) -> i64 {
        *self.string_indexes.entry(text.into()).or_insert_with(|| {
            self.profile.strings.push(text.into());
            self.profile.strings.len() as i64 - 1
        })
    }

    fn mapping(&mut self, module: &str) -> u64 {
        let file = self.string(module);
        *self.mapping_ids.entry(file).or_insert_with(|| {
            let id = self.profile.mappings.len() as u64 + 1;
            self.profile.mappings.push(Mapping { id, file, has_functions: true });
            id
        })
    }

    fn function(&mut self, frame: &Frame) -> u64 {
        let name = self.string(&frame.name);
        let file = self.string(frame.file.as_deref().unwrap_or_default());
        *self.function_ids.entry((name, file)).or_insert_with(|| {
            let id = self.profile.functions.len() as u64 + 1;
            self.profile.functions.push(Function { id, name, file });
            id
        })
    }

    /// Adds a location, whose id is its place in the order of adding, counted from 1.
    fn add_location(&mut self, frame: &Frame) {
        let id = self.profile.locations.len() as u64 + 1;
        let mapping_id = frame.module.as_deref().map_or(0, |module| self.mapping(module));
        let line = Line { function_id: self.function(frame), line: frame.line.unwrap_or(0).into() };
        self.profile.locations.push(Location { id, mapping_id, lines: vec![line] });
    }
}

pub(super) fn write(report: &StackReport, out: &mut impl Write) -> io::Result<()> {
    let mut tables = Tables::default();
    // The format requires the first string to be empty.
    tables.string("");
    let kind = tables.string(&report.clock.to_string());
    let unit = tables.string("nanoseconds");
    // pprof takes the first mapping for the main binary.
    if let Some(root) = report.tree.nodes.first() {
        tables.mapping(&report.tree.frames[root.frame as usize].name);
    }
    report.tree.frames.iter().for_each(|frame| tables.add_location(frame));
    let mut header = Profile { sample_types: vec![ValueType { kind, unit }], ..tables.profile };
    if let Some((from, to)) = report.from.zip(report.to) {
        header.time_nanos = from.as_nanosecond() as i64;
        header.duration_nanos = to.duration_since(from).as_nanos() as i64;
    }

    // Concatenated messages are read as one, so the samples need not all be in memory at once.
    let mut packed = BufWriter::new(GzEncoder::new(out, Compression::fast()));
    packed.write_all(&header.encode_to_vec())?;
    for (stack, node) in report.tree.stacks() {
        let location_ids = stack.iter().rev().map(|&frame| u64::from(frame) + 1).collect();
        let values = vec![(node.self_seconds * 1e9).round() as i64];
        let part = Profile { samples: vec![Sample { location_ids, values }], ..Profile::default() };
        packed.write_all(&part.encode_to_vec())?;
    }
    packed.into_inner()?.finish().map(drop)
}
