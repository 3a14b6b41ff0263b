//! Both ends of a Postgres connection, each at the cost of one read and one write for a query, and a slow link.

mod link;
mod load;
mod server;
mod wire;

use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: stub serve PORT
       stub load PORT CLIENTS DATABASE PASSWORD USER...
       stub link PORT SERVER_PORT MICROSECONDS";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> Result<()> {
    let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    match *arguments {
        ["serve", port] => server::serve(loopback(port.parse()?)),
        ["load", port, clients, database, password, ref users @ ..] if !users.is_empty() => {
            load::obey(&load::Login { address: loopback(port.parse()?), database, password, users }, clients.parse()?)
        }
        ["link", port, server, delay] => {
            link::relay(loopback(port.parse()?), loopback(server.parse()?), Duration::from_micros(delay.parse()?))
        }
        _ => Err(USAGE.into()),
    }
}
