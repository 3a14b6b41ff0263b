//! Headless Chromium, driven by its DevTools protocol over a pipe. It exits when the pipe closes.

use std::env;
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{Duration, Instant, sleep};

use crate::harness::{Folder, TIMEOUT, within};

/// A name that the browser takes for 127.0.0.1. It resolves no other.
pub const OTHER_SITE: &str = "other.test";

pub struct Browser {
    pipe: BufReader<UnixStream>,
    calls: u64,
    session: Option<Value>,
    /// Exceptions, dialogs and breaches of the page's security policy.
    faults: Vec<Value>,
    child: Child,
    _home: Folder,
}

impl Browser {
    pub async fn start() -> Self {
        let (ours, its) = UnixStream::pair().unwrap();
        let its = its.into_std().unwrap();
        its.set_nonblocking(false).unwrap();
        let home = Folder::new();
        let child = Command::new("sh")
            .args(["-c", r#"exec "$@" 3<&0 4<&0"#, "sh", &env::var("CHROMIUM").unwrap_or("chromium".into())])
            .args(["--headless", "--remote-debugging-pipe", "--disable-gpu", "--no-first-run", "--no-proxy-server"])
            .args(["--disable-background-networking", "--disable-component-update", "--disable-sync"])
            .arg(format!("--host-resolver-rules=MAP {OTHER_SITE} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))
            .arg(format!("--user-data-dir={}", home.path().display()))
            .args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"))
            .envs([("HOME", home.path()), ("TMPDIR", home.path())])
            .stdin(OwnedFd::from(its))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut browser =
            Self { pipe: BufReader::new(ours), calls: 0, session: None, faults: Vec::new(), child, _home: home };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" })).await;
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = Some(browser.call("Target.attachToTarget", attach).await["sessionId"].take());
        for domain in ["Runtime", "Log", "Page"] {
            browser.call(&format!("{domain}.enable"), json!({})).await;
        }
        browser
    }

    pub async fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({ "url": url })).await;
    }

    pub async fn resize(&mut self, width: u32, height: u32) {
        let screen = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", screen).await;
    }

    /// `key` is "Tab", "Enter" or "Escape".
    pub async fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Tab" => (9, ""),
            "Enter" => (13, "\r"),
            _ => (27, ""),
        };
        for kind in ["keyDown", "keyUp"] {
            let event = json!({ "type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text });
            self.call("Input.dispatchKeyEvent", event).await;
        }
    }

    /// Presses Tab until the element that `selector` finds has the focus.
    pub async fn tab_to(&mut self, selector: &str) {
        for _ in 0..30 {
            if self.has_focus(selector).await {
                return;
            }
            self.press("Tab").await;
        }
        panic!("the keyboard does not reach {selector}");
    }

    pub async fn has_focus(&mut self, selector: &str) -> bool {
        self.evaluate(&format!("document.activeElement.matches({selector:?})")).await == true
    }

    pub async fn type_text(&mut self, text: &str) {
        self.call("Input.insertText", json!({ "text": text })).await;
    }

    /// Waits until the page has drawn a later status.
    pub async fn wait_for_refresh(&mut self) {
        let options = "{ subtree: true, characterData: true }";
        self.evaluate(&format!("new Promise(done => new MutationObserver(() => done()).observe(about, {options}))"))
            .await;
    }

    /// Null if a navigation cuts it short.
    pub async fn evaluate(&mut self, script: &str) -> Value {
        let script = json!({ "expression": script, "returnByValue": true, "awaitPromise": true });
        let mut answer = self.call("Runtime.evaluate", script).await;
        assert!(answer["exceptionDetails"].is_null(), "{answer:#}");
        answer["result"]["value"].take()
    }

    pub async fn text(&mut self, selector: &str) -> String {
        self.evaluate(&format!("document.querySelector({selector:?}).innerText")).await.as_str().unwrap().into()
    }

    /// Waits until a person would see all of `parts` in the element that `selector` finds.
    pub async fn sees(&mut self, selector: &str, parts: &[&str]) {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let text = self.evaluate(&format!("document.querySelector({selector:?})?.innerText")).await;
            assert!(self.faults.is_empty(), "{:#?}", self.faults);
            if text.as_str().is_some_and(|text| parts.iter().all(|part| text.contains(part))) {
                return;
            }
            assert!(Instant::now() < deadline, "{selector} lacks some of {parts:?}: {text}");
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut call = json!({ "id": self.calls, "method": method, "params": params });
        if let Some(session) = &self.session {
            call["sessionId"] = session.clone();
        }
        self.pipe.write_all(format!("{call}\0").as_bytes()).await.unwrap();
        loop {
            let mut bytes = Vec::new();
            within(method, self.pipe.read_until(0, &mut bytes)).await.ok();
            assert_eq!(bytes.pop(), Some(0), "Chromium has gone; scripts/test installs it, or set CHROMIUM");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == self.calls {
                return message["result"].take();
            }
            let is_fault = ["Runtime.exceptionThrown", "Page.javascriptDialogOpening"].map(Some);
            if is_fault.contains(&message["method"].as_str()) || message["params"]["entry"]["source"] == "security" {
                self.faults.push(message);
            }
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
