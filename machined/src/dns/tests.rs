//! The server against dnsmasq, and its parsers against damaged packets.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use hickory_proto::op::{Message, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::{SRV, TXT};
use hickory_proto::rr::{Name, RData, Record, RecordType};

use super::question::{Question, Request};
use super::server::Server;
use super::*;
use crate::network::tests::lab::{self, Background, Lab, isolated};
use crate::udp;

const SETTINGS: &str = "/run/settings.json";

fn name(text: &str) -> Name {
    Name::from_ascii(text).unwrap()
}

fn query(text: &str, kind: RecordType) -> Vec<u8> {
    let mut message = Message::query();
    message.add_query(Query::query(name(text), kind)).to_vec().unwrap()
}

pub fn question(text: &str) -> Question {
    Request::parse(&query(text, RecordType::A), false).unwrap().question().unwrap()
}

pub fn address_answer(ttl: u32) -> Message {
    let mut answer = Message::response(0, OpCode::Query);
    answer.add_answer(Record::from_rdata(name("a.test."), ttl, IpAddr::from([192, 0, 2, 1]).into()));
    answer
}

fn upstream(last: u8) -> SocketAddr {
    ([127, 0, 1, last], PORT).into()
}

fn configure(settings: &Settings) {
    corten_node::fs::replace(Path::new(SETTINGS), &serde_json::to_vec(settings).unwrap(), 0o600, None).unwrap();
}

fn start(lab: &Lab, settings: &Settings) {
    lab::run("ip link set lo up");
    configure(settings);
    lab.within(|| Server::new(SETTINGS.into()).listen((FOR_HOST, PORT).into())).unwrap();
}

/// It gives every name under `test` the address 192.0.2.`last`.
fn dnsmasq(lab: &Lab, last: u8, options: &str) -> Background {
    lab::run(&format!("ip address add 127.0.1.{last}/32 dev lo"));
    let line = format!(
        "dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces --log-queries \
         --listen-address=127.0.1.{last} --local-ttl=300 --address=/test/192.0.2.{last} {options}"
    );
    let server = lab.background(&format!("dns{last}"), &line);
    lab.until(|| TcpStream::connect(upstream(last)).is_ok());
    server
}

/// The server runs only while the lab waits.
fn meanwhile<T: Send>(lab: &Lab, work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let worker = scope.spawn(work);
        lab.until(|| worker.is_finished());
        worker.join().unwrap()
    })
}

fn ask(lab: &Lab, text: &str, kind: RecordType) -> Message {
    let (socket, query, mut reply) = (UdpSocket::bind("127.0.0.1:0").unwrap(), query(text, kind), [0; 4096]);
    for packet in [&b"not a query"[..], &query[..query.len() - 1], &query] {
        socket.send_to(packet, (FOR_HOST, PORT)).unwrap();
    }
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let length = meanwhile(lab, || socket.recv(&mut reply).unwrap());
    assert!(length <= 512 && reply[..2] == query[..2]);
    Message::from_vec(&reply[..length]).unwrap()
}

fn answers(message: &Message) -> String {
    message.answers.iter().map(|record| record.data.to_string()).collect::<Vec<_>>().join(" ")
}

#[test]
fn answers_are_cached_and_large_ones_take_tcp() {
    isolated(|lab| {
        start(&lab, &Settings { upstreams: vec![upstream(1)], ..Settings::default() });
        let large: String = (0..12).map(|n| format!(" --txt-record=large.example,{n}{}", "x".repeat(200))).collect();
        let server = dnsmasq(&lab, 1, &format!("--address=/gone.example/ {large}"));
        assert_eq!(answers(&ask(&lab, "a.test.", RecordType::A)), "192.0.2.1");
        assert_eq!(ask(&lab, "gone.example.", RecordType::A).metadata.response_code, ResponseCode::NXDomain);
        assert!(ask(&lab, "large.example.", RecordType::TXT).metadata.truncation);
        assert_eq!(ask(&lab, "test.", RecordType::AXFR).metadata.response_code, ResponseCode::Refused);
        drop(server);

        let cached = ask(&lab, "A.tEst.", RecordType::A);
        assert_eq!((answers(&cached), cached.queries[0].name.to_ascii()), ("192.0.2.1".into(), "A.tEst.".into()));
        let whole = meanwhile(&lab, || {
            let (mut stream, query) =
                (TcpStream::connect((FOR_HOST, PORT)).unwrap(), query("large.example.", RecordType::TXT));
            stream.write_all(&[&[0, query.len().try_into().unwrap()], &query[..]].concat()).unwrap();
            stream.shutdown(std::net::Shutdown::Write).unwrap();
            let mut reply = Vec::new();
            stream.read_to_end(&mut reply).unwrap();
            Message::from_vec(&reply[2..]).unwrap()
        });
        assert_eq!(whole.answers.len(), 12);
        assert_eq!(ask(&lab, "b.test.", RecordType::A).metadata.response_code, ResponseCode::ServFail);
    });
}

