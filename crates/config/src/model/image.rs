//! References to container images.

use std::fmt;
use std::str::FromStr;

/// `repository[:tag][@digest]`. It prints as it was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageRef {
    /// With the registry, if one was named.
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<String>,
}

/// The images that generated configs name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StockImage {
    Kubelet,
    ApiServer,
    ControllerManager,
    Scheduler,
    Proxy,
    CoreDns,
}

impl StockImage {
    pub fn repository(self) -> &'static str {
        match self {
            Self::Kubelet => "ghcr.io/siderolabs/kubelet",
            Self::ApiServer => "registry.k8s.io/kube-apiserver",
            Self::ControllerManager => "registry.k8s.io/kube-controller-manager",
            Self::Scheduler => "registry.k8s.io/kube-scheduler",
            Self::Proxy => "registry.k8s.io/kube-proxy",
            Self::CoreDns => "registry.k8s.io/coredns/coredns",
        }
    }

    /// Where a config names it.
    pub(crate) fn key(self) -> [&'static str; 3] {
        match self {
            Self::Kubelet => ["machine", "kubelet", "image"],
            Self::ApiServer => ["cluster", "apiServer", "image"],
            Self::ControllerManager => ["cluster", "controllerManager", "image"],
            Self::Scheduler => ["cluster", "scheduler", "image"],
            Self::Proxy => ["cluster", "proxy", "image"],
            Self::CoreDns => ["cluster", "coreDNS", "image"],
        }
    }

    /// `version` may have a leading `v`.
    pub fn at(self, version: &str) -> ImageRef {
        let tag = format!("v{}", version.strip_prefix('v').unwrap_or(version));
        ImageRef { repository: self.repository().to_owned(), tag: Some(tag), digest: None }
    }
}

impl ImageRef {
    /// Whether this is the stock name at `version`. A digest asks for exact bytes, so it never is.
    pub fn is_stock(&self, image: StockImage, version: &str) -> bool {
        *self == image.at(version)
    }
}

impl FromStr for ImageRef {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let (repository, tag) = match name.rsplit_once(':') {
            Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
            _ => (name, None),
        };
        let is_word = |word: &str, punctuation: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        };
        let is_digest = |digest: &str| {
            digest
                .strip_prefix("sha256:")
                .is_some_and(|hex| hex.len() == 64 && hex.bytes().all(|b| b.is_ascii_hexdigit()))
        };
        let valid = repository.len() <= 255
            && repository
                .split('/')
                .enumerate()
                .all(|(at, part)| is_word(part, if at == 0 { "._-:[]" } else { "._-" }))
            && tag.is_none_or(|tag| tag.len() <= 128 && is_word(tag, "._-"))
            && digest.is_none_or(is_digest);
        if !valid {
            return Err("expected an image reference, such as registry.example.com/name:v1.2.3");
        }
        Ok(Self { repository: repository.to_owned(), tag: tag.map(str::to_owned), digest: digest.map(str::to_owned) })
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        if let Some(tag) = &self.tag {
            write!(f, ":{tag}")?;
        }
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}
