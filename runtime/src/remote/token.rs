//! The secret that a server and its clients share.

use std::{env, fmt};

use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use crate::{Error, Result};

const SETTING: &str = "TENSORWELD_TOKEN";

/// The value of an `Authorization` header. Nothing displays it.
#[derive(Clone)]
pub(super) struct Token(String);

impl Token {
    pub fn new(secret: &str) -> Result<Token> {
        match secret.trim() {
            "" => Err(Error::input(format!(
                "a token is needed: set {SETTING} to the same secret for the server and its \
                 clients, such as one from `openssl rand -hex 16`"
            ))),
            secret if secret.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Ok(Token(format!("Bearer {secret}")))
            }
            _ => Err(Error::input("a token may hold only ASCII letters, digits and punctuation")),
        }
    }

    pub fn from_environment() -> Result<Token> {
        Token::new(&env::var_os(SETTING).unwrap_or_default().to_string_lossy())
    }

    pub fn header(&self) -> &str {
        &self.0
    }

    /// Compares digests, so that the time taken tells neither a prefix nor the length.
    pub fn admits(&self, header: &[u8]) -> bool {
        digest(&SHA256, self.0.as_bytes()).as_ref().ct_eq(digest(&SHA256, header).as_ref()).into()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("..")
    }
}
