//! A content-addressed store on disk.

use std::hash::Hasher;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fmt, fs, process};

use siphasher::sip128::{Hasher128, SipHasher13};

/// A folder of entries, shared safely between processes. A damaged entry is a miss, and a folder
/// that cannot be written is a cache that always misses.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
}

/// The digest of everything that an entry depends on. It displays in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key([u8; 16]);

impl Cache {
    pub fn new(folder: impl Into<PathBuf>) -> Cache {
        Cache { folder: folder.into() }
    }

    /// `TENSORWELD_CACHE_DIR`, or a folder in the user's cache directory if there is one.
    pub fn of_user() -> Option<Cache> {
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let standard = || {
            let home = || Some(path("HOME")?.join(".cache"));
            Some(
                path("XDG_CACHE_HOME")
                    .or_else(|| path("LOCALAPPDATA"))
                    .or_else(home)?
                    .join("tensorweld"),
            )
        };
        path("TENSORWELD_CACHE_DIR").or_else(standard).map(Cache::new)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn key(parts: &[&[u8]]) -> Key {
        let mut hasher = SipHasher13::new();
        for part in parts {
            hasher.write(&(part.len() as u64).to_le_bytes());
            hasher.write(part);
        }
        Key(hasher.finish128().as_bytes())
    }

    pub fn get(&self, key: &Key) -> Option<Vec<u8>> {
        let mut bytes = fs::read(self.folder.join(key.to_string())).ok()?;
        let checksum = bytes.split_off(bytes.len().checked_sub(size_of::<Key>())?);
        (checksum == Cache::key(&[&key.0, &bytes]).0).then_some(bytes)
    }

    pub fn put(&self, key: &Key, bytes: &[u8]) {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        let write = WRITES.fetch_add(1, Ordering::Relaxed);
        let temporary = self.folder.join(format!("{key}.{}.{write}", process::id()));
        let written = fs::create_dir_all(&self.folder)
            .and_then(|()| fs::write(&temporary, [bytes, &Cache::key(&[&key.0, bytes]).0].concat()))
            .and_then(|()| fs::rename(&temporary, self.folder.join(key.to_string())));
        if written.is_err() {
            let _ = fs::remove_file(temporary);
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, key) = (Cache::new(folder.path().join("new")), Cache::key(&[b"source"]));
        assert_eq!(cache.get(&key), None);
        cache.put(&key, b"image");
        assert_eq!(cache.get(&key).unwrap(), b"image");

        let path = cache.folder().join(key.to_string());
        let whole = fs::read(&path).unwrap();
        for damaged in [&whole[1..], &whole[..3]] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(cache.get(&key), None);
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_always_misses() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (cache, key) = (Cache::new(file.path().join("inside")), Cache::key(&[b"source"]));
        cache.put(&key, b"image");
        assert_eq!(cache.get(&key), None);
    }

    #[test]
    fn competing_writers_leave_a_whole_entry() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, key) = (&Cache::new(folder.path()), &Cache::key(&[b"source"]));
        std::thread::scope(|scope| {
            for writer in 0..4 {
                scope.spawn(move || {
                    for _ in 0..10 {
                        cache.put(key, &[writer; 5000]);
                        let entry = cache.get(key).unwrap();
                        assert_eq!(entry, [entry[0]; 5000]);
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn keys_tell_parts_apart() {
        assert_ne!(Cache::key(&[b"ab", b"c"]), Cache::key(&[b"a", b"bc"]));
    }
}
