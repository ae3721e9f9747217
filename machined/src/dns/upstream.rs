//! Asking the upstream servers.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hickory_proto::op::{Header, Message, MessageType, ResponseCode};
use hickory_proto::serialize::binary::BinDecodable;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::question::Question;
use crate::udp;

/// How long a server has to itself before the next is asked too.
const HEAD_START: Duration = Duration::from_secs(1);
/// Under the 5 s after which resolvers give up.
const DEADLINE: Duration = Duration::from_secs(4);
pub const LARGEST_DATAGRAM: usize = 4096;

pub async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut packet = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut packet).await.map(|_| packet)
}

pub async fn write_framed(stream: &mut TcpStream, packet: &[u8]) -> io::Result<()> {
    let length = u16::try_from(packet.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), packet].concat()).await
}

pub enum Heard {
    Answer(Message),
    Truncated,
}

/// `None` for anything but a well-formed reply to this very query.
pub fn hear(query: &Message, packet: &[u8]) -> Option<Heard> {
    let header = Header::from_bytes(packet).ok()?.metadata;
    if header.id != query.metadata.id || header.message_type != MessageType::Response {
        return None;
    }
    // Some servers cut a reply in the middle of a record.
    if header.truncation {
        return Some(Heard::Truncated);
    }
    let answer = Message::from_vec(packet).ok()?;
    let is_bare_error = answer.queries.is_empty() && !is_final(&answer);
    (is_bare_error || answer.queries == query.queries).then_some(Heard::Answer(answer))
}

/// Whether there is no point in asking another server.
fn is_final(answer: &Message) -> bool {
    matches!(answer.metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain)
}

async fn exchange(server: SocketAddr, query: &Message) -> io::Result<Message> {
    let packet = query.to_vec().map_err(io::Error::other)?;
    if let Heard::Answer(answer) = udp::ask(server, &packet, LARGEST_DATAGRAM, |reply| hear(query, reply)).await? {
        return Ok(answer);
    }
    let mut stream = TcpStream::connect(server).await?;
    write_framed(&mut stream, &packet).await?;
    match hear(query, &read_framed(&mut stream).await?) {
        Some(Heard::Answer(answer)) => Ok(answer),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

async fn ask_one(server: SocketAddr, question: &Question) -> (SocketAddr, io::Result<Message>) {
    let mut query = question.for_upstream();
    let mut answer = exchange(server, &query).await;
    if answer.as_ref().is_ok_and(|answer| answer.metadata.response_code == ResponseCode::FormErr) {
        query.edns = None;
        answer = exchange(server, &query).await;
    }
    (server, answer)
}

/// The first final answer, and the servers that were asked before its own and have not replied.
pub async fn ask(servers: &[SocketAddr], question: &Question) -> Option<(Message, Vec<SocketAddr>)> {
    let search = async {
        let (mut waiting, mut replied) = (FuturesUnordered::new(), Vec::new());
        // Twice round, since a datagram can be lost.
        let mut turns = servers.iter().chain(servers);
        loop {
            waiting.extend(turns.find(|server| !replied.contains(*server)).map(|server| ask_one(*server, question)));
            // Cancel safety: the exchanges live on in `waiting`.
            let Ok(ended) = timeout(HEAD_START, waiting.next()).await else { continue };
            match ended? {
                (server, Ok(answer)) if is_final(&answer) => {
                    let earlier = servers.iter().copied().take_while(|earlier| *earlier != server);
                    return Some((answer, earlier.filter(|earlier| !replied.contains(earlier)).collect()));
                }
                (server, Ok(_)) => replied.push(server),
                (_, Err(_)) => {}
            }
        }
    };
    timeout(DEADLINE, search).await.ok()?
}
