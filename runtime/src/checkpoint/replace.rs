//! Replacing a file only by a complete one.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

const PREFIX: &str = "tensorweld-";
const SUFFIX: &str = ".partial";

/// How long another machine's partial file must have been idle to count as abandoned.
const PATIENCE: Duration = Duration::from_secs(3600);

/// How the names of this machine's partial files start. Some shared file systems show a lock only
/// to the kernel that holds it, so the name says which kernel that is.
static OWN_PREFIX: LazyLock<String> = LazyLock::new(|| {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{PREFIX}{}-", boot.get(..8).unwrap_or("0"))
});

/// A file that is being written. Dropping it unfinished leaves the old one.
pub(crate) struct Replacement {
    /// Locked, which tells other saves that its writer is alive.
    pub file: File,
    /// Where it is meanwhile. A pipe or a device is written directly.
    partial: Option<PathBuf>,
    target: PathBuf,
}

impl Replacement {
    pub fn of(path: &Path) -> io::Result<Replacement> {
        let old = match fs::metadata(path) {
            Ok(old) if old.is_dir() => return Err(io::Error::other("it is a folder")),
            Ok(old) if !old.is_file() => {
                let file = File::create(path)?;
                return Ok(Replacement { file, partial: None, target: path.to_owned() });
            }
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            old => old.ok(),
        };
        // Not `canonicalize`, since a link may lead to a file that does not exist yet. A cycle of
        // links has failed above.
        let mut target = path.to_owned();
        while let Ok(next) = fs::read_link(&target) {
            target = target.with_file_name(next);
        }
        if target.file_name().is_none() {
            return Err(io::Error::other("it does not name a file"));
        }
        remove_abandoned(&target);
        let (file, partial) = create_beside(&target, old.as_ref())?;
        old.inspect(|old| copy_access(old, &file));
        Ok(Replacement { file, partial: Some(partial), target })
    }

    pub fn finish(mut self) -> io::Result<()> {
        let Some(partial) = &self.partial else { return Ok(()) };
        self.file.sync_all()?;
        fs::rename(partial, &self.target)?;
        self.partial = None;
        // Makes the new name outlast a power cut, on the systems that can.
        let _ = File::open(self.target.with_file_name(".")).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        // If this fails, the next save tries again.
        let _ = self.partial.as_ref().map(fs::remove_file);
    }
}

/// A new locked file, which is never open to more users than the `old` one.
#[cfg_attr(not(unix), expect(unused_variables))]
fn create_beside(target: &Path, old: Option<&Metadata>) -> io::Result<(File, PathBuf)> {
    static SAVES: AtomicU64 = AtomicU64::new(0);
    let mut options = File::options();
    options.write(true).create_new(true);
    #[cfg(unix)]
    if old.is_some() {
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    // WebAssembly has no processes, and panics when asked for one's id.
    let process = if cfg!(target_family = "wasm") { 0 } else { process::id() };
    loop {
        let save = SAVES.fetch_add(1, Ordering::Relaxed);
        let partial = target.with_file_name(format!("{}{process}-{save}{SUFFIX}", *OWN_PREFIX));
        let file = match options.open(&partial) {
            // Processes in two containers can have the same id.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
            file => file?,
        };
        // Until it was locked, another save could take it for abandoned. Without locks none does.
        if file.lock().is_err() || partial.try_exists()? {
            return Ok((file, partial));
        }
    }
}

/// Gives `file` the old one's owner, group and mode, as far as the user and the file system may.
fn copy_access(old: &Metadata, file: &File) {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        let _ = fchown(file, None, Some(old.gid()));
        let _ = fchown(file, Some(old.uid()), None);
    }
    let _ = file.set_permissions(old.permissions());
}

/// Removes the partial files that killed processes have left in the target's folder.
fn remove_abandoned(target: &Path) {
    for entry in fs::read_dir(target.with_file_name(".")).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Some(name) = name.to_str().and_then(|name| name.strip_suffix(SUFFIX)) else { continue };
        let Some(metadata) = entry.metadata().ok().filter(Metadata::is_file) else { continue };
        let idle = metadata.modified().ok().and_then(|time| time.elapsed().ok());
        let is_ours = name.starts_with(&*OWN_PREFIX)
            || (name.strip_prefix(PREFIX).is_some_and(is_serial) && idle > Some(PATIENCE))
            || is_named_after(name, target);
        if is_ours
            && let Ok(file) = File::open(entry.path())
            && file.try_lock_shared().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Whether this is `TARGET.PROCESS-SAVE`, as earlier releases named a partial file.
fn is_named_after(name: &str, target: &Path) -> bool {
    name.rsplit_once('.').is_some_and(|(stem, serial)| {
        target.file_name() == Some(OsStr::new(stem)) && is_serial(serial)
    })
}

/// Whether this is several numbers with hyphens between them.
fn is_serial(text: &str) -> bool {
    text.contains('-') && text.split('-').all(|part| u64::from_str_radix(part, 16).is_ok())
}
