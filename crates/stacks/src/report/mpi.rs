//! The time in MPI, by call and call site.

use std::collections::BTreeMap;

use anthill_protocol::api::stacks::{Clock, MpiCallRow};
use anthill_protocol::job::stacks::{Activity, CodeKind, Frame, FrameKind};

use super::{Query, share};

pub(super) fn rows(query: &Query) -> impl ExactSizeIterator<Item = MpiCallRow> {
    let profile = query.profile;
    let mut stack_seconds = vec![0.0; profile.stacks.len()];
    for row in query.rows_on(Clock::Wall).filter(|row| row.activity() == Activity::Mpi) {
        row.cells().for_each(|(cell, seconds)| stack_seconds[cell.stack as usize] += seconds);
    }
    let calls =
        profile.innermost(|frame| frame.code == CodeKind::Mpi && frame.kind != FrameKind::Note);
    let is_function = |&frame: &u32| {
        !matches!(profile.frames[frame as usize].kind, FrameKind::Command | FrameKind::Note)
    };
    // A program such as LAMMPS is a library with a small `main`, which would be every call's site.
    let is_telling = |&frame: &u32| {
        let Frame { name, kind, .. } = &*profile.frames[frame as usize];
        *kind == FrameKind::Python || !(name == "main" || name.contains("+0x"))
    };
    let mut sites = BTreeMap::<(&str, Option<u32>), f64>::new();
    for (stack, seconds) in stack_seconds.into_iter().enumerate().filter(|&(_, time)| time > 0.0) {
        let name =
            query.frame_of(calls[stack]).map_or("MPI", |id| &profile.frames[id as usize].name);
        let caller = profile.stacks[calls[stack] as usize].parent;
        let site = query.frame_of(query.program_stacks[caller as usize]).filter(is_telling);
        let site = site.or_else(|| query.frame_of(caller).filter(is_function));
        *sites.entry((name, site)).or_default() += seconds;
    }
    let mut sites = Vec::from_iter(sites);
    sites.sort_by(|a, b| b.1.total_cmp(&a.1));
    sites.into_iter().map(|((name, site), seconds)| MpiCallRow {
        name: name.into(),
        call_site: site.map(|frame| Frame::clone(&profile.frames[frame as usize])),
        seconds,
        fraction: share(seconds, query.wall_seconds),
    })
}
