//! The paths, and who may use them.

use std::net::IpAddr;
use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::{Path, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::StreamExt;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use super::error::Failure;
use super::request::{Endpoint, Order};
use super::{PATIENCE, Service, response};
use crate::engine::Refusal;

type Shared = State<Arc<Service>>;

pub fn router(service: Arc<Service>) -> Router {
    let unknown =
        async || Failure::new(StatusCode::NOT_FOUND, "unknown_url", "this server has no such path");
    let misused = async || {
        Failure::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "this path takes another method",
        )
    };
    Router::new()
        .route(
            "/v1/completions",
            post(|service, request| complete(service, Endpoint::Text, request)),
        )
        .route(
            "/v1/chat/completions",
            post(|service, request| complete(service, Endpoint::Chat, request)),
        )
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/metrics", get(metrics))
        .route_layer(from_fn_with_state(service.clone(), guard))
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/", get(page))
        .fallback(unknown)
        .method_not_allowed_fallback(misused)
        .with_state(service)
}

async fn guard(State(service): Shared, request: Request, next: Next) -> Result<Response, Failure> {
    match &service.key {
        Some(key) => check_key(request.headers(), key)?,
        None => check_local(request.headers())?,
    }
    Ok(next.run(request).await)
}

fn check_key(headers: &HeaderMap, key: &str) -> Result<(), Failure> {
    let given =
        headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    match given {
        Some((scheme, given))
            if scheme.eq_ignore_ascii_case("bearer")
                && bool::from(given.trim().as_bytes().ct_eq(key.as_bytes())) =>
        {
            Ok(())
        }
        _ => Err(Failure::new(
            StatusCode::UNAUTHORIZED,
            "invalid_api_key",
            "the API key is missing or wrong",
        )),
    }
}

/// Without a key, any page in this machine's browser could use the server.
fn check_local(headers: &HeaderMap) -> Result<(), Failure> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_local = |host: &str| {
        host.parse::<Authority>().is_ok_and(|own| {
            let name = own.host().trim_matches(['[', ']']);
            name.eq_ignore_ascii_case("localhost")
                || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        })
    };
    let host = text(header::HOST);
    if host.is_none_or(is_local)
        && text(header::ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == host)
    {
        return Ok(());
    }
    let why = "without an API key, this server answers only to a loopback name, and to no other site's page";
    Err(Failure::new(StatusCode::FORBIDDEN, "not_local", why))
}

async fn complete(
    State(service): Shared,
    endpoint: Endpoint,
    request: Request,
) -> Result<Response, Failure> {
    let late =
        |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long to come");
    let body =
        tokio::time::timeout(PATIENCE, body(request, service.body_limit)).await.map_err(late)??;
    let own = service.clone();
    let order = tokio::task::spawn_blocking(move || Order::read(&own, endpoint, &body));
    response::answer(service, endpoint, order.await.map_err(|_| Refusal::Stopped)??).await
}

async fn body(request: Request, limit: usize) -> Result<Vec<u8>, Failure> {
    let declared = request.body().size_hint().lower();
    let (mut parts, mut bytes) = (request.into_body().into_data_stream(), Vec::new());
    while declared.max(bytes.len() as u64) <= limit as u64 {
        let Some(part) = parts.next().await else { return Ok(bytes) };
        let broken = |error: axum::Error| {
            Failure::new(StatusCode::BAD_REQUEST, "invalid_body", error.to_string())
        };
        bytes.extend_from_slice(&part.map_err(broken)?);
    }
    // Many clients read no answer until they have sent all of their body.
    tokio::spawn(tokio::time::timeout(PATIENCE, parts.all(async |part| part.is_ok())));
    let why = format!("the body has more than {limit} bytes");
    Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", why))
}

fn description(service: &Service) -> Value {
    let context = service.engine.limits.context;
    json!({"id": service.name, "object": "model", "created": service.started, "owned_by": "tensorweld", "max_model_len": context})
}

async fn models(State(service): Shared) -> Json<Value> {
    Json(json!({"object": "list", "data": [description(&service)]}))
}

async fn model(State(service): Shared, Path(name): Path<String>) -> Result<Json<Value>, Failure> {
    service.check_name(&name).map(|()| Json(description(&service)))
}

async fn metrics(State(service): Shared) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        service.engine.metrics(),
    )
}

async fn page() -> impl IntoResponse {
    const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
                          connect-src 'self'; frame-ancestors 'none'";
    ([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(include_str!("page.html")))
}
