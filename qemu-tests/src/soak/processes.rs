//! A long run of faults on one sandbox node. A seed fixes its faults, but not their timing.

use std::time::Duration;

use anyhow::{Context, Result};

use super::Seeds;
use crate::harness::{Cluster, Env, Provisioner, step};
use crate::scenarios::life;

pub const NAME: &str = "processes";

const SERVICES: [&str; 8] = [
    "apid",
    "containerd",
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubelet",
    "kube-proxy",
];

#[derive(Debug, PartialEq)]
enum Fault {
    KillMachined,
    KillService(&'static str),
    /// machined dies with a service, and finds it gone when it comes back.
    KillMachinedAndService(&'static str),
    PowerButton,
    /// The power is cut, and again this many milliseconds into each of the next boots.
    PowerCuts(Vec<u64>),
}

fn plan(seed: u64) -> Vec<Fault> {
    let mut random = fastrand::Rng::with_seed(seed);
    let count = random.usize(1..=3);
    let fault = |_| {
        let service = SERVICES[random.usize(..SERVICES.len())];
        match random.u8(..10) {
            0..2 => Fault::KillMachined,
            2..5 => Fault::KillService(service),
            5..7 => Fault::KillMachinedAndService(service),
            7 => Fault::PowerButton,
            _ => Fault::PowerCuts((0..random.u8(..3)).map(|_| random.u64(..6000)).collect()),
        }
    };
    (0..count).map(fault).collect()
}

pub fn run(env: &Env, seeds: &Seeds) -> Result<()> {
    env.with_cluster(Provisioner::Sandbox, "", |cluster| {
        life::run_pods(cluster)?;
        cluster.start_privileged_pod()?;
        seeds.each(NAME, |seed| {
            plan(seed).iter().try_for_each(|fault| step(&format!("seed {seed}: {fault:?}"), || survive(cluster, fault)))
        })
    })
}

fn survive(cluster: &Cluster, fault: &Fault) -> Result<()> {
    let power_cycle = |verb| cluster.power(verb).and_then(|()| cluster.power("start"));
    match fault {
        Fault::KillMachined => cluster.kill_machined()?,
        Fault::KillService(service) => cluster.kill_service(service)?,
        Fault::KillMachinedAndService(name) => {
            let service =
                cluster.services()?.get(*name).and_then(|service| service.pid).context("it is not running")?;
            cluster.on_host(&format!("kill -KILL {} {service}", cluster.pid_of("machined")?)).finish()?;
            cluster.eventually(|| cluster.on_host(&format!("test ! -e /proc/{service}")).run())?;
        }
        Fault::PowerButton => life::comes_back_with(cluster, "soak", "true", || power_cycle("stop"))?,
        Fault::PowerCuts(delays) => life::comes_back_with(cluster, "soak", "sync", || {
            power_cycle("kill")?;
            delays.iter().try_for_each(|&delay| {
                std::thread::sleep(Duration::from_millis(delay));
                power_cycle("kill")
            })
        })?,
    }
    cluster.wait_until_healthy()?;
    cluster.eventually(|| cluster.fetch("greeting").prints(&["hello"]))?;
    // A new pod needs every part of the control plane and of the node.
    let name = format!("probe-{}", fastrand::u32(..));
    cluster.start_pod(&name, "echo alive")?;
    cluster.eventually(|| cluster.kubectl("logs").arg(&name).prints(&["alive"]))?;
    cluster.eventually(|| cluster.kubectl("delete pod --ignore-not-found").arg(&name).run().map(drop))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_always_plans_the_same_faults() {
        assert!((0..100).all(|seed| plan(seed) == plan(seed)));
        assert!((1..100).any(|seed| plan(seed) != plan(0)));
    }
}
