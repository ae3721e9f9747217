//! `osctl image`

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use corten_api::common::ContainerdNamespace;
use corten_api::corten::image_service_client::ImageServiceClient;
use corten_api::corten::{ImportRequest, ImportedImage};
use corten_api::machine::{ImageListRequest, ImagePullRequest};
use flate2::bufread::MultiGzDecoder;
use futures_util::TryStreamExt;
use indicatif::HumanBytes;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::connection::{Connection, Node, Options, on_each, only};
use crate::files;
use crate::output::{self, Format, FormatOption, Listing};
use crate::progress::Progress;

const CHUNK_BYTES: u64 = 64 << 10;
/// How often an upload says how far it is.
const REPORT_BYTES: u64 = 32 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Load an image archive, so that pods can run it without a registry
    #[command(after_help = "Example:\n  docker save app:1.0 | osctl image import -")]
    Import {
        /// An OCI or docker archive, plain or gzipped; - for standard input
        file: PathBuf,
        #[command(flatten)]
        format: FormatOption,
    },
    /// List images
    #[command(alias = "ls", after_help = "Example:\n  osctl image list -o json")]
    List {
        #[command(flatten)]
        store: Store,
        #[command(flatten)]
        format: FormatOption,
    },
    /// Fetch an image from its registry
    #[command(after_help = "Example:\n  osctl image pull registry.k8s.io/pause:3.10")]
    Pull {
        reference: String,
        #[command(flatten)]
        store: Store,
    },
}

#[derive(clap::Args)]
pub struct Store {
    /// The images of pods (cri) or of the node itself (system)
    #[arg(long, default_value = "cri", value_parser = ["cri", "system"])]
    namespace: String,
}

impl Store {
    fn namespace(&self) -> i32 {
        (if self.namespace == "cri" { ContainerdNamespace::NsCri } else { ContainerdNamespace::NsSystem }).into()
    }
}

pub async fn run(options: &Options, command: Command) -> Result<()> {
    let nodes = options.nodes()?;
    match command {
        Command::Import { file, format } => import(&nodes, &file, format.output).await,
        Command::List { store, format } => list(&nodes, &store, format.output).await,
        Command::Pull { reference, store } => {
            let request = ImagePullRequest { namespace: store.namespace(), reference };
            let outcome = on_each(&nodes, async |node| {
                let mut machine = node.connect().await?.machine();
                let progress = Progress::new(&node.name);
                progress.waiting(&format!("pulling {}", request.reference));
                machine.image_pull(request.clone()).await?;
                progress.note(&format!("pulled {}", request.reference));
                Ok(())
            });
            outcome.await.1
        }
    }
}

async fn list(nodes: &[Node], store: &Store, format: Format) -> Result<()> {
    let (lists, outcome) = on_each(nodes, async |node| {
        let request = ImageListRequest { namespace: store.namespace() };
        let images = node.connect().await?.machine().image_list(request).await?.into_inner();
        images.map_ok(|image| (&node.name, image)).try_collect::<Vec<_>>().await.map_err(Into::into)
    })
    .await;
    let mut listing = Listing::new(format, ["NODE", "IMAGE", "DIGEST", "SIZE", "CREATED"]);
    for (node, image) in lists.into_iter().flatten() {
        let (size, created) = (HumanBytes(image.size.unsigned_abs()).to_string(), output::time(image.created_at));
        let item =
            json!({ "node": node, "name": image.name, "digest": image.digest, "size": image.size, "created": created });
        listing.push([node, &image.name, &image.digest, &size, &created.unwrap_or_default()], &item)?;
    }
    listing.finish(outcome)
}

async fn import(nodes: &[Node], file: &Path, format: Format) -> Result<()> {
    let is_pipe = file == "-" || file.metadata().is_ok_and(|metadata| !metadata.is_file());
    ensure!(nodes.len() == 1 || !is_pipe, "a pipe can feed only one node: save the archive to a file");
    let (lists, outcome) = on_each(nodes, async |node| {
        let images = upload(&node.connect().await?, file, &Progress::new(&node.name)).await?;
        Ok(images.into_iter().map(|image| (&node.name, image)))
    })
    .await;
    let mut listing = Listing::new(format, ["NODE", "IMAGE", "DIGEST"]);
    for (node, image) in lists.into_iter().flatten() {
        let item = json!({ "node": node, "name": image.name, "digest": image.digest });
        listing.push([node, &image.name, &image.digest], &item)?;
    }
    listing.finish(outcome)
}

async fn upload(connection: &Connection, file: &Path, progress: &Progress) -> Result<Vec<ImportedImage>> {
    let mut chunks = read_chunks(files::open(file)?);
    let (sender, requests) = mpsc::channel(1);
    // Outside `feed`, so that a failed read cancels the call. Dropping it first would pass for the archive's end.
    let mut sender = Some(sender);
    let feed = async {
        let mut sent = 0;
        while let (Some(chunk), Some(sender)) = (chunks.recv().await, &sender) {
            let chunk = chunk.with_context(|| format!("reading {}", file.display()))?;
            if sent % REPORT_BYTES == 0 {
                progress.waiting(&format!("sending {}: {} so far", file.display(), HumanBytes(sent)));
            }
            sent += chunk.len() as u64;
            if sender.send(ImportRequest { chunk }).await.is_err() {
                // The node has stopped reading, and its reply says why.
                return Ok(());
            }
        }
        ensure!(sent > 0, "{} is empty", file.display());
        sender = None;
        progress.waiting("unpacking the images");
        Ok(())
    };
    let call =
        async { Ok(ImageServiceClient::new(connection.transport()).import(ReceiverStream::new(requests)).await?) };
    let ((), reply) = tokio::try_join!(feed, call)?;
    Ok(only(reply.into_inner().messages)?.images)
}

/// Reads and unzips on a thread of its own, a few chunks ahead.
fn read_chunks(source: Box<dyn Read + Send>) -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, chunks) = mpsc::channel(4);
    std::thread::spawn(move || {
        let read = || {
            let mut source = BufReader::new(source);
            let is_zipped = source.fill_buf()?.starts_with(&GZIP_MAGIC);
            let mut tar: Box<dyn Read> =
                if is_zipped { Box::new(MultiGzDecoder::new(source)) } else { Box::new(source) };
            loop {
                let mut chunk = Vec::new();
                if tar.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)? == 0
                    || sender.blocking_send(Ok(chunk)).is_err()
                {
                    return Ok(());
                }
            }
        };
        if let Err(error) = read() {
            // Nobody listens once the call has failed.
            let _ = sender.blocking_send(Err(error));
        }
    });
    chunks
}
