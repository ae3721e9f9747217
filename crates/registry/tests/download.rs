//! Downloads from servers on loopback.

#![cfg(test)]

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread::{self, JoinHandle};

use corten_config::Registries;
use url::Url;

/// Answers one request, and gives its head.
fn serve(reply: String) -> (Url, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/file", listener.local_addr().unwrap()).parse().unwrap();
    let server = thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        let head = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        stream.write_all(format!("HTTP/1.1 {reply}").as_bytes()).unwrap();
        head
    });
    (url, server)
}

#[test]
fn headers_do_not_follow_a_redirect_to_another_server() {
    let (other, second) = serve("200 OK\r\n\r\ncontent".to_owned());
    let (url, first) = serve(format!("302 Found\r\nLocation: {other}\r\n\r\n"));
    assert_eq!(corten_registry::download(&Registries::default(), &url, &[("token", "a")], 100).unwrap(), b"content");
    let has_token = |server: JoinHandle<Vec<String>>| server.join().unwrap().contains(&"token: a".to_owned());
    assert_eq!([first, second].map(has_token), [true, false]);
}

#[test]
fn a_refusal_and_an_oversized_file_are_errors() {
    for reply in ["404 Not Found\r\n\r\n", "200 OK\r\n\r\n0123456789"] {
        assert!(corten_registry::download(&Registries::default(), &serve(reply.to_owned()).0, &[], 5).is_err());
    }
}
