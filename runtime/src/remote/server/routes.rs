//! The HTTP interface. All of it but the page, which holds no data, needs the token.

use std::sync::Arc;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONNECTION, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post, put};
use http_body_util::BodyExt;
use serde_json::json;
use tokio::time::timeout;

use super::{Limits, Service};
use crate::remote::wire::{VERSION, Welcome};
use crate::{Device, lock};

pub(super) type Rejection = (StatusCode, String);
type Shared = State<Arc<Service>>;

const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; \
    style-src 'unsafe-inline'; connect-src 'self'; form-action 'none'; frame-ancestors 'none'";

pub(super) fn router(service: Arc<Service>) -> Router {
    let devices = Device::list().devices;
    let (id, model) = (service.device.to_string(), service.recipe.program.fingerprint);
    let capacity = devices.iter().find(|device| device.id == id).and_then(|device| device.memory);
    let list =
        move || async move { json(json!({ "serving": id, "model": model, "devices": devices })) };
    let page =
        || async { ([(CONTENT_SECURITY_POLICY, PAGE_POLICY)], Html(include_str!("page.html"))) };
    Router::new()
        .route("/v1/devices", get(list))
        .route("/v1/status", get(move |service| status(service, capacity)))
        .route("/v1/sessions", post(open))
        .route("/v1/sessions/{session}", put(renew).delete(close))
        .route("/v1/sessions/{session}/{batch}", put(run))
        .layer(from_fn_with_state(service.clone(), authorise))
        .route("/", get(page))
        .with_state(service)
}

async fn authorise(State(service): Shared, request: Request, next: Next) -> Response {
    let given = request.headers().get(AUTHORIZATION);
    if given.is_some_and(|header| service.token.admits(header.as_bytes())) {
        return next.run(request).await;
    }
    let why = "the token is missing or wrong; TENSORWELD_TOKEN must be the server's";
    (StatusCode::UNAUTHORIZED, [(CONNECTION, "close")], why).into_response()
}

fn json(value: serde_json::Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

async fn status(State(service): Shared, capacity: Option<u64>) -> Response {
    let Service { device, sessions, board, .. } = &*service;
    let (runs, held) = board.report();
    let arrays = device.backend().map_or(0, |backend| backend.memory().held_bytes());
    json(json!({
        "device": device.to_string(),
        "hardware": device.name(),
        "clients": sessions.count(),
        "memory": { "models": held, "arrays": arrays, "capacity": capacity },
        "runs": runs,
    }))
}

async fn open(State(service): Shared) -> Result<Response, Rejection> {
    let Limits { clients, request_bytes, lease } = service.limits;
    Ok(json(json!(Welcome {
        version: VERSION.to_owned(),
        session: service.sessions.open(&service.device, clients)?,
        hardware: service.device.name().to_owned(),
        request_bytes,
        lease_milliseconds: lease.as_millis().try_into().unwrap_or(u64::MAX),
    })))
}

async fn renew(State(service): Shared, Path(session): Path<String>) -> Result<(), Rejection> {
    service.sessions.renew(&session).map(drop)
}

async fn close(State(service): Shared, Path(session): Path<String>) {
    service.sessions.close(&session);
}

async fn run(
    State(service): Shared,
    Path((session, number)): Path<(String, u64)>,
    body: Body,
) -> Result<Response, Rejection> {
    // Read first, because a client that is still sending would miss a refusal.
    let batch = receive(body, service.limits).await?;
    let session = service.sessions.renew(&session)?;
    let reply = lock(&session).run(&service, number, &batch)?;
    Ok(reply.into_response())
}

async fn receive(mut body: Body, limits: Limits) -> Result<Vec<u8>, Rejection> {
    let mut bytes = Vec::new();
    loop {
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        if bytes.len().saturating_add(announced) > limits.request_bytes {
            let why = format!("a request may have at most {} bytes", limits.request_bytes);
            return Err((StatusCode::PAYLOAD_TOO_LARGE, why));
        }
        match timeout(limits.lease, body.frame()).await {
            Ok(None) => return Ok(bytes),
            Ok(Some(Ok(frame))) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
            _ => return Err((StatusCode::BAD_REQUEST, "the request was cut short".to_owned())),
        }
    }
}
