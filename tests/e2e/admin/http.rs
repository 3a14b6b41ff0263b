//! HTTP by hand, so that a test chooses every header.

use std::net::SocketAddr;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::harness::within;

pub struct Answer {
    pub status: u16,
    pub head: String,
    body: BufReader<TcpStream>,
}

pub struct Whole {
    pub status: u16,
    pub head: String,
    pub body: String,
}

/// `request` is a method and a path. The answer's body is still to be read.
pub async fn open(address: SocketAddr, request: &str, headers: &[&str], body: &str) -> Answer {
    let mut lines = vec![format!("{request} HTTP/1.0"), format!("Content-Length: {}", body.len())];
    lines.extend(headers.iter().map(ToString::to_string));
    if !headers.iter().any(|header| header.starts_with("Host:")) {
        lines.push(format!("Host: {address}"));
    }
    let mut stream = BufReader::new(TcpStream::connect(address).await.unwrap());
    stream.write_all(format!("{}\r\n\r\n{body}", lines.join("\r\n")).as_bytes()).await.unwrap();
    let mut head = String::new();
    while within(request, stream.read_line(&mut head)).await.unwrap() > "\r\n".len() {}
    Answer { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head, body: stream }
}

pub async fn ask(address: SocketAddr, request: &str, headers: &[&str]) -> Whole {
    open(address, request, headers, "").await.whole().await
}

pub async fn subscribe(address: SocketAddr, query: &str, headers: &[&str]) -> Answer {
    let answer = open(address, &format!("GET /events{query}"), headers, "").await;
    assert!(answer.head.contains("content-type: text/event-stream"), "{}", answer.head);
    answer
}

impl Answer {
    pub async fn whole(mut self) -> Whole {
        let mut body = String::new();
        within("the end of an answer", self.body.read_to_string(&mut body)).await.unwrap();
        Whole { status: self.status, head: self.head, body }
    }

    /// The data of the next server-sent event, with which its other fields must agree.
    pub async fn event(&mut self) -> Value {
        let mut frame = String::new();
        within("an event", async {
            while !(frame.contains("data: ") && frame.ends_with("\n\n")) {
                assert_ne!(self.body.read_line(&mut frame).await.unwrap(), 0, "the stream ended");
            }
        })
        .await;
        let field = |name| frame.lines().find_map(|line| line.strip_prefix(name));
        let data: Value = field("data: ").unwrap().parse().unwrap();
        assert_eq!(field("event: "), data["event"].as_str());
        assert!(field("id: ").is_none_or(|id| id.parse().ok() == data["id"].as_u64()), "{frame}");
        data
    }
}

impl Whole {
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        self.body.parse().unwrap()
    }
}
