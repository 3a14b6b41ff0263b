//! An HTTP service to try dependencies and forwarding against. See `docs/forwarding.md`.

mod service;

use std::io;
use std::net::SocketAddr;

use clap::Parser;

/// Serves POST /work and GET /health, failing as often as PUT /chances says
#[derive(Parser)]
struct Args {
    #[arg(default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let listener = tokio::net::TcpListener::bind(Args::parse().listen).await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, service::router()).await
}
