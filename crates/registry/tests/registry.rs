//! Pushing to and pulling from Debian's docker-registry, on loopback.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use corten_config::{ImageRef, Mirror, Registries, RegistryAuth, RegistryTls};
use corten_pki::{Certificate, Secret};
use corten_registry::{Remote, push};
use corten_upgrade::{Manifest, Part, SigningKey, UpgradeFile};
use url::Url;

/// The user `me` with the password `secret`.
const HTPASSWD: &str = "me:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW\n";

struct Registry {
    process: Child,
    host: String,
    folder: tempfile::TempDir,
}

impl Registry {
    /// A guarded one asks for TLS and a password.
    fn start(guarded: bool) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let host = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let mut config =
            format!("version: 0.1\nstorage: {{filesystem: {{rootdirectory: data}}}}\nhttp:\n  addr: {host}\n");
        if guarded {
            config += "  tls: {certificate: crt, key: key}\nauth: {htpasswd: {realm: test, path: htpasswd}}\n";
            fs::write(folder.path().join("htpasswd"), HTPASSWD)?;
            let words = "req -x509 -newkey ed25519 -nodes -keyout key -out crt -subj /CN=test \
                -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
            ensure!(Command::new("openssl").current_dir(&folder).args(words.split(' ')).output()?.status.success());
        }
        fs::write(folder.path().join("config"), config)?;
        let log = File::create(folder.path().join("log"))?;
        let mut serve = Command::new("docker-registry");
        serve.current_dir(&folder).args(["serve", "config"]).stdout(log.try_clone()?).stderr(log);
        let registry = Self { process: serve.spawn()?, host, folder };
        let deadline = Instant::now() + Duration::from_secs(60);
        while TcpStream::connect(&registry.host).is_err() {
            ensure!(Instant::now() < deadline, "{}", fs::read_to_string(registry.folder.path().join("log"))?);
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(registry)
    }

    fn publish(&self, registries: &Registries, image: &ImageRef) -> Result<(PathBuf, String)> {
        let path = self.folder.path().join("file.upgrade");
        let mut content = vec![0; 3 << 20];
        fastrand::Rng::with_seed(1).fill(&mut content);
        let [version, flavour, architecture, kubernetes, etcd, root] = ["x"; 6].map(String::from);
        let (uki, slot_image) = (Part::describe(&content[..1000])?, Part::describe(&content[1000..])?);
        let manifest = Manifest { version, flavour, architecture, kubernetes, etcd, root, uki, slot_image };
        let key = SigningKey::from_pem(SigningKey::generate_pem()?)?;
        corten_upgrade::write(File::create(&path)?, &manifest, &key, &content[..])?;
        let digest = push(&path, image, &registries.endpoints(image.registry())[0])?;
        Ok((path, digest))
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn image(text: &str) -> Result<ImageRef> {
    text.parse().map_err(anyhow::Error::msg)
}

/// Sends every request to these hosts, in plain HTTP, and nowhere else.
fn mirrors(hosts: &[&str]) -> Result<Registries> {
    let endpoints = hosts.iter().map(|host| Url::parse(&format!("http://{host}/v2/"))).collect::<Result<_, _>>()?;
    Ok(Registries { mirrors: [("*".into(), Mirror { endpoints, skip_fallback: true })].into(), ..Default::default() })
}

fn password(text: &str) -> RegistryAuth {
    RegistryAuth::Password { username: "me".into(), password: Secret::new(text) }
}

fn refusal(registries: &Registries, image: &ImageRef) -> String {
    Remote::open(registries, image).err().map(|error| format!("{error:#}")).unwrap_or_default()
}

fn check_pull(registries: &Registries, image: &ImageRef, file: &UpgradeFile) -> Result<()> {
    let mut remote = Remote::open(registries, image)?;
    assert_eq!(remote.header.as_bytes(), file.header.as_bytes());
    UpgradeFile::check_size(remote.size, &file.chunks)?;
    let wanted = [&file.chunks[..1], &file.chunks[3..12], &file.chunks[file.chunks.len() - 1..]].concat();
    let mut taken = Vec::new();
    remote.fetch(&wanted, |stored, bytes| {
        assert!(bytes == file.read(stored)?);
        taken.push(stored);
        Ok(())
    })?;
    assert_eq!(taken, wanted);
    Ok(())
}

/// Serves each request with what `reply` makes of its head, until the tests end. Returns the host.
fn serve(mut reply: impl FnMut(&str, &str) -> Result<Vec<u8>> + Send + 'static) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let host = listener.local_addr()?.to_string();
    let own = host.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head: String = lines.map(|line| line + "\r\n").collect();
            let _ = stream.write_all(&reply(&own, &head).unwrap_or_default());
        }
    });
    Ok(host)
}

