//! Names that are safe to write into `/etc` and to use as a Kubernetes node name.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Lower-case labels of letters, digits and inner hyphens (RFC 1123), with no final dot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct DnsName(String);

impl DnsName {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
                && !label.starts_with('-')
                && !label.ends_with('-')
        };
        (text.len() <= 253 && text.split('.').all(is_label)).then(|| Self(text.to_ascii_lowercase()))
    }

    /// The first label, and the domain that follows it.
    pub fn split(&self) -> (&str, Option<&str>) {
        self.0.split_once('.').map_or((&self.0, None), |(host, domain)| (host, Some(domain)))
    }
}

impl TryFrom<String> for DnsName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or_else(|| format!("{text:?} is not a DNS name"))
    }
}

impl fmt::Display for DnsName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_a_final_dot_do_not_matter() {
        assert_eq!(DnsName::parse("Node-1.Lab.Example.").unwrap().split(), ("node-1", Some("lab.example")));
    }

    #[test]
    fn text_that_could_add_a_line_or_a_word_to_a_file_is_refused() {
        let (long_label, long_name) = ("a".repeat(64), "a.".repeat(128));
        for text in ["", ".", "a..b", "a b", "a\nnameserver 1", "a#b", "-a", "a-", "é", &long_label, &long_name] {
            assert_eq!(DnsName::parse(text), None, "{text:?}");
        }
    }
}
