//! Who is connected, and for how long they have been silent.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use ring::rand::{SystemRandom, generate};

use super::routes::Rejection;
use super::session::Session;
use crate::{Device, lock};

#[derive(Default)]
pub(super) struct Sessions(Mutex<HashMap<String, Lease>>);

struct Lease {
    session: Arc<Mutex<Session>>,
    renewed: Instant,
}

impl Sessions {
    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }

    /// A new session's name. It is random, so that a client of an earlier server matches none.
    pub fn open(&self, device: &Device, most: usize) -> Result<String, Rejection> {
        let unavailable = |why| (StatusCode::SERVICE_UNAVAILABLE, why);
        let random = generate::<[u8; 16]>(&SystemRandom::new())
            .map_err(|_| unavailable("the system gives no random numbers".to_owned()))?;
        let name = format!("{:032x}", u128::from_le_bytes(random.expose()));
        let mut leases = lock(&self.0);
        if leases.len() >= most {
            return Err(unavailable(format!("it has as many clients as it allows, {most}")));
        }
        let session = Arc::new(Mutex::new(Session::new(device)));
        leases.insert(name.clone(), Lease { session, renewed: Instant::now() });
        Ok(name)
    }

    pub fn renew(&self, name: &str) -> Result<Arc<Mutex<Session>>, Rejection> {
        let mut leases = lock(&self.0);
        let Some(lease) = leases.get_mut(name) else {
            let why = "this client's models are gone, because it was out of reach for too long or \
                       the server restarted; connect again, and resume from a checkpoint";
            return Err((StatusCode::GONE, why.to_owned()));
        };
        lease.renewed = Instant::now();
        Ok(lease.session.clone())
    }

    pub fn close(&self, name: &str) {
        // Freeing waits for the device, and so happens once the lock has been released.
        let closed = lock(&self.0).remove(name);
        drop(closed);
    }

    pub fn expire(&self, lease: Duration) {
        let is_over = |_: &String, own: &mut Lease| own.renewed.elapsed() > lease;
        let expired: Vec<_> = lock(&self.0).extract_if(is_over).collect();
        drop(expired);
    }
}
