//! Files of the Hugging Face hub, through the cache that its other clients use.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use hf_hub::Cache;
use hf_hub::api::sync::{ApiBuilder, ApiError};
use indicatif::ProgressBar;

use crate::Result;

/// Where files come from, and where they are kept.
#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub is_offline: bool,
}

impl Hub {
    /// Obeys `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN` and `HF_HUB_OFFLINE`.
    pub fn from_environment() -> Hub {
        let variable =
            |name| env::var(name).ok().map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
        let (home, offline) = (Cache::from_env(), variable("HF_HUB_OFFLINE").unwrap_or_default());
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Hub {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: variable("HF_HUB_CACHE").map_or_else(|| home.path().clone(), PathBuf::from),
            token: variable("HF_TOKEN").or_else(|| home.token()),
            is_offline: ["1", "on", "true", "yes"].contains(&&*offline.to_lowercase()),
        }
    }

    /// One of a model's files, downloaded with a progress bar unless it has been before. None if the
    /// model lacks it, or if it would have to be downloaded while offline.
    pub fn file(&self, model: &str, name: &str) -> Result<Option<PathBuf>> {
        let cache = Cache::new(self.cache.clone());
        let mirrored = self.mirrored(model, name);
        let absent = mirrored.with_added_extension("absent");
        let known = cache
            .model(model.to_owned())
            .get(name)
            .or(mirrored.is_file().then(|| mirrored.clone()));
        if known.is_some() || self.is_offline || absent.exists() {
            return Ok(known);
        }
        let builder = ApiBuilder::from_cache(cache).with_endpoint(self.endpoint.clone());
        let repository = builder.with_token(self.token.clone()).build()?.model(model.to_owned());
        let error = match repository.get(name) {
            Ok(path) => return Ok(Some(path)),
            Err(ApiError::RequestError(error)) => *error,
            // A mirror may leave out the headers that hf-hub files its downloads by.
            Err(ApiError::MissingHeader(_)) => match self.get(&repository.url(name)) {
                Ok(response) if response.content_type() == "text/html" => {
                    let url = response.get_url();
                    return Err(
                        format!("{url} is a web page, as a proxy gives for signing in").into()
                    );
                }
                Ok(response) => return save(response, &mirrored).map(|()| Some(mirrored)),
                Err(error) => *error,
            },
            Err(other) => return Err(other.into()),
        };
        match error {
            ureq::Error::Status(404, _) => {
                // So that a model that has run once starts without the network. A cache may be read-only.
                if !["config.json", "tokenizer.json"].contains(&name) {
                    let _ =
                        fs::create_dir_all(folder(&absent)).and_then(|()| fs::write(absent, ""));
                }
                Ok(None)
            }
            ureq::Error::Status(401 | 403, _) => {
                Err(format!("{error}; the name is wrong, or the model needs a token in HF_TOKEN")
                    .into())
            }
            _ => Err(error.into()),
        }
    }

    /// Has the next run ask for a file again, though the hub lacked it.
    pub fn forget_absence(&self, model: &str, name: &str) {
        let _ = fs::remove_file(self.mirrored(model, name).with_added_extension("absent"));
    }

    fn mirrored(&self, model: &str, name: &str) -> PathBuf {
        self.cache.join("mirrored").join(model.replace('/', "--")).join(name)
    }

    fn get(&self, url: &str) -> std::result::Result<ureq::Response, Box<ureq::Error>> {
        let mut request = ureq::builder().try_proxy_from_env(true).build().get(url);
        if let Some(token) = &self.token {
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        Ok(request.call()?)
    }
}

fn folder(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

fn save(response: ureq::Response, path: &Path) -> Result<()> {
    let length = response.header("content-length").and_then(|length| length.parse().ok());
    let bar = length.map_or_else(ProgressBar::new_spinner, ProgressBar::new);
    fs::create_dir_all(folder(path))?;
    // A temporary file's own permissions would keep the cache's other users out.
    let mut partial =
        tempfile::Builder::new().make_in(folder(path), |own| fs::File::create_new(own))?;
    std::io::copy(&mut bar.wrap_read(response.into_reader()), &mut partial)?;
    bar.finish_and_clear();
    partial.persist(path)?;
    Ok(())
}
