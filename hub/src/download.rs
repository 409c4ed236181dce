//! Files of the Hugging Face hub, through the cache that its other clients use.

use std::env;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::Cache;
use hf_hub::api::Progress;
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};

use crate::Result;
use crate::transfer::{Meter, watched};

const USUAL_PATIENCE: Duration = Duration::from_secs(30);

/// Where files come from, and where they are kept.
#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub is_offline: bool,
    /// How long it may send nothing.
    pub patience: Duration,
}

impl Hub {
    /// Obeys `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_HUB_OFFLINE` and
    /// `HF_HUB_DOWNLOAD_TIMEOUT`.
    pub fn from_environment() -> Result<Hub> {
        let variable =
            |name| env::var(name).ok().map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
        let (home, offline) = (Cache::from_env(), variable("HF_HUB_OFFLINE").unwrap_or_default());
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let seconds = |text: String| {
            let count = text.parse().ok().filter(|&count| count > 0);
            count.map(Duration::from_secs).ok_or(format!(
                "HF_HUB_DOWNLOAD_TIMEOUT is {text:?}, but must be a whole number of seconds above 0"
            ))
        };
        Ok(Hub {
            patience: variable("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(USUAL_PATIENCE), seconds)?,
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: variable("HF_HUB_CACHE").map_or_else(|| home.path().clone(), PathBuf::from),
            token: variable("HF_TOKEN").or_else(|| home.token()),
            is_offline: ["1", "on", "true", "yes"].contains(&&*offline.to_lowercase()),
        })
    }

    /// One of a model's files, downloaded with a progress bar unless it has been before. None if the
    /// model lacks it, or if it would have to be downloaded while offline.
    pub fn file(&self, model: &str, name: &str) -> Result<Option<PathBuf>> {
        let known = self.cached(model, name);
        if known.is_some() || self.is_offline || self.absence(model, name).exists() {
            return Ok(known);
        }
        let (hub, model, name) = (self.clone(), model.to_owned(), name.to_owned());
        watched(self.patience, move |meter| hub.download(&model, &name, meter))
    }

    /// Whether [`file`](Self::file) would give one. Nothing is downloaded.
    pub fn has(&self, model: &str, name: &str) -> Result<bool> {
        let is_cached = self.cached(model, name).is_some();
        if is_cached || self.is_offline || self.absence(model, name).exists() {
            return Ok(is_cached);
        }
        let request = self.request(&self.repository(model)?.url(name)).set("Range", "bytes=0-0");
        watched(self.patience, |_meter| Ok(found(request.call())?.is_some()))
    }

    fn cached(&self, model: &str, name: &str) -> Option<PathBuf> {
        let usual = Cache::new(self.cache.clone()).model(model.to_owned()).get(name);
        usual.or(Some(self.mirrored(model, name)).filter(|path| path.is_file()))
    }

    fn download(&self, model: &str, name: &str, meter: Meter) -> Result<Option<PathBuf>> {
        let repository = self.repository(model)?;
        let answer = match repository.download_with_progress(name, meter.clone()) {
            Ok(path) => return Ok(Some(path)),
            Err(ApiError::RequestError(error)) => Err(*error),
            // A mirror may leave out the headers that hf-hub files its downloads by.
            Err(ApiError::MissingHeader(_)) => self.request(&repository.url(name)).call(),
            Err(other) => return Err(other.into()),
        };
        if let Some(response) = found(answer)? {
            let path = self.mirrored(model, name);
            return save(response, name, &path, meter).map(|()| Some(path));
        }
        // So that a model that has run once starts without the network. A cache may be read-only.
        if !["config.json", "tokenizer.json"].contains(&name) {
            let absence = self.absence(model, name);
            let _ = fs::create_dir_all(folder(&absence)).and_then(|()| fs::write(absence, ""));
        }
        Ok(None)
    }

    /// Has the next run ask for a file again, though the hub lacked it.
    pub fn forget_absence(&self, model: &str, name: &str) {
        let _ = fs::remove_file(self.absence(model, name));
    }

    fn absence(&self, model: &str, name: &str) -> PathBuf {
        self.mirrored(model, name).with_added_extension("absent")
    }

    fn mirrored(&self, model: &str, name: &str) -> PathBuf {
        self.cache.join("mirrored").join(model.replace('/', "--")).join(name)
    }

    fn repository(&self, model: &str) -> Result<ApiRepo> {
        let builder = ApiBuilder::from_cache(Cache::new(self.cache.clone()));
        let api = builder.with_endpoint(self.endpoint.clone()).with_token(self.token.clone());
        Ok(api.build()?.model(model.to_owned()))
    }

    fn request(&self, url: &str) -> ureq::Request {
        // A model that has been renamed is redirected within the hub, and still needs the token.
        let agent = ureq::builder().redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost);
        let request = agent.try_proxy_from_env(true).build().get(url);
        match &self.token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        }
    }
}

/// The response that has a file, unless the hub lacks it.
fn found(
    answer: std::result::Result<ureq::Response, ureq::Error>,
) -> Result<Option<ureq::Response>> {
    match answer {
        Ok(response) if response.content_type() == "text/html" => {
            let url = response.get_url();
            Err(format!("{url} is a web page, as a proxy gives for signing in").into())
        }
        Ok(response) => Ok(Some(response)),
        Err(ureq::Error::Status(404, _)) => Ok(None),
        Err(error @ ureq::Error::Status(401 | 403, _)) => {
            Err(format!("{error}; the name is wrong, or the model needs a token in HF_TOKEN")
                .into())
        }
        Err(error) => Err(error.into()),
    }
}

fn folder(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

fn save(response: ureq::Response, name: &str, path: &Path, mut meter: Meter) -> Result<()> {
    let length = response.header("content-length").and_then(|length| length.parse().ok());
    meter.init(length.unwrap_or(0), name);
    fs::create_dir_all(folder(path))?;
    // A temporary file's own permissions would keep the cache's other users out.
    let mut partial =
        tempfile::Builder::new().make_in(folder(path), |own| fs::File::create_new(own))?;
    let mut body = BufReader::new(response.into_reader());
    while let length @ 1.. = body.fill_buf()?.len() {
        partial.write_all(body.buffer())?;
        body.consume(length);
        meter.update(length);
    }
    partial.persist(path)?;
    Ok(())
}
