use std::path::PathBuf;

const PROTOS: &[&str] = &[
    "cluster.proto",
    "corten.proto",
    "corten_join.proto",
    "corten_certificates.proto",
    "corten_backup.proto",
    "corten_config.proto",
    "corten_upgrade.proto",
    "cosi.proto",
    "machine.proto",
    "storage.proto",
    "time.proto",
];

/// Messages that can hold keys. `lib.rs` gives them a `Debug` that shows nothing.
const SECRET: &[&str] = &[
    ".common.Data",
    ".corten.v1.IssuedCertificate",
    ".corten.v1.JoinRequest",
    ".corten.v1.ListMembersRequest",
    ".corten.v1.RedeemRequest",
    ".corten.v1.RedeemResponse",
    ".corten.v1.SyncRequest",
    ".corten.v1.Token",
    ".corten.v1.ApplyPolicyRequest",
    ".corten.v1.ConfigText",
    ".corten.v1.IssuedKubeconfig",
    ".corten.v1.Policy",
    ".cosi.resource.MachineConfigSpec",
    ".cosi.resource.Spec",
    ".machine.ApplyConfigurationRequest",
    ".machine.GenerateClientConfiguration",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).include_source_info(true).open_files(PROTOS)?;
    // For the test that the role table and the protos agree.
    let descriptors = PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin");
    std::fs::write(descriptors, compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure()
        .build_transport(false)
        .skip_debug(SECRET)
        // Skipping covers nested types too.
        .enum_attribute(".machine.ApplyConfigurationRequest.Mode", "#[derive(Debug)]")
        .enum_attribute(".machine.ApplyConfigurationRequest.Safeguard", "#[derive(Debug)]")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
