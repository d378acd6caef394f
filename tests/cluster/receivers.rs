//! An HTTP server and a mail server on loopback, which record what they receive.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;

use anthill_test_support::harness::{eventually, now, text};
use parking_lot::Mutex;
use serde_json::Value;

#[derive(Default)]
struct Inbox {
    /// Each message, with the time at which it arrived.
    received: Mutex<Vec<(f64, String)>>,
    status: AtomicU16,
    page: Mutex<String>,
}

pub(crate) struct Receiver {
    pub(crate) address: String,
    inbox: Arc<Inbox>,
}

fn lines_until(stream: &mut impl BufRead, last: &str) -> Vec<String> {
    stream.lines().map_while(Result::ok).take_while(|line| line != last).collect()
}

fn serve_http(stream: &TcpStream, inbox: &Inbox) -> std::io::Result<()> {
    let mut request = BufReader::new(stream);
    let status = inbox.status.load(Ordering::Relaxed);
    let head = lines_until(&mut request, "");
    let length = head
        .iter()
        .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    request.read_exact(&mut body)?;
    inbox.received.lock().extend((status == 200).then(|| (now(), text(&body))));
    let page = inbox.page.lock().clone();
    write!(
        &*stream,
        "HTTP/1.1 {status} -\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{page}",
        page.len()
    )
}

/// Serves one SMTP connection. A message is recorded with its recipients before it.
fn serve_mail(mut stream: &TcpStream, inbox: &Inbox) -> std::io::Result<()> {
    let mut commands = BufReader::new(stream);
    let mut lines = Vec::new();
    let mut command = String::new();
    stream.write_all(b"220 here\r\n")?;
    while commands.read_line(&mut command)? > 0 {
        if command.starts_with("RCPT") {
            lines.push(command.trim().to_owned());
        } else if command.starts_with("DATA") {
            stream.write_all(b"354 go on\r\n")?;
            lines.extend(lines_until(&mut commands, "."));
            inbox.received.lock().push((now(), lines.join("\n")));
        }
        stream.write_all(b"250 fine\r\n")?;
        command.clear();
    }
    Ok(())
}

impl Receiver {
    fn start(serve: fn(&TcpStream, &Inbox) -> std::io::Result<()>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let inbox = Arc::new(Inbox { status: 200.into(), ..Inbox::default() });
        let address = listener.local_addr().unwrap().to_string();
        let shared = inbox.clone();
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| _ = serve(&stream, &shared))
        });
        Self { address, inbox }
    }

    pub(crate) fn http() -> Self {
        Self::start(serve_http)
    }

    pub(crate) fn mail() -> Self {
        Self::start(serve_mail)
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}/secret-path", self.address)
    }

    /// Sets the HTTP response. With any status but 200, requests are not recorded.
    pub(crate) fn respond_with(&self, status: u16, page: &str) {
        *self.inbox.page.lock() = page.into();
        self.inbox.status.store(status, Ordering::Relaxed);
    }

    pub(crate) fn received(&self) -> Vec<(f64, String)> {
        self.inbox.received.lock().clone()
    }

    /// Waits for the first message that contains `words`.
    #[track_caller]
    pub(crate) fn await_message(&self, words: &str) -> (f64, String) {
        let find = || self.received().into_iter().find(|(_, message)| message.contains(words));
        eventually(&format!("a message has {words}"), || find().is_some());
        find().unwrap()
    }

    /// Returns each webhook call so far, as `ID STATE`.
    pub(crate) fn events(&self) -> Vec<String> {
        let bodies = self
            .received()
            .into_iter()
            .map(|(_, body)| serde_json::from_str::<Value>(&body).unwrap());
        bodies
            .map(|body| {
                format!("{} {}", body["id"].as_str().unwrap(), body["state"].as_str().unwrap())
            })
            .collect()
    }
}