fn http(status: &str, body: &str) -> Vec<u8> {
    format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len()).into()
}

#[test]
fn tls_and_a_password_guard_a_push_and_a_pull() -> Result<()> {
    let registry = Registry::start(true)?;
    let (host, mut registries) = (registry.host.clone(), Registries::default());
    let name = image(&format!("{host}/corten:1"))?;
    assert!(refusal(&registries, &name).contains("certificate"));
    let cas = Certificate::all_from_pem(fs::read(registry.folder.path().join("crt"))?)?;
    registries.tls.insert(host.clone(), RegistryTls { cas, ..Default::default() });
    assert!(refusal(&registries, &name).contains("needs credentials"));
    registries.auth.insert(host.clone(), password("mistyped"));
    let error = refusal(&registries, &name);
    assert!(error.contains("check the credentials") && !error.contains("mistyped"), "{error}");
    registries.auth.insert(host.clone(), password("secret"));
    assert!(refusal(&registries, &name).contains("404"));

    let (path, digest) = registry.publish(&registries, &name)?;
    let file = UpgradeFile::open(&path)?;
    check_pull(&registries, &name, &file)?;
    check_pull(&registries, &image(&format!("{host}/corten@{digest}"))?, &file)
}

#[test]
fn a_pull_passes_a_failing_mirror_a_token_service_and_broken_transfers() -> Result<()> {
    let registry = Registry::start(false)?;
    let name = image("corten.test/os/corten:1")?;
    let file = UpgradeFile::open(&registry.publish(&mirrors(&[&registry.host])?, &name)?.0)?;
    let failing = serve(|_, _| Ok(http("503 Unavailable", "")))?;
    let upstream = registry.host.clone();
    let gate = serve(move |own, head| {
        if head.starts_with("GET /token?") {
            ensure!(head.contains("corten%3Apull") && head.contains("service=gate") && head.contains("bWU6c2VjcmV0"));
            return Ok(http("200 OK", r#"{"token":"pass"}"#));
        }
        if !head.contains("Bearer pass") {
            let challenge = format!(r#"WWW-Authenticate: Bearer realm="http://{own}/token",service="gate""#);
            return Ok(http(&format!("401 Unauthorized\r\n{challenge}"), ""));
        }
        let (mut stream, mut reply) = (TcpStream::connect(&upstream)?, Vec::new());
        write!(stream, "{head}Connection: close\r\n\r\n")?;
        stream.take(300_000).read_to_end(&mut reply)?;
        Ok(reply)
    })?;
    let mut registries = mirrors(&[&failing, &gate])?;
    registries.auth.insert(gate, password("secret"));
    check_pull(&registries, &name, &file)
}

#[test]
fn other_images_are_refused_and_talos_installers_by_name_alone() -> Result<()> {
    let container = r#"{"layers":[{"mediaType":"application/vnd.oci.image.layer.v1.tar","digest":"x","size":1}]}"#;
    let registries = mirrors(&[&serve(|_, _| Ok(http("200 OK", container)))?])?;
    for (name, cause) in [
        ("ghcr.io/siderolabs/installer:v1.12.6", "Talos's installer"),
        ("factory.talos.dev/metal-installer/abc:v1.12.6", "Talos's installer"),
        ("corten.test/busybox:1", "not a Corten upgrade"),
        (&format!("corten.test/corten@sha256:{}", "0".repeat(64)), "not the digest asked for"),
    ] {
        let error = refusal(&registries, &image(name)?);
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}
