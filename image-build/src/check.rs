//! The rules that every tree passes before it is used: no shell, no script, no missing library.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::read::elf::{Dyn, ElfFile64, ProgramHeader, SectionHeader};
use object::{Endianness, ReadCache, ReadRef, elf};

use crate::tree::{Content, Node, Tree};

/// Where glibc's loader looks, there being no `ld.so.cache`.
pub const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";

const SHELLS: [&str; 16] = [
    "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "posh", "rbash", "sash", "sh", "tcsh", "toybox",
    "yash", "zsh",
];

enum Kind {
    Elf(Linking),
    Script,
    Other,
}

/// What an ELF file asks of the loader, and what it offers.
#[derive(Default)]
struct Linking {
    interpreter: Option<String>,
    search_path: Vec<String>,
    /// Each library, with the symbol versions needed from it.
    libraries: BTreeMap<String, Vec<String>>,
    versions: BTreeSet<String>,
}

/// Fails with every problem at once. `what` names the tree.
pub fn check(what: &str, tree: &Tree) -> Result<()> {
    let mut problems = Vec::new();
    for (path, node) in tree.nodes() {
        let found = problems_of(tree, path, node).with_context(|| format!("reading {} of {what}", path.display()))?;
        problems.extend(found.iter().map(|problem| format!("\n  {} {problem}", path.display())));
    }
    ensure!(problems.is_empty(), "refusing {what}:{}", problems.concat());
    Ok(())
}

fn problems_of(tree: &Tree, path: &Path, node: &Node) -> Result<Vec<String>> {
    if SHELLS.iter().any(|shell| path.ends_with(shell)) && *node != Node::Folder {
        return Ok(vec!["is a shell".into()]);
    }
    let Node::File { content, executable } = node else { return Ok(Vec::new()) };
    Ok(match classify(content)? {
        Kind::Elf(linking) => unmet_needs(tree, path, &linking)?,
        Kind::Script => vec!["is a script".into()],
        Kind::Other if *executable => vec!["is executable, but is not a program".into()],
        Kind::Other => Vec::new(),
    })
}

fn unmet_needs(tree: &Tree, path: &Path, linking: &Linking) -> Result<Vec<String>> {
    let missing = |name| format!("needs {name}; keep that in rootfs/packages.toml, or link statically");
    let mut problems = Vec::from_iter(linking.interpreter.iter().filter(|path| tree.file(path).is_none()).map(missing));
    let origin = path.parent().unwrap_or(path).to_string_lossy();
    let own_folders = linking.search_path.iter().map(|folder| PathBuf::from(folder.replace("$ORIGIN", &origin)));
    let folders: Vec<_> = own_folders.chain([LIBRARIES.into()]).collect();
    for (name, versions) in &linking.libraries {
        let library = folders.iter().find_map(|folder| tree.file(folder.join(name)));
        let Some(Kind::Elf(library)) = library.map(classify).transpose()? else {
            problems.push(missing(name));
            continue;
        };
        let absent = versions.iter().filter(|version| !library.versions.contains(*version));
        problems.extend(absent.map(|version| format!("needs {version}, which is newer than the image's {name}")));
    }
    Ok(problems)
}

fn classify(content: &Content) -> Result<Kind> {
    match content {
        Content::Bytes(bytes) => classify_data(&bytes[..]),
        // Reads the headers only: the programs are hundreds of megabytes.
        Content::Cached(path) => classify_data(&ReadCache::new(File::open(path)?)),
    }
}

fn classify_data<'a>(data: impl ReadRef<'a>) -> Result<Kind> {
    let starts_with = |magic: &[u8]| data.read_bytes_at(0, magic.len() as u64) == Ok(magic);
    Ok(if starts_with(b"\x7fELF") {
        Kind::Elf(linking(data)?)
    } else if starts_with(b"#!") {
        Kind::Script
    } else {
        Kind::Other
    })
}

