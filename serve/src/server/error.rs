//! Errors in OpenAI's format.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::engine::Refusal;

#[derive(Debug)]
pub struct Failure {
    status: StatusCode,
    message: String,
    parameter: Option<String>,
    code: Option<&'static str>,
}

impl Failure {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Failure {
        Failure { status, message: message.into(), parameter: None, code: Some(code) }
    }

    /// `why` continues a sentence that starts with the parameter's name.
    pub fn invalid(parameter: &str, why: impl std::fmt::Display) -> Failure {
        let (message, parameter) =
            (format!("`{parameter:.100}` {why}"), Some(format!("{parameter:.100}")));
        Failure { status: StatusCode::BAD_REQUEST, message, parameter, code: None }
    }

    pub fn unsupported(parameter: &str) -> Failure {
        Failure {
            code: Some("unsupported_parameter"),
            ..Failure::invalid(parameter, "is not supported by this server")
        }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.parameter, "code": self.code}})
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Failure {
        let (status, code) = match &refusal {
            Refusal::Invalid(parameter, why) => return Failure::invalid(parameter, why),
            Refusal::TooLong(_) => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Refusal::Busy => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            Refusal::Stopped => (StatusCode::INTERNAL_SERVER_ERROR, "model_failed"),
        };
        Failure::new(status, code, refusal.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let (name, value) = match self.status {
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
