//! `osctl token`

use std::time::Duration;

use anyhow::Result;
use corten_api::corten::member_service_client::MemberServiceClient;
use corten_api::corten::{CreateTokenRequest, ListTokensRequest, RevokeTokenRequest};
use serde_json::json;

use super::parse_duration;
use crate::connection::{Options, only};
use crate::output::{self, Format, FormatOption, Listing};
use crate::progress;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token and print it. The cluster keeps only its hash
    #[command(after_help = "Example:\n  osctl token create --role worker --ttl 2h --uses 10")]
    Create {
        /// What the nodes become. A control plane's token yields every key of the cluster
        #[arg(long, value_enum, default_value_t)]
        role: Role,
        /// How long it lasts [default: 24h for workers, 15m for control planes]
        #[arg(long, alias = "lifetime", value_parser = parse_duration, value_name = "DURATION")]
        ttl: Option<Duration>,
        /// How many nodes may join with it [default: 100 workers, or 1 control plane]
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..), value_name = "NUMBER")]
        uses: Option<u32>,
        #[command(flatten)]
        format: FormatOption,
    },
    /// List tokens, without their secrets
    #[command(alias = "ls", after_help = "Example:\n  osctl token list -o json")]
    List(FormatOption),
    /// Refuse a token from now on. The nodes that joined with it stay
    #[command(after_help = "Example:\n  osctl token revoke 3f9c01d27ab4")]
    Revoke {
        /// Its id, or the token itself
        id: String,
        #[command(flatten)]
        format: FormatOption,
    },
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Role {
    #[default]
    Worker,
    #[value(name = "controlplane", alias = "control-plane")]
    ControlPlane,
}

pub async fn run(options: &Options, command: Command) -> Result<()> {
    let mut client = MemberServiceClient::new(options.any_control_plane("token")?.connect().await?.transport());
    let (reply, format) = match command {
        Command::Create { role, ttl, uses, format } => {
            let request = CreateTokenRequest {
                control_plane: role == Role::ControlPlane,
                lifetime_seconds: ttl.map_or(0, |ttl| ttl.as_secs().max(1)),
                uses: uses.unwrap_or_default(),
            };
            (client.create_token(request).await?, format)
        }
        Command::List(format) => (client.list_tokens(ListTokensRequest {}).await?, format),
        Command::Revoke { id, format } => {
            let id = id.split('.').nth(1).unwrap_or(&id).trim().to_owned();
            (client.revoke_token(RevokeTokenRequest { id }).await?, format)
        }
    };
    let mut listing = Listing::new(format.output, ["ID", "ROLE", "STATE", "EXPIRES", "USED", "USED BY"]);
    for token in only(reply.into_inner().messages)?.tokens {
        let mut item = json!({
            "id": token.id, "role": token.role, "state": token.state, "expires": token.expires,
            "uses": token.uses, "usedBy": token.used_by, "createdBy": token.created_by,
        });
        if !token.text.is_empty() {
            if format.output == Format::Table {
                let (id, role, uses) = (&token.id, &token.role, token.uses);
                progress::note(&format!("token {id}: role {role}, uses {uses}, expires {}", token.expires));
                return output::print(&(token.text + "\n"));
            }
            item["token"] = json!(token.text);
        }
        let (used, users) = (format!("{}/{}", token.used_by.len(), token.uses), token.used_by.join(","));
        listing.push([token.id, token.role, token.state, token.expires, used, users], &item)?;
    }
    listing.finish(Ok(()))
}
