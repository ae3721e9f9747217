//! `osctl gen`.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand, ValueEnum};
use corten_config::osconfig::OsConfig;
use corten_config::{
    DEFAULT_DNS_DOMAIN, DEFAULT_INSTALL_DISK, DEFAULT_KUBERNETES_VERSION, GenerateOptions, MachineType, Position,
    Ranges, SecretsBundle,
};

use super::{load_patches, refusal, write_all};
use crate::{files, output, progress};

const PLANNING: &str = "Planning the ranges, which any of these turns on";
const DEFAULT_CAPACITY: u32 = 256;

#[derive(Subcommand)]
pub enum Command {
    /// Generate the keys and tokens from which a cluster's configs can be generated again
    #[command(after_help = "Example:\n  osctl gen secrets -o secrets.yaml")]
    Secrets {
        /// The file to write, or - for standard output
        #[arg(short, long, alias = "output-file", value_name = "FILE", default_value = "secrets.yaml")]
        output: PathBuf,
        /// Replace an existing file
        #[arg(short, long)]
        force: bool,
        /// Take them from a control plane's config, as after `osctl rotate-ca`, in place of new ones
        #[arg(long, value_name = "FILE")]
        from_controlplane_config: Option<PathBuf>,
    },
    /// Generate controlplane.yaml, worker.yaml and an osconfig
    #[command(after_help = "Example:\n  osctl gen config demo https://10.0.0.2:6443 --with-secrets secrets.yaml")]
    Config(Box<ConfigOptions>),
    /// Print a JSON Schema of the machine config, or a reference of its keys
    #[command(after_help = "Example:\n  osctl gen schema > corten.schema.json")]
    Schema {
        #[arg(long, value_enum, default_value = "json")]
        format: SchemaFormat,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SchemaFormat {
    Json,
    Markdown,
}

#[derive(Args)]
pub struct ConfigOptions {
    /// The cluster's name
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    /// The URL of the Kubernetes API: a control plane's address and port 6443, or a load balancer
    #[arg(value_name = "ENDPOINT")]
    cluster_endpoint: String,
    /// A file from `gen secrets`. Without it, the secrets are new
    #[arg(long, value_name = "FILE")]
    with_secrets: Option<PathBuf>,
    /// The folder to write to. For a single output type it may also be a file, or - for standard output
    #[arg(short, long, alias = "output-dir", value_name = "PATH", default_value = ".")]
    output: PathBuf,
    /// What to generate
    #[arg(
        short = 't',
        long,
        value_name = "TYPES",
        value_delimiter = ',',
        default_value = "controlplane,worker,osconfig"
    )]
    output_types: Vec<OutputType>,
    /// More names and addresses for the certificates of the node API and the Kubernetes API
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    additional_sans: Vec<String>,
    /// The disk to install to
    #[arg(long, value_name = "PATH", default_value = DEFAULT_INSTALL_DISK)]
    install_disk: String,
    /// The version of Kubernetes. The default is the one that images bundle
    #[arg(long, value_name = "VERSION", default_value = DEFAULT_KUBERNETES_VERSION, value_parser = kubernetes_version)]
    kubernetes_version: String,
    /// The cluster's DNS domain
    #[arg(long, value_name = "DOMAIN", default_value = DEFAULT_DNS_DOMAIN)]
    dns_domain: String,
    /// Plan the pod and service ranges within this IPv4 range [default: 10.244.0.0/16]
    #[arg(long, value_name = "CIDR", help_heading = PLANNING)]
    cluster_cidr: Option<ipnet::Ipv4Net>,
    /// Make room for this many services [default: 256]
    #[arg(long, value_name = "N", help_heading = PLANNING)]
    max_services: Option<u32>,
    /// Make room for this many pods on each node [default: 256]
    #[arg(long, value_name = "N", help_heading = PLANNING)]
    max_pods_per_node: Option<u32>,
    /// A patch for both machine configs, or @FILE. May be repeated
    #[arg(long, value_name = "PATCH", allow_hyphen_values = true)]
    config_patch: Vec<String>,
    /// A patch for controlplane.yaml, applied after those for both
    #[arg(long, value_name = "PATCH", allow_hyphen_values = true)]
    config_patch_control_plane: Vec<String>,
    /// A patch for worker.yaml, applied after those for both
    #[arg(long, value_name = "PATCH", allow_hyphen_values = true)]
    config_patch_worker: Vec<String>,
    /// Use the older, bundled CoreDNS, so that the cluster starts without a registry
    #[arg(long)]
    offline: bool,
    /// Replace existing files
    #[arg(short, long)]
    force: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum OutputType {
    Controlplane,
    Worker,
    #[value(alias = "talosconfig")]
    Osconfig,
}

impl OutputType {
    fn file_name(self) -> &'static str {
        match self {
            Self::Controlplane => "controlplane.yaml",
            Self::Worker => "worker.yaml",
            Self::Osconfig => "osconfig",
        }
    }
}

