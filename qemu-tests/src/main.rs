//! System tests and benchmarks. They drive `osctl`, `talosctl` and `kubectl` as a user does.
//!
//! This is a program, and not `cargo test`, so that sudo can run it without a Rust toolchain.
//! No node has a route out: QEMU clusters are `--isolated`, and sandbox suites run in a network
//! namespace that has only a loopback link.

mod bench;
mod harness;
mod scenarios;
mod soak;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Args, Parser, Subcommand};

use harness::Env;
use harness::Provisioner::{Qemu, Sandbox};
use scenarios::{
    backups, bad_upgrades, by_hand, disks, drain, etcd, etcd_space, fallback, kubernetes, life, members, network,
    provisioner, reset, upgrades,
};
use soak::{Seeds, power_cuts, processes};

type Test = (&'static str, fn(&Env) -> Result<()>);

const SANDBOX: &[Test] = &[
    ("bad_requests_create_nothing", provisioner::bad_requests_create_nothing),
    ("a_killed_create_is_destroyed", provisioner::a_killed_create_is_destroyed),
    ("destroy_stops_at_a_mount_point", provisioner::destroy_stops_at_a_mount_point),
    ("clusters_coexist_and_only_one_routes_out", network::clusters_coexist_and_only_one_routes_out),
    ("nodes_are_isolated_and_healed", network::nodes_are_isolated_and_healed),
    ("host_dns_and_firewall", scenarios::host_services::pods_resolve_through_the_host_behind_a_firewall),
    ("both_clients_take_snapshots", etcd::both_clients_take_snapshots),
    (
        "etcd_changes_its_minor_after_a_snapshot_and_never_back",
        etcd::etcd_changes_its_minor_after_a_snapshot_and_never_back,
    ),
    ("a_lost_node_is_recovered_from_its_backup", backups::a_lost_node_is_recovered_from_its_backup),
    ("certificates_are_renewed_issued_and_revoked", scenarios::certificates::are_renewed_issued_and_revoked),
    ("a_reset_node_starts_a_new_cluster", reset::a_reset_node_starts_a_new_cluster),
    ("reset_never_deletes_across_a_mount_point", reset::reset_never_deletes_across_a_mount_point),
    ("a_shutdown_asks_pods_and_waits_for_no_service", reset::a_shutdown_asks_pods_and_waits_for_no_service),
    ("nodes_join_and_are_refused_with_the_cause", scenarios::joining::nodes_join_and_are_refused_with_the_cause),
    ("configured_with_osctl", |env| by_hand::with_osctl(env, Sandbox)),
    ("configured_with_talosctl", |env| by_hand::with_talosctl(env, Sandbox)),
    ("blank_machine_to_pod", |env| life::blank_machine_to_pod(env, Sandbox)),
    ("a_deleted_node_comes_back_with_a_working_network", life::a_deleted_node_comes_back_with_a_working_network),
    ("kubernetes_upgrade", kubernetes::upgrade_from_a_registry_to_the_bundle),
    ("a_drain_respects_budgets_and_spares_bare_pods", drain::a_drain_respects_budgets_and_spares_bare_pods),
    ("both_clients_change_a_config", scenarios::applying::both_clients_change_a_config),
    ("a_config_that_cuts_off_the_api_is_reverted", scenarios::reverting::a_config_that_cuts_off_the_api_is_reverted),
    ("pods_on_two_nodes_reach_each_other", scenarios::pod_network::pods_on_two_nodes_reach_each_other),
];

const CLUSTER: &[Test] = &[
    ("a_cluster_outlives_each_control_plane", scenarios::availability::a_cluster_outlives_each_control_plane),
    ("kubernetes_is_upgraded_node_by_node", scenarios::rolling_kubernetes::kubernetes_is_upgraded_node_by_node),
    ("a_control_plane_that_lost_its_data_rejoins", members::a_control_plane_that_lost_its_data_rejoins),
    ("a_cluster_grows_and_shrinks", members::a_cluster_grows_and_shrinks),
    ("leadership_moves_and_no_second_cluster_starts", members::leadership_moves_and_no_second_cluster_starts),
    ("etcd_takes_new_settings_and_gives_space_back", etcd_space::etcd_takes_new_settings_and_gives_space_back),
    ("config_keys_take_effect_and_are_undone", scenarios::config_keys::config_keys_take_effect_and_are_undone),
    ("a_wrong_clock_is_put_right", scenarios::host_services::a_wrong_clock_is_put_right),
    ("the_cas_rotate_under_a_writer", scenarios::certificates::the_cas_rotate_under_a_writer),
    ("only_what_changed_restarts", scenarios::applying::only_what_changed_restarts),
    (
        "a_config_from_another_node_is_confirmed_or_reverted",
        scenarios::reverting::a_config_from_another_node_is_confirmed_or_reverted,
    ),
    (
        "keys_rotate_twice_and_a_new_machine_recovers_from_s3",
        backups::keys_rotate_twice_and_a_new_machine_recovers_from_s3,
    ),
    (
        "three_control_planes_come_back_from_s3_after_a_rotation",
        backups::three_control_planes_come_back_from_s3_after_a_rotation,
    ),
    ("talos_configs_and_a_token_make_a_cluster", scenarios::joining::talos_configs_and_a_token_make_a_cluster),
];

const INSTALL: &[Test] = &[
    ("blank_machine_to_pod", |env| life::blank_machine_to_pod(env, Qemu)),
    ("a_kernel_that_panics_falls_back", fallback::a_kernel_that_panics_falls_back),
];

const VM: &[Test] = &[
    ("kernel_settings_and_arguments", scenarios::host_kernel::kernel_settings_apply_and_bad_arguments_fall_back),
    ("a_corrupted_root_block_is_never_served", disks::a_corrupted_root_block_is_never_served),
    ("install_refuses_to_guess_or_destroy", disks::install_refuses_to_guess_or_destroy),
    ("reset_erases_only_what_it_is_given", reset::reset_erases_only_what_it_is_given),
    ("a_static_address_outlives_a_reboot", network::a_static_address_outlives_a_reboot),
    ("configured_with_talosctl", |env| by_hand::with_talosctl(env, Qemu)),
    ("a_pod_outlives_a_power_cut", life::a_pod_outlives_a_power_cut),
    ("a_pod_runs_on_a_worker", members::a_pod_runs_on_a_worker),
    ("bad_upgrades_are_refused", bad_upgrades::bad_upgrades_are_refused),
    ("broken_upgrades_fall_back", fallback::broken_upgrades_fall_back),
    ("upgrades_are_prepared_staged_and_undone", upgrades::upgrades_are_prepared_staged_and_undone),
    ("pods_and_kubernetes_outlive_upgrades", upgrades::pods_and_kubernetes_outlive_upgrades),
    ("a_wrong_vlan_is_reverted_across_a_power_cut", scenarios::reverting::a_wrong_vlan_is_reverted_across_a_power_cut),
];

const NETWORK: &[Test] = &[("stacked_links_carry_traffic", scenarios::links::stacked_links_carry_traffic)];

const BENCH_SANDBOX: &[Test] = &[
    ("ready_one", |env| bench::growth::ready_nodes(env, 1, 0)),
    ("ready_five", |env| bench::growth::ready_nodes(env, 3, 2)),
    ("ready_thirty", |env| bench::growth::ready_nodes(env, 3, 27)),
    ("node", |env| bench::node::run(env, Sandbox)),
    ("dns_and_firewall", bench::host_services::run),
    ("apply", bench::apply::run),
    ("links", bench::links::run),
    ("backup", bench::backup::run),
    ("failover", bench::failover::run),
    ("config_keys", bench::config_keys::run),
    ("routing", bench::routing::run),
];

const BENCH: &[Test] = &[
    ("offline_commands", bench::clients::offline),
    ("image_rebuild", bench::image::rebuild),
    ("node", |env| bench::node::run(env, Qemu)),
    ("upgrade", bench::upgrade::run),
];

/// Corten's system tests and benchmarks
#[derive(Parser)]
struct Cli {
    /// The folder with osctl and the images
    #[arg(long, value_name = "DIR")]
    dist: PathBuf,
    /// The folder that `image-build test-tools` wrote
    #[arg(long, value_name = "DIR")]
    tools: PathBuf,
    /// Where clusters are kept while they run
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    scratch: PathBuf,
    #[command(subcommand)]
    suite: Suite,
}

#[derive(Subcommand)]
enum Suite {
    /// The quick sandbox tests. Needs root
    Sandbox(Filter),
    /// The long sandbox tests, on clusters of several nodes. Needs root
    Cluster(Filter),
    /// Two QEMU runs: from the ISO to a pod, and an upgrade that falls back
    Install(Filter),
    /// The other QEMU tests
    Vm(Filter),
    /// The QEMU tests with peers on a switch. Needs root
    Network(Filter),
    /// The sandbox's benchmarks. Needs root
    BenchSandbox(Filter),
    /// The other benchmarks
    Bench(Filter),
    /// Seeded kills of a sandbox node and its processes. Needs root
    SoakSandbox(Seeds),
    /// Seeded power cuts of a virtual machine during upgrades
    Soak(Seeds),
}

#[derive(Args)]
struct Filter {
    /// Run only those whose name contains this
    #[arg(default_value = "")]
    only: String,
}

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<()> {
    if matches!(
        cli.suite,
        Suite::Sandbox(_) | Suite::Network(_) | Suite::Cluster(_) | Suite::BenchSandbox(_) | Suite::SoakSandbox(_)
    ) {
        harness::host::enter_own_namespaces()?;
    }
    let env = Env::new(&cli.dist, &cli.tools, &cli.scratch)?;
    match cli.suite {
        Suite::Sandbox(filter) => run_each(&env, SANDBOX, &filter),
        Suite::Cluster(filter) => run_each(&env, CLUSTER, &filter),
        Suite::Install(filter) => run_each(&env, INSTALL, &filter),
        Suite::Network(filter) => run_each(&env, NETWORK, &filter),
        Suite::Vm(filter) => run_each(&env, VM, &filter),
        Suite::BenchSandbox(filter) => run_each(&env, BENCH_SANDBOX, &filter),
        Suite::Bench(filter) => run_each(&env, BENCH, &filter),
        Suite::SoakSandbox(seeds) => seeds.run(&env, processes::NAME, processes::run),
        Suite::Soak(seeds) => seeds.run(&env, power_cuts::NAME, power_cuts::run),
    }
}

fn run_each(env: &Env, tests: &[Test], filter: &Filter) -> Result<()> {
    let chosen: Vec<_> = tests.iter().filter(|(name, _)| name.contains(&filter.only)).collect();
    let mut failed = Vec::new();
    for (name, test) in &chosen {
        println!("{name}");
        let started = Instant::now();
        match test(env) {
            Ok(()) => println!("{name}: ok, {:.1} s", started.elapsed().as_secs_f64()),
            Err(error) => {
                println!("{name}: FAILED: {error:#}");
                failed.push(*name);
            }
        }
        env.clean_up()?;
    }
    ensure!(failed.is_empty(), "{} of {} failed: {}", failed.len(), chosen.len(), failed.join(", "));
    println!("{} passed, {} filtered out", chosen.len(), tests.len() - chosen.len());
    Ok(())
}
