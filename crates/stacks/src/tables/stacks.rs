//! Numbers distinct stacks. A stack is a node in a tree, so stacks share their outer frames.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::AddAssign;

use super::OTHER_FRAME;

/// The first node of every table, which is the parent of the outermost frames.
pub(crate) const EMPTY_STACK: u32 = 0;
pub(crate) const MAX_DEPTH: usize = 256;
/// How many of its outermost frames a stack keeps when it is too deep and loses its middle.
const OUTER_FRAMES: usize = 64;

/// A stack: its innermost frame, and the stack of its callers, which has a lower number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct StackNode {
    pub parent: u32,
    pub frame: u32,
}

/// The table of distinct stacks. The default hasher is safe for forged profiles, whose keys may
/// have been chosen to collide.
pub(crate) struct StackTable<S = RandomState> {
    pub nodes: Vec<StackNode>,
    index: HashMap<StackNode, u32, S>,
    pub max_nodes: usize,
}

impl<S: BuildHasher + Default> StackTable<S> {
    pub(crate) fn new(max_nodes: usize) -> Self {
        Self { nodes: vec![StackNode::default()], index: HashMap::default(), max_nodes }
    }

    /// Returns the stack in which `parent` calls `frame`. If that stack is new and the table is
    /// full, `[other]` takes the place of `frame` and of all that it calls.
    pub(crate) fn child(&mut self, parent: u32, frame: u32) -> u32 {
        let node = StackNode { parent, frame };
        if let Some(&id) = self.index.get(&node) {
            return id;
        }
        if self.nodes.len() >= self.max_nodes {
            if parent != EMPTY_STACK && self.nodes[parent as usize].frame == OTHER_FRAME {
                return parent;
            }
            if frame != OTHER_FRAME {
                return self.child(parent, OTHER_FRAME);
            }
        }
        let id = self.nodes.len() as u32;
        self.nodes.push(node);
        self.index.insert(node, id);
        id
    }

    /// Numbers a stack whose frames are given from the outermost in. If the stack is too deep,
    /// `[other]` replaces its middle.
    pub(crate) fn intern<F>(&mut self, frames: &[F], mut id_of: impl FnMut(&F) -> u32) -> u32 {
        let is_deep = frames.len() > MAX_DEPTH;
        let outer = if is_deep { &frames[..OUTER_FRAMES] } else { frames };
        let mut stack = EMPTY_STACK;
        for frame in outer {
            stack = self.child(stack, id_of(frame));
        }
        if is_deep || frames.is_empty() {
            stack = self.child(stack, OTHER_FRAME);
        }
        if is_deep {
            for frame in &frames[frames.len() - (MAX_DEPTH - OUTER_FRAMES - 1)..] {
                stack = self.child(stack, id_of(frame));
            }
        }
        stack
    }

    /// Copies the stacks in `used` from another table, with their frames renumbered by `frame_of`.
    /// Returns the new number of each stack that was copied.
    pub(crate) fn import(
        &mut self,
        source: &[StackNode],
        used: impl Iterator<Item = u32>,
        mut frame_of: impl FnMut(u32) -> u32,
    ) -> Vec<u32> {
        let mut uses = vec![0_usize; source.len()];
        used.for_each(|stack| uses[stack as usize] = 1);
        sum_upwards(source, &mut uses);
        let mut renumbered = vec![EMPTY_STACK; source.len()];
        for (id, node) in source.iter().enumerate().skip(1).filter(|&(id, _)| uses[id] > 0) {
            renumbered[id] = self.child(renumbered[node.parent as usize], frame_of(node.frame));
        }
        renumbered
    }
}

/// Turns each stack's own amount into the total of the stack and all those below it.
pub(crate) fn sum_upwards<T: AddAssign + Copy>(stacks: &[StackNode], amounts: &mut [T]) {
    for (id, node) in stacks.iter().enumerate().skip(1).rev() {
        let amount = amounts[id];
        amounts[node.parent as usize] += amount;
    }
}

/// Puts stacks in depth-first order, and keeps the order of siblings. `chosen` must hold the parent
/// of each of its stacks, apart from the empty stack.
pub(crate) fn preorder(stacks: &[StackNode], chosen: &[u32]) -> Vec<u32> {
    let mut first_child = vec![EMPTY_STACK; stacks.len()];
    let mut next_sibling = vec![EMPTY_STACK; stacks.len()];
    for &id in chosen.iter().rev() {
        let parent = stacks[id as usize].parent as usize;
        next_sibling[id as usize] = std::mem::replace(&mut first_child[parent], id);
    }
    let mut order = Vec::with_capacity(chosen.len());
    let mut pending = vec![first_child[EMPTY_STACK as usize]];
    while let Some(id) = pending.pop() {
        if id != EMPTY_STACK {
            order.push(id);
            pending.extend([next_sibling[id as usize], first_child[id as usize]]);
        }
    }
    order
}
