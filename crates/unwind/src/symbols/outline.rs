//! Outlines a mangled C++ name that the demangler refuses, because it is nested too deeply, was cut
//! short, or uses a newer form. The outline has the scopes and the function, and no types.

/// Returns a name such as `Eigen::Product<…>::run`. Parts that cannot be read become an ellipsis.
pub(super) fn outline(symbol: &str) -> Option<String> {
    let encoding = symbol.strip_prefix("_Z")?;
    // A lambda or a local class starts with the name of the function that it is in.
    let name = encoding.trim_start_matches('Z');
    let mut is_whole = name.len() == encoding.len();
    let is_nested = name.starts_with('N');
    let mut rest = name.trim_start_matches(['N', 'K', 'V', 'R', 'O']);
    let mut parts: Vec<String> = Vec::new();
    while !rest.starts_with('E') {
        let Some((part, after)) = next_part(rest.trim_start_matches('L'), parts.last()) else {
            is_whole = false;
            break;
        };
        let is_template = after.starts_with('I');
        parts.push(if is_template { format!("{part}<…>") } else { part.to_owned() });
        if !is_nested && part != "std" {
            break;
        }
        rest = if is_template { after_group(after).unwrap_or_default() } else { after };
    }
    (!parts.is_empty()).then(|| parts.join("::") + if is_whole { "" } else { "::…" })
}

fn next_part<'a>(text: &'a str, previous: Option<&String>) -> Option<(String, &'a str)> {
    if let Some((name, rest)) = identifier(text) {
        let name = if name.starts_with("_GLOBAL__N") { "(anonymous namespace)" } else { name };
        return Some((name.to_owned(), rest.strip_prefix("B5cxx11").unwrap_or(rest)));
    }
    let (code, rest) = text.split_at_checked(2)?;
    let class = || Some(previous?.trim_end_matches("<…>"));
    let name = match code {
        "St" => "std".to_owned(),
        "cl" => "operator()".to_owned(),
        "C1" | "C2" => class()?.to_owned(),
        "D0" | "D1" | "D2" => format!("~{}", class()?),
        _ => return None,
    };
    Some((name, rest))
}

/// Splits off a name that is preceded by its length.
fn identifier(text: &str) -> Option<(&str, &str)> {
    let (length, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    rest.split_at_checked(length.parse().ok()?)
}

/// Skips template arguments, by matching the letters that open a group with the `E` that ends it.
/// Expressions follow other rules, so those are refused.
fn after_group(mut text: &str) -> Option<&str> {
    // Each open group says whether it is a literal, in which a type is followed by a bare number.
    let mut groups = Vec::new();
    loop {
        let after = |end: char| Some(text.split_once(end)?.1);
        let is_in_literal = groups.last() == Some(&true);
        text = match text.as_bytes() {
            [b'E', ..] => {
                groups.pop();
                // A lambda's parameters are followed by its number.
                let number = text[1..].trim_start_matches(|c: char| c.is_ascii_digit());
                number.strip_prefix('_').unwrap_or(&text[1..])
            }
            [b'L', b'a'..=b'z', ..] => after('E')?,
            [b'X' | b'D', b'T' | b't', ..] | [b'X', b'a'..=b'z', ..] => return None,
            [opener @ (b'I' | b'J' | b'N' | b'F' | b'Z' | b'X'), ..]
            | [opener @ b'L', b'N' | b'S', ..]
            | [opener @ b'U', b'l', ..] => {
                groups.push(*opener == b'L');
                &text[1..]
            }
            [b'S' | b'T' | b'A', b'0'..=b'9' | b'A'..=b'Z' | b'_', ..]
            | [b'D', b'v', ..]
            | [b'U', b't', ..] => after('_')?,
            [b'C' | b'D', b'0'..=b'9', ..] => &text[2..],
            [b'0'..=b'9', ..] if !is_in_literal => identifier(text)?.1,
            _ => text.get(1..)?,
        };
        if groups.is_empty() {
            return Some(text);
        }
    }
}
