//! Publishes the spec of each Kubernetes component.

use anyhow::Context;

use super::{KubernetesNode, api_server, controllers, extras, kubelet};
use crate::containers::{BundledImageStatus, Component, ComponentBinary, DefaultVersions};
use crate::encryption::{self, EncryptionKeys};
use crate::facts::{NoFacts, NodeFacts, bundle, kubernetes_config};
use crate::host::HostFiles;
use crate::runtime::{Controller, Pass, Store, Wiring};
use crate::services::{ServiceSpec, ServiceStatus};

fn spec(component: Component, node: &NodeFacts, store: &Store) -> anyhow::Result<ServiceSpec> {
    let bundle = bundle()?;
    let Some(defaults) = DefaultVersions::current(store) else { return Ok(ServiceSpec::waiting("its binary")) };
    let image = component.image(node.config(), &defaults).to_string();
    let binary = store.get::<ComponentBinary>(component.name()).filter(|binary| binary.image == image);
    let Some(binary) = binary.and_then(|binary| binary.path.clone()) else {
        return Ok(ServiceSpec::waiting(format!("the binary of {image}")));
    };
    let plane = || node.as_control_plane().context("the node is no control plane");
    Ok(match component {
        Component::ApiServer => encryption::once_keys_are_known(store, api_server::service(&plane()?, binary)?),
        Component::ControllerManager => controllers::controller_manager(&plane()?, binary)?.into(),
        Component::Scheduler => controllers::scheduler(&plane()?, binary)?.into(),
        Component::Kubelet if store.get::<BundledImageStatus>(&bundle.pause.name).is_none() => {
            ServiceSpec::waiting("the pause image to be loaded")
        }
        Component::Kubelet => kubelet::service(node, binary)?.into(),
        // It would give up on a Node that is not there, and it restarts when the Node's address changes.
        Component::Proxy if store.get::<KubernetesNode>(&node.name).is_none() && !is_running(store, component) => {
            ServiceSpec::waiting("the node to register")
        }
        Component::Proxy => controllers::proxy(node, binary)?.into(),
    })
}

fn is_running(store: &Store, component: Component) -> bool {
    store.get::<ServiceStatus>(component.name()).is_some_and(|status| status.running)
}

pub struct Components;

impl Controller for Components {
    const NAME: &'static str = "kubernetes-components";

    fn wire(wiring: &Wiring) {
        NodeFacts::wire(wiring).input::<ComponentBinary>().input::<BundledImageStatus>().input::<KubernetesNode>();
        wiring.input::<crate::etcd::Membership>().input::<crate::etcd::Interruption>();
        wiring.input::<EncryptionKeys>().input::<HostFiles>().output::<ServiceSpec>();
    }

    async fn reconcile(&mut self, pass: &mut Pass) -> anyhow::Result<()> {
        let (active, node) = (kubernetes_config(pass), NodeFacts::gather(pass));
        for component in Component::ALL {
            let mut spec = match &node {
                _ if !active.as_ref().is_some_and(|active| component.is_enabled(&active.config)) => ServiceSpec::Off,
                _ if crate::etcd::Interruption::stops(pass, component.name()) => ServiceSpec::Off,
                Err(NoFacts::Off) => ServiceSpec::Off,
                Err(NoFacts::Waiting(reason)) => ServiceSpec::waiting(*reason),
                Ok(node) if !HostFiles::are_written(pass, node.config()) => ServiceSpec::waiting("the config's files"),
                Ok(node) => spec(component, node, pass).unwrap_or_else(|error| {
                    let waiting = ServiceSpec::waiting(format!("a usable setup: {error:#}"));
                    pass.failed(component.name(), error);
                    waiting
                }),
            };
            if let (ServiceSpec::Running(service), Ok(node)) = (&mut spec, &node) {
                extras::add_to(&mut service.program, component, node.config());
            }
            pass.put(component.name(), spec);
        }
        Ok(())
    }
}
