//! The way to machined. Each client connection has its own, so one stalled client holds up no other.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use http::Request;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tonic::Status;

use crate::connection::{CALLS_PER_CONNECTION, SEND_BUFFER_BYTES};
use crate::grpc::{self, Body, Messages};

/// How long a call waits for a machined that is restarting.
const RESTART_GRACE: Duration = Duration::from_secs(5);
const REDIAL_PAUSE: Duration = Duration::from_millis(20);
/// How far machined may send ahead of a client.
const CALL_WINDOW_BYTES: u32 = 64 << 10;

/// With room for every call's window, so that a stalled call holds up no other.
pub fn client_builder() -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .initial_stream_window_size(CALL_WINDOW_BYTES)
        .initial_connection_window_size((CALLS_PER_CONNECTION + 1) * CALL_WINDOW_BYTES)
        .max_send_buf_size(SEND_BUFFER_BYTES);
    builder
}

pub struct Machined {
    socket: PathBuf,
    sender: Mutex<Option<SendRequest<Body>>>,
}

impl Machined {
    pub fn new(socket: PathBuf) -> Machined {
        Machined { socket, sender: Mutex::default() }
    }

    /// A call is sent once at most: machined may have acted on one that then broke off.
    pub async fn call(&self, request: Request<Body>) -> Result<Messages, Status> {
        let sender = tokio::time::timeout(RESTART_GRACE, self.sender()).await;
        let mut sender = sender.map_err(|_| Status::unavailable("machined is not running"))?;
        grpc::read_reply(sender.send_request(request).await.map_err(|_| grpc::broken_off())?)
    }

    async fn sender(&self) -> SendRequest<Body> {
        let mut current = self.sender.lock().await;
        loop {
            match &*current {
                Some(sender) if !sender.is_closed() => return sender.clone(),
                _ => *current = self.dial().await.ok(),
            }
            if current.as_ref().is_none_or(SendRequest::is_closed) {
                tokio::time::sleep(REDIAL_PAUSE).await;
            }
        }
    }

    async fn dial(&self) -> io::Result<SendRequest<Body>> {
        let stream = TokioIo::new(UnixStream::connect(&self.socket).await?);
        let (sender, connection) = client_builder().handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(sender)
    }
}
