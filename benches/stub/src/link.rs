//! A TCP relay that adds to the time of each round trip, as a network does, and counts the round trips.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::Result;

/// Reads that may be on their way at once, on one connection.
const WINDOW: usize = 256;

static ROUND_TRIPS: AtomicU64 = AtomicU64::new(0);

/// Prints the count of round trips so far for each line of its input, and ends with its input.
pub fn relay(address: SocketAddr, server: SocketAddr, delay: Duration) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || connect(&client, server, delay));
        }
    });
    for _ in io::stdin().lines() {
        println!("{}", ROUND_TRIPS.load(Relaxed));
    }
    Ok(())
}

/// The whole delay is on the way to the server. Neither end can tell, and it saves a timer for each answer.
///
/// A round trip starts with a request that is sent after the server has begun to answer the previous one. Requests
/// that follow each other with no answer between them wait for the link together, so they count once.
fn connect(client: &TcpStream, server: SocketAddr, delay: Duration) -> io::Result<()> {
    let server = &TcpStream::connect(server)?;
    [client, server].iter().try_for_each(|end| end.set_nodelay(true))?;
    let (sender, requests) = mpsc::sync_channel::<(Instant, Vec<u8>)>(WINDOW);
    let is_answered = &AtomicBool::new(true);
    thread::scope(|scope| {
        scope.spawn(move || {
            each_read(client, |bytes| {
                ROUND_TRIPS.fetch_add(is_answered.swap(false, Relaxed).into(), Relaxed);
                sender.send((Instant::now() + delay, bytes.to_vec())).is_ok()
            });
        });
        scope.spawn(move || {
            for (due, bytes) in requests {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                if !write(server, &bytes) {
                    break;
                }
            }
            server.shutdown(Shutdown::Write)
        });
        each_read(server, |bytes| {
            is_answered.store(true, Relaxed);
            write(client, bytes)
        });
        client.shutdown(Shutdown::Both)
    })
}

/// Until the socket ends, or `take` returns false.
fn each_read(mut socket: &TcpStream, mut take: impl FnMut(&[u8]) -> bool) {
    let mut buffer = [0; 16 * 1024];
    while let Ok(count @ 1..) = socket.read(&mut buffer)
        && take(&buffer[..count])
    {}
}

fn write(mut socket: &TcpStream, bytes: &[u8]) -> bool {
    socket.write_all(bytes).is_ok()
}
