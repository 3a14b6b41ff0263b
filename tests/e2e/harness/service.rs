//! An HTTP service whose posts a test answers one by one, and which can be told to be down.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, to_bytes};
use http::{HeaderMap, Method, Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use riprap::config::ListenerTls;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use super::{Certificate, Folder, wait_until, within};

pub struct Service {
    pub address: SocketAddr,
    scheme: &'static str,
    state: Arc<State>,
    posts: mpsc::UnboundedReceiver<Post>,
    task: JoinHandle<()>,
}

struct State {
    /// What every request gets, if it is down.
    outage: Mutex<Option<u16>>,
    probes: Mutex<Vec<HeaderMap>>,
    posts: mpsc::UnboundedSender<Post>,
}

/// Dropping it closes its connection with no answer.
#[derive(Debug)]
pub struct Post {
    pub target: String,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    pub at: Instant,
    answer: Option<oneshot::Sender<Response<Body>>>,
}

impl Service {
    pub async fn new() -> Self {
        Self::start("http", None).await
    }

    pub async fn with_tls(certificate: &Certificate) -> Self {
        let folder = Folder::new();
        let (cert, key) = (folder.write("crt", &certificate.cert_pem), folder.write("key", &certificate.key_pem));
        let settings = ListenerTls { require: true, cert: Some(cert), key: Some(key), ..ListenerTls::default() };
        Self::start("https", Some(riprap::net::tls::acceptor(&settings, b"").unwrap())).await
    }

    async fn start(scheme: &'static str, tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (sender, posts) = mpsc::unbounded_channel();
        let state = Arc::new(State { outage: Mutex::default(), probes: Mutex::default(), posts: sender });
        let address = listener.local_addr().unwrap();
        Self { address, scheme, posts, task: tokio::spawn(accept(listener, tls, state.clone())), state }
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}://{}{path}", self.scheme, self.address)
    }

    /// Probes and posts get `status` until [`Service::heal`], and the test sees none of those posts.
    pub fn go_down(&self, status: u16) {
        *self.state.outage.lock() = Some(status);
    }

    pub fn heal(&self) {
        *self.state.outage.lock() = None;
    }

    /// The headers of each `GET` so far.
    pub fn probes(&self) -> Vec<HeaderMap> {
        self.state.probes.lock().clone()
    }

    pub async fn wait_for_probes(&self, count: usize) {
        wait_until(&format!("{count} probes"), async || self.probes().len() >= count).await;
    }

    pub async fn post(&mut self) -> Post {
        within("a post", self.posts.recv()).await.unwrap()
    }

    /// Takes the next post, and answers it.
    pub async fn take(&mut self, status: u16) -> Post {
        let mut post = self.post().await;
        post.answer(status);
        post
    }

    pub async fn take_many(&mut self, count: usize, status: u16) -> Vec<Post> {
        let mut posts = Vec::new();
        for _ in 0..count {
            posts.push(self.take(status).await);
        }
        posts
    }

    /// Asserts that the test has taken every post that has arrived.
    pub fn assert_nothing_received(&mut self) {
        let post = self.posts.try_recv();
        assert!(post.is_err(), "expected no post, but got {post:?}");
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Post {
    pub fn body(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn attempt(&self) -> i64 {
        self.header("x-riprap-attempt").unwrap().parse().unwrap()
    }

    pub fn answer(&mut self, status: u16) {
        self.answer_with(status, &[], "");
    }

    pub fn answer_with(&mut self, status: u16, headers: &[(&str, &str)], body: &str) {
        let response =
            headers.iter().fold(Response::builder(), |response, &(name, value)| response.header(name, value));
        // The caller may have given up.
        let _ = self.answer.take().unwrap().send(response.status(status).body(body.to_owned().into()).unwrap());
    }
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, state: Arc<State>) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        let (tls, state) = (tls.clone(), state.clone());
        connections.spawn(async move {
            match tls {
                Some(tls) => serve(tls.accept(socket).await.ok()?, &state).await,
                None => serve(socket, &state).await,
            }
        });
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, state: &State) -> Option<()> {
    let service = service_fn(|request| respond(request, state));
    http1::Builder::new().serve_connection(TokioIo::new(stream), service).await.ok()
}

async fn respond(request: Request<Incoming>, state: &State) -> io::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let body = to_bytes(Body::new(body), usize::MAX).await.map_err(io::Error::other)?.to_vec();
    let (outage, is_probe) = (*state.outage.lock(), head.method == Method::GET);
    if is_probe {
        state.probes.lock().push(head.headers.clone());
    }
    if let Some(status) = outage.or(is_probe.then_some(200)) {
        return Ok(Response::builder().status(status).body(Body::empty()).unwrap());
    }
    let (answer, answered) = oneshot::channel();
    let post =
        Post { target: head.uri.to_string(), headers: head.headers, body, at: Instant::now(), answer: Some(answer) };
    state.posts.send(post).map_err(io::Error::other)?;
    answered.await.map_err(io::Error::other)
}
