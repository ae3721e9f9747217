//! What sysfs says about the hardware behind a link.

use std::fs;
use std::path::Path;

use crate::network::kernel::Device;

/// `sysfs` is where it is mounted.
pub fn device(sysfs: &Path, link: &str) -> Device {
    let folder = sysfs.join("class/net").join(link);
    let Ok(device) = folder.join("device").canonicalize() else { return Device::default() };
    let link_name = |path: &Path| fs::read_link(path).map(|target| name(&target)).unwrap_or_default();
    // A virtio device is the child of the PCI function that people know it by.
    let is_virtio = link_name(&device.join("subsystem")) == "virtio";
    let slot = device.parent().filter(|_| is_virtio).unwrap_or(&device);
    let id = |file| Some(text(&slot.join(file))?.strip_prefix("0x")?.to_owned());
    Device {
        driver: link_name(&device.join("driver")),
        bus_path: name(slot),
        pci_id: id("vendor").zip(id("device")).map(|(vendor, device)| format!("{vendor}:{device}")).unwrap_or_default(),
        names: pci_names(sysfs, &folder, slot).unwrap_or_default(),
    }
}

fn name(path: &Path) -> String {
    path.file_name().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default()
}

fn text(file: &Path) -> Option<String> {
    fs::read_to_string(file).ok().map(|text| text.trim().to_owned())
}

/// The names of systemd.net-naming-scheme(7) by firmware index, by slot and by path, which Talos configs use.
fn pci_names(sysfs: &Path, link: &Path, function: &Path) -> Option<Vec<String>> {
    let address = name(function);
    let numbers: Option<Vec<_>> = address.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok()).collect();
    let [domain, bus, slot, number] = numbers?[..] else { return None };
    let card = address.rsplit_once('.')?.0;
    let has_several = number > 0 || function.with_file_name(format!("{card}.1")).exists();
    let port = match (text(&link.join("phys_port_name")), text(&link.join("dev_port"))) {
        (Some(port), _) if !port.is_empty() => format!("n{port}"),
        (_, Some(port)) if port != "0" => format!("d{port}"),
        _ => String::new(),
    };
    let prefix = if domain > 0 { format!("enP{domain}") } else { "en".to_owned() };
    let suffix = if has_several { format!("f{number}{port}") } else { port.clone() };

    let onboard = text(&function.join("acpi_index")).or_else(|| text(&function.join("index")));
    let mut slots = fs::read_dir(sysfs.join("bus/pci/slots")).into_iter().flatten().flatten().map(|entry| entry.path());
    let hotplug = slots.find(|slot| text(&slot.join("address")).as_deref() == Some(card));
    let names = [
        onboard.map(|index| format!("eno{index}{port}")),
        hotplug.map(|slot| format!("{prefix}s{}{suffix}", name(&slot))),
        Some(format!("{prefix}p{bus}s{slot}{suffix}")),
    ];
    Some(names.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_virtio_link_is_known_by_its_pci_function() {
        let root = tempfile::tempdir().unwrap();
        let (function, slot) = (root.path().join("0000:00:12.0"), root.path().join("bus/pci/slots/18"));
        let link = root.path().join("class/net/eth0");
        [&link, &slot, &function.join("virtio0")].map(fs::create_dir_all).into_iter().for_each(Result::unwrap);
        fs::write(function.join("vendor"), "0x1af4\n").unwrap();
        fs::write(function.join("device"), "0x1000\n").unwrap();
        fs::write(slot.join("address"), "0000:00:12\n").unwrap();
        symlink(function.join("virtio0"), link.join("device")).unwrap();
        symlink("../../bus/virtio", function.join("virtio0/subsystem")).unwrap();
        symlink("../../bus/virtio/drivers/virtio_net", function.join("virtio0/driver")).unwrap();
        let expected = Device {
            driver: "virtio_net".into(),
            bus_path: "0000:00:12.0".into(),
            pci_id: "1af4:1000".into(),
            names: vec!["ens18".into(), "enp0s18".into()],
        };
        assert_eq!(device(root.path(), "eth0"), expected);
    }
}
