//! One interface for every driver, so that each promise is tested once for all of them.
//!
//! A program in `tests/drivers` reads a command a line, and answers each with `ok`, a SQLSTATE, or
//! `error` for a failure that has none.
//!
//! | Command | Does |
//! |---|---|
//! | `share` | The driver's own checks, with more clients than riprap has server connections |
//! | `signal` | Cancels and terminates one of its connections from another, by the id from the login |
//! | `connect DATABASE` | Opens a connection outside the driver's pool, and closes it |
//! | `transact SQL` | Runs a statement in a transaction, on the pool's one connection |
//! | `record KEY` | Adds the key to the table `ledger`, through the documented retry loop |

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::OnceCell;

use super::{command, rust};
use crate::harness::{Folder, Login, PROGRAM_TIMEOUT, run, within, within_limit};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/drivers");
const JARS: [&str; 4] = ["postgresql", "HikariCP", "slf4j-api", "slf4j-nop"];

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Psycopg,
    Asyncpg,
    SqlAlchemy,
    NodePostgres,
    Jdbc,
    TokioPostgres,
}

pub enum Driver {
    Program(Program),
    Rust(Box<rust::InProcess>),
}

impl Driver {
    pub async fn start(kind: Kind, login: Login) -> Self {
        let python = |script: &str| {
            installed(".venv/installed");
            let mut python = command(installed(".venv/bin/python"), &login);
            python.arg(installed(script));
            python
        };
        let command = match kind {
            Kind::Psycopg => python("python/psycopg_main.py"),
            Kind::Asyncpg => python("python/asyncpg_main.py"),
            Kind::SqlAlchemy => python("python/sqlalchemy_main.py"),
            Kind::NodePostgres => {
                installed("node/node_modules/installed");
                let mut node = command("node", &login);
                node.arg(installed("node/main.js"));
                node
            }
            Kind::Jdbc => {
                let mut java = command("java", &login);
                java.args(["-XX:TieredStopAtLevel=1", "-cp", &class_path().await, "Main"]);
                java
            }
            Kind::TokioPostgres => return Self::Rust(Box::new(rust::InProcess::new(login).await)),
        };
        Self::Program(Program::spawn(command))
    }

    pub async fn ask(&mut self, line: &str) -> String {
        match self {
            Self::Program(program) => within_limit(PROGRAM_TIMEOUT, line, program.ask(line)).await,
            // Boxed, since in a debug build this future is large enough to overflow a caller's stack.
            Self::Rust(driver) => within(line, Box::pin(driver.ask(line))).await,
        }
    }

    /// A command that must succeed.
    pub async fn tell(&mut self, line: &str) {
        assert_eq!(self.ask(line).await, "ok", "{line}");
    }
}

/// Ends when its input does, so it does not outlive even a killed test.
pub struct Program {
    child: Child,
    console: BufReader<UnixStream>,
    folder: Folder,
}

impl Program {
    fn spawn(mut command: Command) -> Self {
        let folder = Folder::new();
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let child = command
            .stdin(OwnedFd::from(theirs.try_clone().unwrap()))
            .stdout(OwnedFd::from(theirs))
            .stderr(File::create(folder.path().join("errors")).unwrap())
            .spawn();
        let program = command.get_program();
        Self {
            child: child.unwrap_or_else(|error| panic!("{program:?}: {error}; run tests/drivers/install")),
            console: BufReader::new(UnixStream::from_std(ours).unwrap()),
            folder,
        }
    }

    async fn ask(&mut self, line: &str) -> String {
        self.console.write_all(format!("{line}\n").as_bytes()).await.unwrap();
        let mut answer = String::new();
        self.console.read_line(&mut answer).await.expect("the driver ended");
        answer.trim_end().to_owned()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let errors = std::fs::read_to_string(self.folder.path().join("errors"));
            eprintln!("--- driver ---\n{}", errors.unwrap_or_default());
        }
    }
}

pub fn installed(path: &str) -> PathBuf {
    let path = Path::new(PROGRAMS).join(path);
    assert!(path.exists(), "{path:?} is missing; run tests/drivers/install");
    path
}

/// Compiles the Java program, once a run.
async fn class_path() -> String {
    static CLASSES: OnceCell<Folder> = OnceCell::const_new();
    let jars = JARS.map(|jar| installed(&format!("/usr/share/java/{jar}.jar")).display().to_string()).join(":");
    let classes = CLASSES.get_or_init(async || {
        let classes = Folder::new();
        run(Command::new("javac")
            .args(["-J-XX:TieredStopAtLevel=1", "-cp", &jars, "-d"])
            .arg(classes.path())
            .args(["Main", "Retry", "Sharing"].map(|name| installed(&format!("java/{name}.java")))))
        .await;
        classes
    });
    format!("{}:{jars}", classes.await.path().display())
}
