//! `osctl policy`

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use corten_api::corten::ApplyPolicyRequest;
use corten_api::corten::policy_service_client::PolicyServiceClient;
use corten_config::policy::ClusterPolicy;

use crate::connection::{Options, on_each, only};
use crate::progress::Progress;
use crate::{files, output};

pub const EXAMPLE: &str = "Example:\n  osctl policy apply -n 10.0.0.2 -f - <<END
  apiVersion: corten/v1
  kind: ClusterPolicy
  backup:
    s3: {endpoint: 'https://s3.example.com', bucket: backups, accessKeyId: ID, secretAccessKey: KEY}\nEND";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Replace the whole policy
    #[command(after_help = "Example:\n  osctl policy apply -n 10.0.0.2 -f policy.yaml")]
    Apply {
        /// A ClusterPolicy document, or - for standard input
        #[arg(short, long)]
        file: PathBuf,
        /// Give it to a control plane whose etcd is gone, so that it finds the backups in S3
        #[arg(long)]
        for_recovery: bool,
    },
    /// Print the policy. Only an admin sees its credentials
    #[command(after_help = "Example:\n  osctl policy get -n 10.0.0.2 > policy.yaml")]
    Get,
}

pub async fn run(options: &Options, command: Command) -> Result<()> {
    let request = match command {
        Command::Get => None,
        Command::Apply { file, for_recovery } => {
            let text = files::read_text(&file)?;
            ClusterPolicy::parse(text.as_bytes())
                .map_err(|errors| anyhow!("{} is not valid:\n{errors}", file.display()))?;
            Some(ApplyPolicyRequest { text, for_recovery })
        }
    };
    let nodes = [options.one_node("policy")?];
    let outcome = on_each(&nodes, async |node| {
        let mut client = PolicyServiceClient::new(node.connect().await?.transport());
        let progress = Progress::new(&node.name);
        let Some(request) = &request else {
            let policy = only(client.get_policy(()).await?.into_inner().messages)?;
            if policy.is_copy {
                progress.note("etcd is not ready, so this is the node's own copy");
            }
            // A carriage return would be printed as an escape.
            return output::print(&policy.text.replace("\r\n", "\n"));
        };
        client.apply_policy(request.clone()).await?;
        progress.note(match request.for_recovery {
            true => "kept the policy; `osctl etcd backup list` shows what can be recovered",
            false => "applied the policy; `osctl etcd backup now` tries its backup settings",
        });
        Ok(())
    });
    outcome.await.1
}
