//! Finds from a script's syntax tree which queue actions it can take.

use std::collections::BTreeSet;

use anthill_protocol::alert::{AlertAction, QueueAction};
use rhai::{AST, ASTNode, Expr, FnPtr, Stmt};

/// A function's name and its number of arguments, which is unknown for a function pointer.
type FunctionCall = (String, Option<usize>);

fn call_at(node: &ASTNode) -> Option<FunctionCall> {
    match node {
        ASTNode::Stmt(Stmt::FnCall(call, _)) | ASTNode::Expr(Expr::FnCall(call, _)) => {
            match (call.name.as_str(), &call.args[..]) {
                ("Fn", [Expr::StringConstant(name, _)]) => Some((name.to_string(), None)),
                (name, arguments) => Some((name.into(), Some(arguments.len()))),
            }
        }
        // A built-in function takes the receiver as its first argument.
        ASTNode::Expr(Expr::MethodCall(call, _)) => {
            Some((call.name.to_string(), Some(call.args.len() + 1)))
        }
        ASTNode::Expr(Expr::DynamicConstant(value, _)) => {
            Some((value.read_lock::<FnPtr>()?.fn_name().into(), None))
        }
        _ => None,
    }
}

/// The calls in the `entry_points`, and in any of the script's functions that they lead to.
fn reachable(script: &AST, entry_points: &[&str]) -> BTreeSet<FunctionCall> {
    let mut calls = BTreeSet::new();
    let mut visited = BTreeSet::new();
    let mut pending = Vec::from_iter(entry_points.iter().map(|name| name.to_string()));
    while let Some(function) = pending.pop() {
        if !visited.insert(function.clone()) {
            continue;
        }
        // In Rhai 1.27, `clone_functions_only_filtered` ignores its filter.
        let mut body = script.clone_functions_only();
        body.retain_functions(|_, _, name, _| name == function);
        body.walk(&mut |path| {
            if let Some(call) = path.last().and_then(call_at) {
                pending.push(call.0.clone());
                calls.insert(call);
            }
            true
        });
    }
    calls
}

/// Whether one of the `entry_points` can reach a call of the built-in function for `queue_action`.
pub(super) fn can_take(script: &AST, entry_points: &[&str], queue_action: &QueueAction) -> bool {
    let action = AlertAction::Queue(queue_action.clone()).name();
    let most_arguments = usize::from(matches!(queue_action, QueueAction::Drain(_)));
    let is_redefined =
        |count| script.iter_functions().any(|own| own.name == action && own.params.len() == count);
    reachable(script, entry_points).into_iter().any(|(name, arguments)| {
        name == action
            && arguments.is_none_or(|count| count <= most_arguments && !is_redefined(count))
    })
}
