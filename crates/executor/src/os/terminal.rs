//! Takes control of a terminal, and reads and sets its size.

use std::io;
use std::os::fd::OwnedFd;

use rustix::termios::{Winsize, tcgetwinsize, tcsetwinsize};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// Makes standard input the controlling terminal of the session that this process leads.
pub(crate) fn set_controlling_terminal() -> io::Result<()> {
    Ok(rustix::process::ioctl_tiocsctty(io::stdin())?)
}

/// The size of the terminal on standard input, if it is one.
pub fn window_size() -> Option<WindowSize> {
    let size = tcgetwinsize(io::stdin()).ok()?;
    Some(WindowSize { rows: size.ws_row, columns: size.ws_col })
}

pub(crate) fn resize(terminal: &OwnedFd, WindowSize { rows, columns }: WindowSize) {
    let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    let _ = tcsetwinsize(terminal, size);
}