fn linking<'a>(data: impl ReadRef<'a>) -> Result<Linking> {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let file = ElfFile64::<Endianness, _>::parse(data)?;
    let (endian, sections) = (file.endian(), file.elf_section_table());
    let mut linking = Linking::default();
    for segment in file.elf_program_headers() {
        linking.interpreter = linking.interpreter.or(segment.interpreter(endian, data)?.map(text));
    }
    // patchelf has left rubbish in the reserved first section of conda-forge's programs.
    for section in sections.iter().skip(1) {
        let Some((entries, strings)) = section.dynamic(endian, data)? else { continue };
        let strings = sections.strings(endian, data, strings)?;
        for entry in entries {
            let value = || entry.string(endian, strings).map(text);
            match entry.d_tag(endian) {
                elf::DT_NEEDED => drop(linking.libraries.insert(value()?, Vec::new())),
                elf::DT_RPATH | elf::DT_RUNPATH => linking.search_path.extend(value()?.split(':').map(str::to_owned)),
                _ => {}
            }
        }
    }
    if let Some((mut libraries, strings)) = sections.gnu_verneed(endian, data)? {
        let strings = sections.strings(endian, data, strings)?;
        while let Some((library, mut versions)) = libraries.next()? {
            let needed = linking.libraries.entry(text(library.file(endian, strings)?)).or_default();
            while let Some(version) = versions.next()? {
                needed.push(text(version.name(endian, strings)?));
            }
        }
    }
    if let Some((mut definitions, strings)) = sections.gnu_verdef(endian, data)? {
        let strings = sections.strings(endian, data, strings)?;
        while let Some((_, mut names)) = definitions.next()? {
            if let Some(name) = names.next()? {
                linking.versions.insert(text(name.name(endian, strings)?));
            }
        }
    }
    Ok(linking)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIBC: &str = "/usr/lib/x86_64-linux-gnu/libc.so.6";
    const LOADER: &str = "/usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2";
    const PROGRAM: (&str, &str) = ("/usr/bin/true", "/usr/bin/true");
    const LOADERS: [(&str, &str); 2] = [("/lib64/ld-linux-x86-64.so.2", LOADER), (LOADER, LOADER)];

    /// The verdict on a tree of this host's files, each given as its path in the tree and on the host.
    fn verdict(files: &[(&str, &str)]) -> Result<(), String> {
        let mut tree = Tree::default();
        for (path, source) in files {
            tree.add_program(path, Content::Cached(source.into())).unwrap();
        }
        check("the tree", &tree).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_program_needs_its_loader_and_its_libraries() {
        assert_eq!(verdict(&[PROGRAM, LOADERS[0], LOADERS[1], (LIBC, LIBC)]), Ok(()));
        let error = verdict(&[PROGRAM]).unwrap_err();
        assert!(error.contains("/usr/bin/true needs libc.so.6"), "{error}");
        assert!(error.contains("/usr/bin/true needs /lib64/ld-linux-x86-64.so.2"), "{error}");
    }

    #[test]
    fn a_library_without_the_needed_symbol_versions_is_refused() {
        let error = verdict(&[PROGRAM, LOADERS[0], LOADERS[1], (LIBC, LOADER)]).unwrap_err();
        assert!(error.contains("needs GLIBC_2.14, which is newer than the image's libc.so.6"), "{error}");
    }

    #[test]
    fn shells_scripts_and_false_programs_are_refused() {
        let mut tree = Tree::default();
        tree.add_program("/usr/bin/busybox", Content::Cached(std::env::current_exe().unwrap())).unwrap();
        tree.add("/usr/bin/sh", Node::Link("busybox".into())).unwrap();
        tree.add_file("/etc/hook", "#!/usr/bin/env python3\n").unwrap();
        tree.add_program("/usr/bin/empty", Content::Bytes(Vec::new())).unwrap();
        let error = check("the tree", &tree).unwrap_err().to_string();
        for problem in ["busybox is a shell", "sh is a shell", "hook is a script", "empty is executable, but"] {
            assert!(error.contains(problem), "{error}");
        }
    }
}
