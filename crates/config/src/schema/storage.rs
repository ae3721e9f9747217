//! The keys that describe volumes.

use super::{Field, Shape, choice, flag, key, number, object, record, records, text};

pub(super) const NO_VOLUME: &str = "the volume would not be set up";

pub(super) const DISKS: Field =
    records!("disks", text("device"), records!("partitions", text("size"), text("mountpoint"))).refused(NO_VOLUME);

pub(super) const SYSTEM_DISK_ENCRYPTION: Field =
    record!("systemDiskEncryption", encryption("state"), encryption("ephemeral"))
        .refused("the disk would not be encrypted");

pub(super) const VOLUME: &[Field] = &[
    text("name"),
    record!("provisioning", record!("diskSelector", text("match")), flag("grow"), text("minSize"), text("maxSize")),
    encryption("encryption"),
];

const fn encryption(name: &'static str) -> Field {
    record!(
        name,
        choice("provider", &["luks2"]),
        records!(
            "keys",
            number("slot"),
            record!("static", text("passphrase").secret()),
            object("nodeID"),
            record!("kms", text("endpoint")),
            record!(
                "tpm",
                record!("options", key("pcrs", Shape::List(&Shape::Integer(23)))),
                flag("checkSecurebootStatusOnEnroll"),
            ),
            flag("lockToState"),
        ),
        choice("cipher", &["aes-xts-plain64", "xchacha12,aes-adiantum-plain64", "xchacha20,aes-adiantum-plain64"]),
        number("keySize"),
        number("blockSize"),
        key("options", Shape::List(&Shape::Choice(&["no_read_workqueue", "no_write_workqueue", "same_cpu_crypt"]))),
    )
}
