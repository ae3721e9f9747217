//! What the machine is and has.

use corten_api::machine::{FeaturesInfo, MemInfo, PlatformInfo, Version, VersionInfo};
use corten_api::storage::storage_service_server::StorageService;
use corten_api::storage::{self as wire, DisksResponse};
use procfs::Current;
use tonic::{Request, Response};

use super::{Node, Reply};
use crate::storage::{Disk, DiskType};

pub fn version() -> Version {
    let platform = if corten_node::in_sandbox() { "container" } else { "metal" };
    let version = VersionInfo {
        tag: format!("{}{}", corten_api::VERSION_TAG_PREFIX, crate::facts::version()),
        os: "linux".to_owned(),
        arch: crate::facts::ARCHITECTURE.to_owned(),
        ..Default::default()
    };
    Version {
        metadata: None,
        version: Some(version),
        platform: Some(PlatformInfo { name: platform.to_owned(), mode: platform.to_owned() }),
        features: Some(FeaturesInfo { rbac: true }),
    }
}

fn kib(bytes: impl Into<Option<u64>>) -> u64 {
    bytes.into().unwrap_or_default() / 1024
}

pub fn memory() -> procfs::ProcResult<MemInfo> {
    let info = procfs::Meminfo::current()?;
    Ok(MemInfo {
        memtotal: kib(info.mem_total),
        memfree: kib(info.mem_free),
        memavailable: kib(info.mem_available),
        buffers: kib(info.buffers),
        cached: kib(info.cached),
        swapcached: kib(info.swap_cached),
        active: kib(info.active),
        inactive: kib(info.inactive),
        activeanon: kib(info.active_anon),
        inactiveanon: kib(info.inactive_anon),
        activefile: kib(info.active_file),
        inactivefile: kib(info.inactive_file),
        unevictable: kib(info.unevictable),
        mlocked: kib(info.mlocked),
        swaptotal: kib(info.swap_total),
        swapfree: kib(info.swap_free),
        dirty: kib(info.dirty),
        writeback: kib(info.writeback),
        anonpages: kib(info.anon_pages),
        mapped: kib(info.mapped),
        shmem: kib(info.shmem),
        slab: kib(info.slab),
        sreclaimable: kib(info.s_reclaimable),
        sunreclaim: kib(info.s_unreclaim),
        kernelstack: kib(info.kernel_stack),
        pagetables: kib(info.page_tables),
        nfsunstable: kib(info.nfs_unstable),
        bounce: kib(info.bounce),
        writebacktmp: kib(info.writeback_tmp),
        commitlimit: kib(info.commit_limit),
        committedas: kib(info.committed_as),
        vmalloctotal: kib(info.vmalloc_total),
        vmallocused: kib(info.vmalloc_used),
        vmallocchunk: kib(info.vmalloc_chunk),
        hardwarecorrupted: kib(info.hardware_corrupted),
        anonhugepages: kib(info.anon_hugepages),
        shmemhugepages: kib(info.shmem_hugepages),
        shmempmdmapped: kib(info.shmem_pmd_mapped),
        cmatotal: kib(info.cma_total),
        cmafree: kib(info.cma_free),
        hugepagesize: kib(info.hugepagesize),
        directmap4k: kib(info.direct_map_4k),
        directmap2m: kib(info.direct_map_2M),
        directmap1g: kib(info.direct_map_1G),
        hugepagestotal: info.hugepages_total.unwrap_or_default(),
        hugepagesfree: info.hugepages_free.unwrap_or_default(),
        hugepagesrsvd: info.hugepages_rsvd.unwrap_or_default(),
        hugepagessurp: info.hugepages_surp.unwrap_or_default(),
    })
}

fn disk(disk: &Disk) -> wire::Disk {
    let kind = match disk.kind {
        DiskType::Ssd => wire::disk::DiskType::Ssd,
        DiskType::Hdd => wire::disk::DiskType::Hdd,
        DiskType::Nvme => wire::disk::DiskType::Nvme,
        DiskType::Sd => wire::disk::DiskType::Sd,
        DiskType::Cd => wire::disk::DiskType::Cd,
    };
    wire::Disk {
        size: disk.size,
        model: disk.model.clone(),
        device_name: disk.dev_path.clone(),
        name: disk.name.clone(),
        serial: disk.serial.clone(),
        modalias: disk.modalias.clone(),
        uuid: disk.uuid.clone(),
        wwid: disk.wwid.clone(),
        r#type: kind.into(),
        bus_path: disk.bus_path.clone(),
        system_disk: disk.system_disk,
        subsystem: disk.subsystem.clone(),
        readonly: disk.readonly,
    }
}

#[tonic::async_trait]
impl StorageService for Node {
    async fn disks(&self, _: Request<()>) -> Reply<DisksResponse> {
        let disks = self.store.list::<Disk>().iter().map(|(_, found)| disk(found)).collect();
        Ok(Response::new(DisksResponse { messages: vec![wire::Disks { metadata: None, disks }] }))
    }
}
