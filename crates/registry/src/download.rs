//! A file from a web server, through the node's proxies and with its trusted roots.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use corten_config::{Registries, RegistryTls};
use http::header::LOCATION;
use ureq::Agent;
use url::Url;

use crate::client::settings;

const MOST_REDIRECTS: usize = 10;
const DEADLINE: Duration = Duration::from_secs(120);

/// `headers` go to the first URL's origin alone. No error quotes a URL or a header, which may hold a token.
pub fn download(registries: &Registries, first: &Url, headers: &[(&str, &str)], most_bytes: u64) -> Result<Vec<u8>> {
    let mut url = first.clone();
    for _ in 0..=MOST_REDIRECTS {
        let config = settings(registries, &url, &RegistryTls::default())?;
        let agent = Agent::from(config.max_redirects(0).timeout_global(Some(DEADLINE)).build());
        let own = headers.iter().filter(|_| url.origin() == first.origin());
        let reply = own.fold(agent.get(url.as_str()), |request, (name, value)| request.header(*name, *value)).call()?;
        if !reply.status().is_redirection() {
            ensure!(reply.status().is_success(), "the server answers {}", reply.status());
            return Ok(reply.into_body().into_with_config().limit(most_bytes).read_to_vec()?);
        }
        let next = url.join(reply.headers().get(LOCATION).context("a redirect leads nowhere")?.to_str()?)?;
        ensure!(next.scheme() == "https" || next.scheme() == url.scheme(), "the server redirects away from https");
        url = next;
    }
    bail!("the server redirects more than {MOST_REDIRECTS} times")
}
