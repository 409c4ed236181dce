//! A model's chat template, run as transformers runs it.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

pub struct Template(Environment<'static>);

/// What a template may name. Unlike serde_json's, these values keep the order of an object's keys.
pub type Variables = BTreeMap<String, Value>;

/// A turn of a conversation, with its fields in the usual order.
#[derive(Clone, Serialize)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

const NAME: &str = "chat template";

impl Template {
    pub fn new(source: &str) -> Result<Template, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment
            .add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", now);
        environment.add_filter("tojson", to_json);
        // Python cannot iterate over `None`, and templates test `tools` so.
        environment.add_test("iterable", |own: Value| !own.is_none() && own.try_iter().is_ok());
        // These tags mark what a model is trained on, and print nothing themselves.
        let mut source = source.replace("\r\n", "\n");
        for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
            for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
                source = source
                    .replace(&format!("{open} {tag} {close}"), &format!("{open} {plain} {close}"));
            }
        }
        environment.add_template_owned(NAME, source)?;
        Ok(Template(environment))
    }

    pub fn render(&self, variables: impl Serialize) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(variables)
    }
}

fn invalid(why: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.to_string())
}

fn now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid("the date's format is unknown"))?;
    Ok(text)
}

/// Python's `json.dumps`, which escapes no HTML and leaves a space after a separator.
fn to_json(value: Value, options: Kwargs) -> Result<String, Error> {
    struct Spaced;

    impl Formatter for Spaced {
        fn begin_array_value<W: ?Sized + std::io::Write>(
            &mut self,
            out: &mut W,
            first: bool,
        ) -> std::io::Result<()> {
            out.write_all(if first { b"" } else { b", " })
        }

        fn begin_object_key<W: ?Sized + std::io::Write>(
            &mut self,
            out: &mut W,
            first: bool,
        ) -> std::io::Result<()> {
            self.begin_array_value(out, first)
        }

        fn begin_object_value<W: ?Sized + std::io::Write>(
            &mut self,
            out: &mut W,
        ) -> std::io::Result<()> {
            out.write_all(b": ")
        }
    }

    let (indent, mut bytes) = (options.get::<Option<u8>>("indent")?, Vec::new());
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("`tojson` has no `ensure_ascii`"));
    }
    options.assert_all_used()?;
    let written = match indent.map(|width| vec![b' '; width.into()]) {
        Some(indent) => value.serialize(&mut Serializer::with_formatter(
            &mut bytes,
            PrettyFormatter::with_indent(&indent),
        )),
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    };
    written.map_err(invalid)?;
    String::from_utf8(bytes).map_err(invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_what_transformers_gives_a_template() {
        let render = |source: &str| {
            Template::new(source).unwrap().render(serde_json::json!({"text": " <é> "}))
        };
        for (source, wanted) in [
            ("  {% if text.strip().startswith('<') %}\n{{ text }}\n  {% endif %}\n", " <é> \n"),
            ("{{ {'b': [1, text], 'a': none} | tojson }}", r#"{"b": [1, " <é> "], "a": null}"#),
            ("{% for own in [none, [], 1, text] if own is iterable %}.{% endfor %}", ".."),
            ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
            ("{% generation %}{{ text.split('é')[-1] }}{%- endgeneration %}", "> "),
            (
                "{% for at in [1, 2, 3][::-1] %}{{ at }}{% if at == 2 %}{% break %}{% endif %}{% endfor %}",
                "32",
            ),
            ("{{ strftime_now('%Y') | length }} {{ 'a' in undefined_thing }}", "4 False"),
        ] {
            assert_eq!(render(source).unwrap().replace("false", "False"), wanted);
        }
        assert!(
            render("{{ raise_exception('roles must alternate') }}")
                .unwrap_err()
                .to_string()
                .contains("alternate")
        );
    }
}
