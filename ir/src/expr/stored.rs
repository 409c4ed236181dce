//! An expression in a plan's JSON: a number, or a list of terms.

use std::fmt;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Expr, Name};

impl Serialize for Expr {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.as_const() {
            Some(value) => value.serialize(serializer),
            None => self.terms().serialize(serializer),
        }
    }
}

/// An untagged enum would do the same, but buffers its input and is slow to compile.
struct NumberOrTerms;

impl<'de> Visitor<'de> for NumberOrTerms {
    type Value = Expr;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a number or a list of terms")
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Expr, E> {
        Ok(Expr::constant(value))
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Expr, E> {
        value.try_into().map(Expr::constant).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, terms: A) -> Result<Expr, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(terms)).map(Expr::from_terms)
    }
}

impl<'de> Deserialize<'de> for Expr {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Expr, D::Error> {
        deserializer.deserialize_any(NumberOrTerms)
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Name, D::Error> {
        String::deserialize(deserializer).map(|name| Name::new(&name))
    }
}