fn kubernetes_version(text: &str) -> Result<String, String> {
    let version = text.strip_prefix('v').unwrap_or(text);
    let release = version.split_once('-').map_or(version, |(release, _)| release);
    let is_valid = release.split('.').count() == 3 && release.split('.').all(|part| part.parse::<u16>().is_ok());
    is_valid.then(|| version.to_owned()).ok_or(format!("expected a full version, such as {DEFAULT_KUBERNETES_VERSION}"))
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Secrets { output, force, from_controlplane_config } => {
            let secrets = match from_controlplane_config {
                Some(path) => secrets_in(&path)?,
                None => SecretsBundle::generate(SystemTime::now())?,
            };
            write_all(&[(output, secrets.to_yaml())], force)
        }
        Command::Config(options) => config(&options),
        Command::Schema { format: SchemaFormat::Json } => output::print(&corten_config::schema::json_schema()),
        Command::Schema { format: SchemaFormat::Markdown } => output::print(&corten_config::schema::reference()),
    }
}

fn plan_ranges(options: &ConfigOptions) -> Result<Option<Ranges>> {
    let counts = [options.max_services, options.max_pods_per_node];
    if options.cluster_cidr.is_none() && counts == [None; 2] {
        return Ok(None);
    }
    let cluster = options.cluster_cidr.map_or_else(|| corten_config::DEFAULT_POD_SUBNET.to_string().parse(), Ok)?;
    let [services, pods] = counts.map(|count| count.unwrap_or(DEFAULT_CAPACITY));
    let ranges = Ranges::plan(cluster, services, pods).map_err(anyhow::Error::msg)?;
    progress::note(&ranges.to_string());
    Ok(Some(ranges))
}

fn secrets_in(path: &std::path::Path) -> Result<SecretsBundle> {
    let parsed = corten_config::parse(files::read_text(path)?.as_bytes());
    let parsed =
        parsed.map_err(|errors| refusal(&format!("{} is not a valid machine config", path.display()), &errors))?;
    SecretsBundle::of(&parsed.config)
        .context("only a control plane's config, with cluster.id and cluster.secret, has them all")
}

fn config(options: &ConfigOptions) -> Result<()> {
    let endpoint =
        corten_config::parse_endpoint(&options.cluster_endpoint).map_err(anyhow::Error::msg).context("ENDPOINT")?;
    if endpoint.port().is_none() && !options.cluster_endpoint.contains(":443") {
        progress::note("warning: the endpoint names no port, which means 443; a control plane listens on 6443");
    }
    let settings = GenerateOptions {
        cluster_name: options.name.clone(),
        endpoint,
        kubernetes_version: options.kubernetes_version.clone(),
        install_disk: options.install_disk.clone(),
        dns_domain: options.dns_domain.clone(),
        additional_sans: options.additional_sans.clone(),
        offline: options.offline,
    };
    let types: Vec<_> =
        OutputType::value_variants().iter().filter(|kind| options.output_types.contains(kind)).collect();
    ensure!(
        types.len() == 1 || options.output != *"-",
        "standard output takes one file; choose it with --output-types"
    );
    let is_folder = types.len() > 1 || options.output.is_dir() || options.output.to_string_lossy().ends_with('/');
    let secrets = match &options.with_secrets {
        Some(path) => SecretsBundle::parse(files::read_text(path)?.as_bytes())
            .map_err(|errors| refusal(&format!("{} is not a valid secrets file", path.display()), &errors))?,
        None => SecretsBundle::generate(SystemTime::now())?,
    };
    let (common, ranges) = (load_patches(&options.config_patch)?, plan_ranges(options)?);
    let machine_config = |name, machine_type, own_patches| {
        let patches = [common.clone(), load_patches(own_patches)?].concat();
        let mut generated = corten_config::generate(&settings, &secrets, machine_type);
        if let Some(ranges) = ranges {
            let planned = ranges.patch(machine_type == MachineType::ControlPlane)?;
            generated = corten_config::patch(generated.as_bytes(), &[planned])?;
        }
        let text = corten_config::patch(generated.as_bytes(), &patches)
            .map_err(|errors| refusal(&format!("{name} cannot be patched"), &errors))?;
        check(name, &text).map(|()| text)
    };
    let mut outputs = Vec::new();
    for kind in types {
        let name = kind.file_name();
        let text = match kind {
            OutputType::Controlplane => {
                machine_config(name, MachineType::ControlPlane, &options.config_patch_control_plane)?
            }
            OutputType::Worker => machine_config(name, MachineType::Worker, &options.config_patch_worker)?,
            OutputType::Osconfig => OsConfig::admin(&options.name, &secrets, Vec::new(), SystemTime::now())?.to_yaml(),
        };
        outputs.push((if is_folder { options.output.join(name) } else { options.output.clone() }, text));
    }
    write_all(&outputs, options.force)
}

fn check(name: &str, text: &str) -> Result<()> {
    let parsed = corten_config::parse(text.as_bytes()).map_err(|mut errors| {
        // They are positions in a file that is not written.
        errors.0.iter_mut().for_each(|error| error.at = Position::default());
        refusal(&format!("these options and patches make an invalid {name}"), &errors)
    })?;
    parsed.warnings.iter().for_each(|warning| progress::note(&format!("warning: {name}: {warning}")));
    Ok(())
}
