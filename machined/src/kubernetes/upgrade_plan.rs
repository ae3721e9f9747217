//! Which images an upgrade of Kubernetes changes, and whether it may. No I/O.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, ensure};
use corten_config::ImageRef;

use crate::containers::Component;

/// How many minor versions the kubelet and kube-proxy may be behind the API server.
const NODE_SKEW: u32 = 3;
/// Variants of the stock kubelet image, which a new tag keeps.
const VARIANTS: [&str; 2] = ["-fat", "-slim"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    minor: u32,
    patch: u32,
}

impl Version {
    /// From a tag or a report such as `v1.34.3-rc.1+build`.
    pub fn without_suffix(text: &str) -> Option<Self> {
        text.split(['-', '+']).next()?.parse().ok()
    }
}

impl FromStr for Version {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let parse = || {
            let (minor, patch) = text.strip_prefix('v').unwrap_or(text).strip_prefix("1.")?.split_once('.')?;
            Some(Self { minor: minor.parse().ok()?, patch: patch.parse().ok()? })
        };
        parse().with_context(|| format!("{text:?} is not a Kubernetes version such as 1.34.3"))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}.{}", self.minor, self.patch)
    }
}

/// A part of an upgrade. On several nodes each part is done everywhere before the next begins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Whole,
    Fetch,
    ApiServer,
    Controllers,
    Node,
}

impl Stage {
    pub fn restarts(self, component: Component) -> bool {
        self == Self::Whole
            || self
                == match component {
                    Component::ApiServer => Self::ApiServer,
                    Component::ControllerManager | Component::Scheduler => Self::Controllers,
                    Component::Kubelet | Component::Proxy => Self::Node,
                }
    }
}

/// What other nodes run, by their names.
#[derive(Default)]
pub struct Others {
    pub api_servers: Vec<(String, Version)>,
    pub kubelets: Vec<(String, Version)>,
}

/// Whether `component` may move to `to` on this node.
pub fn check_skew(component: Component, to: Version, others: &Others) -> anyhow::Result<()> {
    let name = component.name();
    for (node, version) in &others.api_servers {
        let is_fine =
            if component == Component::ApiServer { version.minor.abs_diff(to.minor) <= 1 } else { *version >= to };
        ensure!(is_fine, "{name} cannot move to {to} while the API server of {node} is at {version}");
    }
    for (node, version) in others.kubelets.iter().filter(|_| component == Component::ApiServer) {
        ensure!(
            version.minor + NODE_SKEW >= to.minor,
            "{name} cannot move to {to} while the kubelet of {node} is at {version}"
        );
    }
    Ok(())
}

#[derive(Debug)]
pub struct Step {
    pub component: Component,
    pub version: Version,
    pub old: ImageRef,
    /// The same as `old` where an earlier run has been.
    pub new: ImageRef,
}

fn step(component: Component, old: ImageRef, to: Version) -> anyhow::Result<Step> {
    let (name, tag) = (component.name(), old.tag.as_deref().unwrap_or_default());
    let version = Version::without_suffix(tag)
        .with_context(|| format!("{old} has no version in its tag; give {name}'s image one in the config"))?;
    ensure!(
        version <= to,
        "{name} is at {version}, and Kubernetes cannot be downgraded; the way back is a snapshot of etcd"
    );
    let behind = to.minor - version.minor;
    let allowed = if matches!(component, Component::Kubelet | Component::Proxy) { NODE_SKEW } else { 1 };
    ensure!(
        behind <= allowed,
        "{name} is at {version}, and Kubernetes moves one minor version at a time; upgrade to 1.{} first",
        version.minor + 1
    );
    let variant = VARIANTS.into_iter().find(|variant| tag.ends_with(variant)).unwrap_or_default();
    let tag = Some(format!("v{to}{variant}"));
    // A digest stands for the old bytes.
    let new = if old.tag == tag { old.clone() } else { ImageRef { tag, digest: None, ..old.clone() } };
    Ok(Step { component, version, old, new })
}

/// One step for each image, in the same order. `from` is what the caller takes the cluster to run.
pub fn plan(
    images: impl IntoIterator<Item = (Component, ImageRef)>,
    from: Option<Version>,
    to: Version,
) -> anyhow::Result<Vec<Step>> {
    let steps = images.into_iter().map(|(component, old)| step(component, old, to));
    let steps = steps.collect::<anyhow::Result<Vec<_>>>()?;
    let oldest = steps.iter().map(|step| step.version).min().unwrap_or(to);
    if let Some(from) = from.filter(|_| oldest != to) {
        ensure!(from == oldest, "the cluster runs Kubernetes {oldest}, not {from}; correct --from or leave it out");
    }
    Ok(steps)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn cluster(version: &str) -> Vec<(Component, ImageRef)> {
        Component::ALL.map(|component| (component, component.stock().at(version))).into()
    }

    #[test]
    fn a_downgrade_a_skipped_minor_and_a_wrong_starting_point_are_refused() {
        let refusal = |from: Option<&str>, to: &str| {
            let from = from.map(|from| from.parse().unwrap());
            plan(cluster("1.33.4"), from, to.parse().unwrap()).unwrap_err().to_string()
        };
        assert!(refusal(None, "1.33.3").contains("cannot be downgraded"));
        assert!(refusal(None, "1.35.0").ends_with("upgrade to 1.34 first"));
        assert!(refusal(Some("1.32.0"), "1.34.0").contains("runs Kubernetes 1.33.4"));
    }

    #[test]
    fn nothing_gets_ahead_of_another_nodes_api_server_or_too_far_ahead_of_its_kubelet() {
        let allows = |component, api_server: &str, kubelet: &str| {
            let other = |version: &str| vec![("other".to_owned(), version.parse().unwrap())];
            check_skew(
                component,
                "1.34.3".parse().unwrap(),
                &Others { api_servers: other(api_server), kubelets: other(kubelet) },
            )
            .is_ok()
        };
        assert!(allows(Component::ApiServer, "1.33.0", "1.31.0"));
        assert!(!allows(Component::ApiServer, "1.32.9", "1.33.0") && !allows(Component::ApiServer, "1.33.0", "1.30.9"));
        for component in &Component::ALL[1..] {
            assert!(allows(*component, "1.34.3", "1.30.0") && !allows(*component, "1.34.2", "1.34.3"));
        }
    }

    #[test]
    fn the_repository_and_the_variant_stay_and_the_digest_goes() {
        let old = format!("my.test/kubelet:v1.33.4-fat@sha256:{}", "a".repeat(64)).parse().unwrap();
        let step = step(Component::Kubelet, old, "v1.34.3".parse().unwrap()).unwrap();
        assert_eq!(step.new.to_string(), "my.test/kubelet:v1.34.3-fat");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_plan_interrupted_after_any_step_resumes_with_the_rest(minor in 33..35u32, patch in 5..9u32, done in 0..=5usize) {
            let (from, to) = (Some("1.33.4".parse().unwrap()), Version { minor, patch });
            let mut images = cluster("1.33.4");
            for (image, step) in images.iter_mut().zip(plan(cluster("1.33.4"), from, to).unwrap()).take(done) {
                image.1 = step.new;
            }
            let left = plan(images, from, to).unwrap().into_iter().filter(|step| step.old != step.new);
            prop_assert_eq!(left.map(|step| step.component).collect::<Vec<_>>(), &Component::ALL[done..]);
        }
    }
}