#[test]
fn a_silent_upstream_is_passed_over_and_settings_change_while_it_runs() {
    isolated(|lab| {
        // The first is silent, and the second is absent.
        let mut settings = Settings { upstreams: [4, 3, 1].map(upstream).into(), ..Settings::default() };
        start(&lab, &settings);
        let (silent, _servers) = (UdpSocket::bind(upstream(4)).unwrap(), [1, 2].map(|last| dnsmasq(&lab, last, "")));
        for text in ["a.test.", "b.test."] {
            assert_eq!(answers(&ask(&lab, text, RecordType::A)), "192.0.2.1");
        }
        silent.set_nonblocking(true).unwrap();
        let mut heard = [0; 512];
        while let Ok(length) = silent.recv(&mut heard) {
            assert_eq!(Message::from_vec(&heard[..length]).unwrap().queries[0].name, name("a.test."));
        }

        // The first leads back to the server.
        settings.upstreams = vec![(FOR_HOST, PORT).into(), upstream(2)];
        settings.add_host("Static.test", ["10.0.0.7".parse().unwrap()]);
        configure(&settings);
        while answers(&ask(&lab, "a.test.", RecordType::A)) == "192.0.2.1" {}
        assert_eq!(answers(&ask(&lab, "a.test.", RecordType::A)), "192.0.2.2");
        assert_eq!(answers(&ask(&lab, "static.test.", RecordType::A)), "10.0.0.7");
        assert_eq!(answers(&ask(&lab, "static.test.", RecordType::AAAA)), "");
        assert_eq!(answers(&ask(&lab, "7.0.0.10.in-addr.arpa.", RecordType::PTR)), "static.test.");
    });
}

#[test]
fn neither_neighbours_nor_strangers_are_served_and_it_never_forwards_to_itself() {
    let store = Store::default();
    let own = NodeAddress { all: vec!["192.168.1.5".parse().unwrap()], ..NodeAddress::default() };
    store.put(NodeAddress::ID, own);
    store.put(
        "eth0",
        AddressStatus { address: "192.168.1.5/24".parse().unwrap(), link_name: "eth0".into(), managed: true },
    );
    let servers = ["127.0.0.53", "::ffff:169.254.116.108", "192.168.1.1"].map(|it| it.parse().unwrap()).into();
    let resolvers = ResolverStatus { servers, ..ResolverStatus::default() };
    let settings = settings(&crate::machine_config::tests::new_config(), &resolvers, &store);
    assert_eq!(settings.upstreams, ["192.168.1.1:53".parse().unwrap()]);
    let clients = ["127.0.0.1", "10.244.3.4", "10.0.9.9", "192.168.1.5", "192.168.1.6", "169.254.0.9", "203.0.113.1"];
    assert_eq!(clients.map(|it| settings.serves(it.parse().unwrap())), [true, true, true, true, false, false, false]);
}

#[test]
fn damaged_packets_never_panic_and_never_pass_for_another_answer() {
    let (asked, mut random) = (question("a.test."), fastrand::Rng::with_seed(1));
    let (sent, mut answer) = (asked.for_upstream(), address_answer(60));
    (answer.metadata.id, answer.queries, answer.edns) = (sent.metadata.id, sent.queries.clone(), sent.edns.clone());
    let extras = [
        RData::TXT(TXT::try_new([&b"text"[..]].into_iter()).unwrap()),
        RData::SRV(SRV::new(1, 1, 1, name("b.a.test."))),
    ];
    answer.add_additionals(extras.map(|data| Record::from_rdata(name("a.test."), 60, data)));
    let (client, mut cache) = (Request::parse(&sent.to_vec().unwrap(), false).unwrap(), cache::Cache::default());
    let (mut replies, mut answers) = (0, 0);
    for original in [&sent, &answer].map(|message| message.to_vec().unwrap()).iter().cycle().take(40_000) {
        let packet = udp::tests::damaged(original, &mut random);
        if let Some(request) = Request::parse(&packet, false) {
            let records = request.question().ok().and_then(|it| Settings::default().host_records(&it.query));
            let reply = request.reply_with(ResponseCode::NoError, records.unwrap_or_default());
            assert!(reply.is_none_or(|reply| reply.len() <= packet.len() && reply[..2] == packet[..2]));
            replies += 1;
        }
        if let Some(upstream::Heard::Answer(mut heard)) = upstream::hear(&sent, &packet) {
            assert!(heard.metadata.id == sent.metadata.id && heard.queries.iter().all(|it| *it == asked.query));
            cache.store(&asked, &mut heard, Instant::now());
            assert!(client.reply(heard).is_none_or(|reply| reply.len() <= 1232));
            answers += 1;
        }
    }
    assert!(replies > 1000 && answers > 1000, "{replies} and {answers}");
}
