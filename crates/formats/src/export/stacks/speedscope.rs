//! Writes speedscope's JSON format, as one sampled profile in which each stack has a weight.

use std::io::{self, Write};

use anthill_protocol::api::stacks::CallTree;
use serde::{Serialize, Serializer};

use super::merge_frames;

const SCHEMA: &str = "https://www.speedscope.app/file-format-schema.json";

#[derive(Serialize)]
struct File<'a> {
    #[serde(rename = "$schema")]
    schema: &'a str,
    name: &'a str,
    exporter: &'a str,
    shared: Shared<'a>,
    profiles: [Profile<'a>; 1],
}

#[derive(Serialize)]
struct Shared<'a> {
    frames: Vec<Frame<'a>>,
}

#[derive(Serialize)]
struct Frame<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Profile<'a> {
    r#type: &'a str,
    name: &'a str,
    unit: &'a str,
    start_value: f64,
    end_value: f64,
    #[serde(serialize_with = "serialize_stacks")]
    samples: &'a CallTree,
    weights: Vec<f64>,
}

fn serialize_stacks<S: Serializer>(tree: &&CallTree, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(tree.stacks().map(|(stack, _)| stack))
}

pub(super) fn write(tree: &CallTree, name: &str, out: &mut impl Write) -> io::Result<()> {
    // Merge the lines of each function, or speedscope would show every line as a function of its
    // own.
    let tree = merge_frames(tree, |frame| (&frame.name, &frame.module, &frame.file));
    let frames = tree.frames.iter().map(|frame| Frame {
        name: &frame.name,
        file: frame.file.as_deref().or(frame.module.as_deref()),
        line: frame.line,
    });
    let weights: Vec<f64> = tree.stacks().map(|(_, node)| node.self_seconds).collect();
    let profile = Profile {
        r#type: "sampled",
        name,
        unit: "seconds",
        start_value: 0.0,
        end_value: weights.iter().sum(),
        samples: &tree,
        weights,
    };
    let shared = Shared { frames: frames.collect() };
    let file = File { schema: SCHEMA, name, exporter: "Anthill", shared, profiles: [profile] };
    serde_json::to_writer(&mut *out, &file)?;
    writeln!(out)
}
