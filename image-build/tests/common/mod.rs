//! A mirror on loopback, and running programs.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;

pub const IMAGE_BUILD: &str = env!("CARGO_BIN_EXE_image-build");
pub const ROOTFS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../rootfs");

pub struct Server {
    url: String,
    requests: Arc<AtomicUsize>,
}

impl Server {
    /// Serves the files under `folder` until the tests end.
    pub fn start(folder: &Path) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let server = Self { url: format!("http://{}", listener.local_addr()?), requests: Arc::default() };
        let (folder, requests) = (folder.to_owned(), server.requests.clone());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                requests.fetch_add(1, Ordering::SeqCst);
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request: String = lines.take_while(|line| !line.is_empty()).collect();
                let path = request.split(' ').nth(1).unwrap_or_default().trim_start_matches('/');
                let (status, body) = fs::read(folder.join(path)).map_or((404, Vec::new()), |body| (200, body));
                let head =
                    format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
                let _ = stream.write_all(&[head.into_bytes(), body].concat());
            }
        });
        Ok(server)
    }

    /// Makes this server every mirror of an image-build `command`.
    pub fn mirror_for<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let mirrors = ["CORTEN_DEBIAN_MIRROR", "CORTEN_SECURITY_MIRROR", "CORTEN_CONDA_MIRROR"];
        command.envs(mirrors.map(|name| (name, &self.url))).env("NO_PROXY", "127.0.0.1").env_remove("CORTEN_REFRESH")
    }

    pub fn requests(&self) -> usize {
        self.requests.load(Ordering::SeqCst)
    }
}

/// The output of a command that has to succeed.
pub fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    image_build::tools::run(&program, command)
}

/// The message of a command that has to fail.
pub fn refusal(command: &mut Command) -> String {
    format!("{:#}", run(command).expect_err("the command should fail"))
}
