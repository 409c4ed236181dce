//! The chat page, in Chromium.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::models::eventually;
use crate::process::Served;

const MARKUP: &str = "<img src=x onerror=alert(1)>";
const ITS_TOKEN: u32 = 259;

/// One tab, which is driven through the DevTools protocol.
struct Browser {
    child: Child,
    replies: BufReader<ChildStdout>,
    session: Value,
    _profile: TempDir,
}

impl Browser {
    fn open(url: &str) -> Browser {
        let profile = tempfile::tempdir().unwrap();
        let is_root = fs::metadata(&profile).unwrap().uid() == 0;
        let script = "exec chromium --headless --disable-gpu --no-first-run --disable-background-networking \
                      --disable-component-update --no-proxy-server --remote-debugging-pipe \"$@\" 3<&0 4>&1 >/dev/null 2>&1";
        let mut command = Command::new("sh");
        command
            .args(["-c", script, "sh"])
            .arg(format!("--user-data-dir={}", profile.path().display()));
        let mut child = command
            .args(is_root.then_some("--no-sandbox"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        let mut browser = Browser { child, replies, session: Value::Null, _profile: profile };
        let tab = browser.call("Target.createTarget", json!({"url": url}));
        let attached = browser
            .call("Target.attachToTarget", json!({"targetId": tab["targetId"], "flatten": true}));
        browser.session = attached["sessionId"].clone();
        browser
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        let mut message = json!({"id": 1, "method": method, "params": parameters});
        if !self.session.is_null() {
            message["sessionId"] = self.session.clone();
        }
        write!(self.child.stdin.as_mut().unwrap(), "{message}\0").unwrap();
        let mut replies = (&mut self.replies)
            .split(0)
            .map(|bytes| serde_json::from_slice::<Value>(&bytes.unwrap()).unwrap());
        replies.find(|reply| reply["id"] == 1).unwrap()["result"].take()
    }

    fn evaluate(&mut self, expression: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true}))["result"]["value"].take()
    }

    #[track_caller]
    fn wait_for(&mut self, condition: &str) {
        eventually(|| self.evaluate(condition) == true);
    }

    /// Types into a field, and presses Enter.
    fn enter(&mut self, field: &str, text: &str) {
        self.evaluate(&format!("$('{field}').select()"));
        self.call("Input.insertText", json!({"text": text}));
        self.call(
            "Input.dispatchKeyEvent",
            json!({"type": "keyDown", "key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13}),
        );
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium ends when its pipe closes.
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }
}

#[test]
#[ignore = "needs Chromium"]
fn browser_chats_shows_its_speed_and_keeps_text_as_text() {
    let served = Served::start(&["--api-key", "secret", "--name", MARKUP]);
    let page = &mut Browser::open(&format!("http://{}/", served.address));
    page.wait_for("!$('#login').hidden && $('#ask').hidden");
    page.enter("input", "secret");
    page.wait_for("$('#login').hidden && !$('#ask').hidden");

    // Has the model write markup.
    page.evaluate(&format!(
        "const plain = fetch; window.fetch = (path, options) => {{
            window.sent = JSON.parse(options.body);
            return plain(path, {{...options, body: JSON.stringify({{...sent, max_tokens: 40, logit_bias: {{{ITS_TOKEN}: 100}}}})}});
        }}"
    ));
    for count in [2, 4] {
        page.enter("textarea", MARKUP);
        page.wait_for(&format!("$('main').children.length === {count} && $('#stop').hidden"));
    }
    let texts = page
        .evaluate("[...document.querySelectorAll('h1, article p')].map(own => own.textContent)");
    let answer = MARKUP.repeat(40);
    assert_eq!(texts, json!([MARKUP, MARKUP, answer, MARKUP, answer]));
    assert_eq!(page.evaluate("[document.images.length, sent.messages.length]"), json!([0, 3]));
    let note = page.evaluate("$('.assistant small').textContent");
    let rate = note
        .as_str()
        .unwrap()
        .strip_prefix("40 tokens · ")
        .unwrap()
        .split_once(" tokens/s")
        .unwrap()
        .0;
    assert!(rate.parse::<f64>().unwrap() > 0.0);

    page.enter("textarea", &"long ".repeat(100));
    page.wait_for("$('#problem').textContent.includes('context of 384') && $('textarea').value.length === 500");
    assert_eq!(page.evaluate("$('main').children.length"), 4);
}
