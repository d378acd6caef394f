//! Turns a program's output into the plain text that a terminal would be left showing.

use anstyle_parse::{DefaultCharAccumulator, Params, Parser, Perform};

const BACKSPACE: u8 = 8;

/// A terminal of unlimited size, with only the movements that progress bars use.
#[derive(Default)]
struct Screen {
    lines: Vec<Vec<char>>,
    row: usize,
    column: usize,
}

impl Screen {
    fn line(&mut self) -> &mut Vec<char> {
        if self.lines.len() <= self.row {
            self.lines.resize(self.row + 1, Vec::new());
        }
        &mut self.lines[self.row]
    }
}

impl Perform for Screen {
    fn print(&mut self, letter: char) {
        if letter.is_control() && letter != '\t' {
            return;
        }
        // The cursor never passes a line's end, so that the text cannot outgrow its input.
        let column = self.column.min(self.line().len());
        match self.line().get_mut(column) {
            Some(old) => *old = letter,
            None => self.line().push(letter),
        }
        self.column = column + 1;
    }

    fn execute(&mut self, byte: u8) {
        match byte {
            b'\n' => {
                (self.row, self.column) = (self.row + 1, 0);
                self.line();
            }
            b'\r' => self.column = 0,
            b'\t' => self.print('\t'),
            BACKSPACE => self.column = self.column.saturating_sub(1),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, parameters: &Params, _: &[u8], _: bool, action: u8) {
        let first = usize::from(parameters.iter().flatten().next().copied().unwrap_or(0));
        let count = first.max(1);
        let (up, last) = (self.row.saturating_sub(count), self.lines.len().saturating_sub(1));
        let column = self.column;
        match action {
            b'A' => self.row = up,
            b'B' => self.row = last.min(self.row + count),
            b'C' => self.column = column.saturating_add(count),
            b'D' => self.column = column.saturating_sub(count),
            b'F' => (self.row, self.column) = (up, 0),
            b'G' => self.column = count - 1,
            b'K' if first == 0 => self.line().truncate(column),
            b'K' => self.line().clear(),
            b'J' if first == 0 => {
                self.line().truncate(column);
                self.lines.truncate(self.row + 1);
            }
            _ => {}
        }
    }
}

/// Removes colours and other control codes, and keeps only the last state of a redrawn line.
pub fn plain_text(output: &str) -> String {
    let mut screen = Screen::default();
    let mut parser = Parser::<DefaultCharAccumulator>::new();
    // A line feed ends any unfinished code, which could otherwise swallow the rest of the log.
    for line in output.split_inclusive('\n') {
        for byte in line.trim_end_matches('\n').bytes() {
            parser.advance(&mut screen, byte);
        }
        if line.ends_with('\n') {
            screen.execute(b'\n');
            parser = Parser::default();
        }
    }
    Vec::from_iter(screen.lines.iter().map(String::from_iter)).join("\n")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn colours_go_and_a_progress_bar_keeps_its_last_state() {
        for (output, shown) in [
            ("plain\ttext é🔥\n\nend", "plain\ttext é🔥\n\nend"),
            ("\x1b[1;31merror\x1b[0m: no\n", "error: no\n"),
            ("a\r\nb\r\n", "a\nb\n"),
            ("  1%\r 50%\r100%\ndone\n", "100%\ndone\n"),
            ("downloading\r\x1b[Kdone\n", "done\n"),
            ("downloading\x1b[2K\x1b[1Gdone", "done"),
            ("wait |\x08/\x08-\x07\0", "wait -"),
            ("a 1%\nb 1%\n\x1b[2Aa 9%\nb 8%\n", "a 9%\nb 8%\n"),
            ("\x1b]8;;https://example.org\x1b\\link\x1b]8;;\x1b\\\n", "link\n"),
            ("\x1b]0;unfinished\nerror\n", "\nerror\n"),
        ] {
            assert_eq!(plain_text(output), shown, "{output:?}");
        }
    }

    proptest! {
        #[test]
        fn the_text_has_no_control_codes_and_is_no_longer_than_the_output(
            output in "(\x1b\\[[0-9]{0,5}[A-Km]|[\r\n\x08\x1b\x7fab]){0,60}",
        ) {
            let text = plain_text(&output);
            prop_assert!(text.len() <= output.len());
            prop_assert!(text.chars().all(|letter| letter == '\n' || !letter.is_control()));
        }
    }
}
