//! A join token as its holder has it: `corten1.ID.REST`, where the rest is a protobuf message in base64url.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use corten_pki::{Certificate, Secret};
use prost::Message;

use super::Refused;

const PREFIX: &str = "corten1";
const MAX_BYTES: usize = 8 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct TokenText {
    pub id: String,
    pub secret: Secret,
    /// Where control planes were when it was made, as names or addresses.
    pub hosts: Vec<String>,
    /// `machine.ca`. The secret is shown only to a control plane of that CA.
    pub ca: Certificate,
}

#[derive(Message)]
struct Rest {
    #[prost(string, tag = "1")]
    secret: String,
    #[prost(string, repeated, tag = "2")]
    hosts: Vec<String>,
    /// Last, so that a token which is cut short does not parse.
    #[prost(bytes = "vec", tag = "3")]
    ca: Vec<u8>,
}

impl TokenText {
    pub fn encode(&self) -> Secret {
        let rest =
            Rest { secret: self.secret.expose().to_owned(), hosts: self.hosts.clone(), ca: self.ca.der().to_vec() };
        Secret::new(format!("{PREFIX}.{}.{}", self.id, BASE64_URL_SAFE_NO_PAD.encode(rest.encode_to_vec())))
    }

    /// It passes over white space, which terminals and mail put into long lines.
    pub fn parse(text: &str) -> Result<Self, Refused> {
        let parse = || {
            let text = (text.len() <= MAX_BYTES).then(|| text.replace(char::is_whitespace, ""))?;
            let (id, rest) = text.strip_prefix(PREFIX)?.strip_prefix('.')?.split_once('.')?;
            let Rest { secret, hosts, ca } = Rest::decode(&BASE64_URL_SAFE_NO_PAD.decode(rest).ok()?[..]).ok()?;
            Some(Self { id: id.to_owned(), secret: Secret::new(secret), hosts, ca: Certificate::from_der(&ca).ok()? })
        };
        parse().ok_or_else(|| {
            Refused("this is not a whole join token; copy all that `osctl token create` printed".to_owned())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_wrapping_and_no_part_of_it_passes_for_the_whole() {
        let ca = corten_pki::Identity::self_signed(&[]).unwrap().certificate;
        let token = TokenText { id: "ab".to_owned(), secret: Secret::new("cd"), hosts: vec!["fd00::1".to_owned()], ca };
        let text = token.encode();
        let (start, end) = text.expose().split_at(80);
        assert_eq!(TokenText::parse(&format!(" {start}\r\n{end}\n")).unwrap(), token);
        assert!((0..text.expose().len()).all(|length| TokenText::parse(&text.expose()[..length]).is_err()));
    }
}
