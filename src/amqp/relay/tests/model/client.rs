//! A client with no reconnect code, which follows a script on channel 1.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{History, serial_in};
use crate::amqp::relay::tests::{bytes, content};
use crate::amqp::wire::{Frame, Header, Kind, Method, OwnedMethod, text};
use crate::net::Buffer;

#[derive(Clone)]
pub enum Step {
    /// Sends it, and waits for its answer.
    Call(Method<'static>),
    /// To an exchange, or to `q` if that is empty.
    Publish(&'static str, String),
    /// Until it has acked this many different messages. It fails `flaky` once.
    Work(usize),
    /// Fails the oldest that it holds, if any, or all of them.
    Fail {
        requeue: bool,
        multiple: bool,
    },
    /// Acks some of what it holds, if any.
    Ack,
    AwaitConfirms,
}

#[derive(Default)]
pub struct Client {
    pub out: Buffer,
    pub script: VecDeque<Step>,
    /// What it was led to believe is safe, by a confirm, a commit or a clean close.
    pub believed_safe: BTreeSet<String>,
    /// Why its channel was closed, if it was.
    pub channel_error: Option<String>,
    /// Its connection was closed for it.
    pub was_closed: bool,
    pending: Option<OwnedMethod>,
    latest_publish: Option<u64>,
    unconfirmed: BTreeMap<u64, String>,
    /// Published without a confirm to wait for.
    unconfirmable: Vec<String>,
    latest_tag: u64,
    /// The serial number, body and size of a message that is arriving.
    arriving: Option<(String, String, usize)>,
    /// By tag: the serial number and the body.
    held: BTreeMap<u64, (String, String)>,
    done: BTreeSet<String>,
    has_failed_once: bool,
}

impl Client {
    pub fn is_done(&self) -> bool {
        self.script.is_empty() && self.pending.is_none()
    }

    pub fn has_work(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn is_complete(&self) -> bool {
        self.arriving.is_none()
    }

    /// Takes its next step, and says whether it could.
    pub fn act(&mut self, history: &mut History) -> bool {
        let Some(step) = self.script.front().filter(|_| self.pending.is_none() && !self.was_closed).cloned() else {
            return false;
        };
        match step {
            Step::Call(method) => {
                self.pending = Some(method.into());
                self.out.push(&bytes(method));
            }
            Step::Publish(exchange, body) => {
                let exchange = exchange.as_bytes();
                self.out.push(&bytes(Method::Publish { ticket: 0, exchange, routing_key: b"q", flags: 0 }));
                self.out.push(&content(&body));
                self.latest_publish = self.latest_publish.map(|latest| latest + 1);
                match self.latest_publish {
                    Some(number) => drop(self.unconfirmed.insert(number, body)),
                    None => self.unconfirmable.push(body),
                }
            }
            Step::Work(count) if self.done.len() < count => return self.settle(history),
            Step::Ack => drop(self.settle(history)),
            Step::Fail { requeue, multiple } => {
                let last = if multiple { self.held.keys().last() } else { self.held.keys().next() };
                if let Some(&tag) = last {
                    self.held.retain(|held, _| *held > tag);
                    self.out.push(&bytes(Method::Nack { tag, flags: 2 * u8::from(requeue) + u8::from(multiple) }));
                }
            }
            Step::AwaitConfirms if !self.unconfirmed.is_empty() => return false,
            Step::Work(_) | Step::AwaitConfirms => {}
        }
        self.script.pop_front();
        true
    }

    /// Acks the oldest alone, or, when its tag is even, all that it holds at once.
    fn settle(&mut self, history: &mut History) -> bool {
        let flaky = self.held.iter().find(|(_, (_, body))| body == "flaky" && !self.has_failed_once);
        if let Some(tag) = flaky.map(|(&tag, _)| tag) {
            self.has_failed_once = self.held.remove(&tag).is_some();
            self.out.push(&bytes(Method::Reject { tag, requeue: true }));
            return true;
        }
        let (Some(&first), Some(&last)) = (self.held.keys().next(), self.held.keys().last()) else {
            return false;
        };
        let (tag, multiple) = if first % 2 == 0 { (last, true) } else { (first, false) };
        self.ack(tag, multiple, history);
        true
    }

    /// The tags and bodies of what it holds, oldest first.
    pub fn held(&self) -> Vec<(u64, String)> {
        self.held.iter().map(|(&tag, (_, body))| (tag, body.clone())).collect()
    }

    pub fn ack(&mut self, tag: u64, multiple: bool, history: &mut History) {
        for (_, (serial, body)) in self.held.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true) {
            history.acked.insert(serial);
            *history.unmatched_acks.entry(body.clone()).or_default() += 1;
            history.finished.insert(body.clone());
            self.done.insert(body);
        }
        self.out.push(&bytes(Method::Ack { tag, multiple }));
    }

    pub fn receive(&mut self, frame: Frame<'_>, history: &mut History) {
        match (frame.kind, &mut self.arriving) {
            (Kind::Heartbeat, _) => {}
            (Kind::Method, None) => self.on_method(Method::parse(frame.payload).unwrap()),
            (Kind::Header, Some((serial, _, size))) => {
                (*serial, *size) = (serial_in(frame.payload), Header::body_size(frame.payload).unwrap() as usize);
            }
            (Kind::Body, Some((_, body, _))) => body.push_str(&text(frame.payload)),
            _ => panic!("a frame is out of place"),
        }
        if let Some((serial, body, _)) = self.arriving.take_if(|(_, body, size)| body.len() == *size) {
            assert!(history.stored.contains(&body), "a body was changed");
            *history.delivered.entry(serial.clone()).or_default() += 1;
            history.seen.insert(body.clone());
            self.held.insert(self.latest_tag, (serial, body));
        }
        assert!(self.believed_safe.is_subset(&history.stored), "a message was called safe before the broker had it");
    }

    fn on_method(&mut self, method: Method<'_>) {
        if let Method::Deliver { tag, .. } | Method::GetOk { tag, .. } = method {
            self.latest_tag += 1;
            assert_eq!(tag, self.latest_tag);
            self.arriving = Some((String::new(), String::new(), usize::MAX));
        }
        match method {
            Method::Deliver { consumer, .. } => assert_eq!(consumer, b"c"),
            Method::Blocked { .. } | Method::Unblocked => {}
            Method::Ack { tag, multiple } => {
                assert!(self.unconfirmed.contains_key(&tag), "confirm {tag} is not expected");
                let covered = self.unconfirmed.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true);
                self.believed_safe.extend(covered.map(|(_, body)| body));
            }
            Method::ChannelClose { text: why, .. } => {
                self.channel_error = Some(text(why).into_owned());
                self.out.push(&bytes(Method::ChannelCloseOk));
                (self.script, self.pending, self.unconfirmable) =
                    ([Step::Call(Method::close(200, ""))].into(), None, Vec::new());
            }
            Method::Close { .. } => {
                self.out.push(&bytes(Method::CloseOk));
                self.was_closed = true;
            }
            Method::CloseOk if self.was_closed => {}
            reply => {
                let request = self.pending.take().expect("an answer came that was not asked for");
                assert!(reply.is_reply_to(request.get()), "another request's answer came");
                match request.get() {
                    Method::ConfirmSelect { .. } => self.latest_publish = Some(0),
                    Method::TxCommit | Method::Close { .. } | Method::ChannelClose { .. } => {
                        self.believed_safe.extend(self.unconfirmable.drain(..));
                    }
                    _ => {}
                }
            }
        }
    }
}
