//! Runs the steps of `docs/tutorial.md`.
//!
//! A code block that begins with a file's name is saved under that name, and a shell block is run.
//! A shell block that is followed by a text block is repeated until it prints those lines, in which
//! `…` stands for anything.

use std::os::unix::fs::symlink;

use anthill_test_support::harness::{Cluster, eventually, succeeded, text};

fn shows(output: &str, wanted: &str) -> bool {
    output.lines().any(|line| {
        let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
        let rest =
            wanted.split('…').try_fold(&*line, |rest, part| Some(rest.split_once(part.trim())?.1));
        rest.is_some_and(|rest| rest.is_empty() || wanted.ends_with('…'))
    })
}

#[test]
fn every_step_does_what_it_says() {
    let cluster = Cluster::stopped();
    let mut checked = 0;
    symlink(Cluster::binary(), cluster.path("anthill")).unwrap();
    let run = |script: &str| {
        cluster.shell(&format!("set -e; PATH=$PWD:$PATH\n{script}")).output().unwrap()
    };
    let blocks = include_str!("../../docs/tutorial.md").split("```").skip(1).step_by(2);
    let mut blocks = blocks.map(|block| block.split_once('\n').unwrap()).peekable();
    while let Some((language, block)) = blocks.next() {
        if language != "sh" {
            cluster.write(block.lines().next().unwrap().trim_start_matches(['#', '/', ' ']), block);
        } else if let Some((_, wanted)) = blocks.next_if(|(language, _)| *language == "text") {
            eventually(&format!("`{block}` prints {wanted}"), || {
                let output = text(&run(block).stdout);
                wanted.lines().all(|line| shows(&output, line))
            });
            checked += 1;
        } else {
            succeeded(run(block));
        }
    }
    assert_eq!(checked, 7);
}
