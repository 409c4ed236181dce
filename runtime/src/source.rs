//! Holds a compiled model to its source, as rustc understands it.
//!
//! `#[model]` has its own evaluator for Rust. The module is also compiled as usual, and records
//! its graph when it is run, so rustc can judge what the evaluator made of it.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Once, OnceLock};
use std::thread;

use tensorweld_ir::record::{Difference, Digest, mistake_after};
use tensorweld_ir::{Precision, Recording, Schema};

use crate::embed::parse;
use crate::{Error, ErrorKind, Result};

/// Room for the deepest recursion that the evaluator allows. Most is never touched.
const STACK_BYTES: usize = 64 << 20;

/// A model's module as compiled Rust, and what the evaluator recorded from it.
pub struct Source {
    /// A `Digest`, as JSON.
    digest: &'static str,
    precision: Precision,
    run: fn(&mut Recording),
    verdict: OnceLock<Result<()>>,
}

thread_local! {
    static IS_CHECKING: Cell<bool> = const { Cell::new(false) };
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Whether this thread runs a model to check it. The model's `println!` is then silent.
pub fn is_being_checked() -> bool {
    IS_CHECKING.get()
}

impl Source {
    pub const fn new(digest: &'static str, precision: Precision, run: fn(&mut Recording)) -> Self {
        Source { digest, precision, run, verdict: OnceLock::new() }
    }

    /// Gives what `build` does, unless the model differs from its source. The first call checks
    /// that on another thread, which has a recorder of its own and hides the time.
    pub(crate) fn check_during<T>(
        &self,
        schema: &str,
        build: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(verdict) = self.verdict.get() {
            return verdict.clone().and_then(|()| build());
        }
        let cannot = |why: &dyn std::fmt::Display| {
            Error::device(format!("cannot check the model against its source: {why}\n{SKIP}"))
        };
        thread::scope(|scope| {
            let checker = thread::Builder::new().name("tensorweld".into()).stack_size(STACK_BYTES);
            let check = || self.verdict.get_or_init(|| self.check(schema)).clone();
            let checking = checker.spawn_scoped(scope, check).map_err(|why| cannot(&why))?;
            let built = build();
            checking.join().map_err(|_| cannot(&"the check panicked"))??;
            built
        })
    }

    /// The module's graphs, as compiled Rust records them.
    #[cfg(feature = "tune")]
    pub(crate) fn record(&self) -> Result<tensorweld_ir::Module> {
        let recorded = on_deep_stack(|| {
            IS_CHECKING.set(true);
            let mut recording = Recording::begin(self.precision);
            (self.run)(&mut recording);
            recording.finish(vec![String::new()])
        });
        recorded?.map_err(|mistakes| Error::new(ErrorKind::Miscompiled, format!("{mistakes:?}")))
    }

    fn check(&self, schema: &str) -> Result<()> {
        IS_CHECKING.set(true);
        keep_panics();
        let mut recording = Recording::begin(self.precision);
        let ran = panic::catch_unwind(AssertUnwindSafe(|| (self.run)(&mut recording)));
        let compiled = if ran.is_ok() { recording.take_digest() } else { recording.abandon() };
        let Some(Difference { function, site }) =
            parse::<Digest>(self.digest)?.first_difference(&compiled)
        else {
            return Ok(());
        };
        let sites = parse::<Schema>(schema)?.sites;
        let line = sites.get(site.0 as usize).map_or("an unknown line", String::as_str);
        let mut message = format!(
            "`{function}` means one thing to rustc and another to `#[model]`, first at {line}"
        );
        if let Some(failure) = mistake_after(0).or_else(|| PANIC.take()) {
            message += &format!("\nnote: as compiled by rustc, the module fails: {failure}");
        }
        message += "\nhelp: write that line, or what leads to it, another way, and please report \
                    this with the module\n";
        Err(Error::new(ErrorKind::Miscompiled, message + SKIP))
    }
}

/// Runs `work` on a thread with a recorder of its own, and room for the compiler's recursion.
#[cfg(feature = "tune")]
pub(crate) fn on_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    thread::scope(|scope| {
        let running = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let running =
            running.map_err(|why| Error::device(format!("cannot start a thread: {why}")))?;
        running.join().map_err(|_| Error::device("the compiler panicked"))
    })
}

/// Runs a model's code outside any model, and gives its first mistake or its panic as an error.
pub fn run_outside<T: Send>(run: impl FnOnce() -> T + Send) -> Result<T> {
    let quietly = || {
        IS_CHECKING.set(true);
        keep_panics();
        let _recording = Recording::begin(Precision::F32);
        let result = panic::catch_unwind(AssertUnwindSafe(run)).map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned()
        });
        mistake_after(0).map_or(result, Err)
    };
    let result = thread::scope(|scope| {
        let running = thread::Builder::new().spawn_scoped(scope, quietly);
        running.map_err(|why| why.to_string())?.join().unwrap_or(Err("a panic".into()))
    });
    result.map_err(|message| Error::new(ErrorKind::Checkpoint, message))
}

const SKIP: &str = "help: `Model::builder().check_source(false)` skips this check";

/// Has a panic in a checked model go to [`PANIC`]. Other threads' panics go where they did.
fn keep_panics() {
    static INSTALLED: Once = Once::new();
    // A panic that ends the process must be seen.
    if cfg!(panic = "unwind") {
        INSTALLED.call_once(|| {
            let usual = panic::take_hook();
            panic::set_hook(Box::new(move |panic| match is_being_checked() {
                true => PANIC.set(Some(panic.to_string().replace('\n', " "))),
                false => usual(panic),
            }));
        });
    }
}
