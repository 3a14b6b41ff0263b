//! The statements that the model server understands, riprap's own among them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::storage::Work;
use super::{Database, number, numbered};
use crate::net::Buffer;
use crate::postgres::session::tests::LARGE;
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::{Notice, SqlState, write};

const STRINGS: &str = "standard_conforming_strings";
const LISTED: [&str; 3] = ["statement_timeout", "idle_in_transaction_session_timeout", STRINGS];
const TENANT: &str = "app.tenant";
const NULL: &[Option<&str>] = &[None];
const HIDDEN: &str = "app.hidden";

#[derive(Default)]
pub struct Engine {
    pub database: Rc<RefCell<Database>>,
    /// The client that holds the connection, whose statements alone may run.
    pub client: u32,
    pub status: Status,
    pub state: State,
    pub statements: BTreeMap<Vec<u8>, String>,
    pub has_lock: bool,
    /// The client that `lastval()` has a value of, and whether this transaction drew it.
    drawn: Option<(u32, bool)>,
    /// What a rollback goes back to.
    before: State,
    work: Work,
    is_read_only: bool,
    reported_strings: Option<String>,
}

/// The part of a session that transactions cover.
#[derive(Clone, Default)]
pub struct State {
    settings: BTreeMap<String, String>,
    pub channels: BTreeSet<String>,
}

pub enum Outcome {
    /// With this command tag.
    Done(&'static str),
    Sleeps,
    CopiesIn,
}

pub fn error(code: &str, message: &str) -> Notice {
    Notice::error(SqlState(code.as_bytes().try_into().unwrap()), message)
}

impl Engine {
    /// The errors that come before a statement runs.
    pub fn plan(&self, sql: &str) -> Result<(), Notice> {
        if self.status == Status::Failed && !["COMMIT", "ROLLBACK", ""].contains(&sql) {
            Err(error("25P02", "current transaction is aborted"))
        } else if sql.ends_with("FROM missing") || sql.ends_with("_riprap") {
            Err(error("42P01", "no such thing"))
        } else {
            Ok(())
        }
    }

    pub fn execute(&mut self, sql: &str, out: &mut Buffer) -> Result<Outcome, Notice> {
        self.plan(sql)?;
        if self.answer_survey(sql, out)? || self.answer_riprap(sql, out) {
            return Ok(Outcome::Done("SELECT 1"));
        }
        let number = number(sql).filter(|number| *number >= 1000);
        number.into_iter().for_each(|number| self.note(number));
        let words: Vec<_> = sql.split([' ', '(']).collect();
        Ok(Outcome::Done(match words[..] {
            [""] => "",
            ["BEGIN", "READ", "WRITE"] if self.database.borrow().is_standby => {
                return Err(error("0A000", "cannot set read-write mode during recovery"));
            }
            ["BEGIN", ..] => {
                self.status = Status::InBlock;
                self.is_read_only |= sql.ends_with("READ ONLY");
                "BEGIN"
            }
            ["COMMIT"] if self.status != Status::Failed => {
                self.commit();
                "COMMIT"
            }
            ["COMMIT" | "ROLLBACK"] => {
                self.fail();
                self.commit();
                "ROLLBACK"
            }
            ["INSERT", _, "numbered", .., "RETURNING", "n,", "id"] => self.insert_returning(sql, out)?,
            ["INSERT", _, "numbered", ..] => {
                self.drawn = Some((self.client, true));
                self.insert(number.unwrap()).map(|()| "INSERT 0 1")?
            }
            ["INSERT", ..] => self.insert(number.unwrap_or(0)).map(|()| "INSERT 0 1")?,
            ["CALL", ..] => {
                self.insert(number.unwrap())?;
                self.commit();
                return Err(error("40P01", "deadlock detected"));
            }
            ["COPY", _, "FROM", ..] => return Ok(Outcome::CopiesIn),
            ["COPY", ..] => {
                for (tag, body) in [(b'H', "\0\0\0"), (b'd', "a\n"), (b'd', "b\n"), (b'c', "")] {
                    write(out, tag, &[body.as_bytes()]);
                }
                "COPY 2"
            }
            ["SELECT", "pg_sleep", ..] => return Ok(Outcome::Sleeps),
            ["SELECT", _, "total", ..] => {
                let (number, total) = (number.unwrap(), self.database.borrow().storage.total());
                self.work.values.push((number, total));
                row(out, &[Some(format!("{number}={total}"))])
            }
            ["SELECT", .., "locked"] => return Err(error("55P03", "lock timeout")),
            ["SELECT", .., "large"] => row(out, &[Some("x".repeat(LARGE))]),
            ["SELECT", "f", ..] => self.insert(number.unwrap()).map(|()| row(out, NULL))?,
            ["SELECT", function, ..] => self.call(function, number).map(|()| row(out, NULL))?,
            ["SELECT", ..] => row(out, NULL),
            ["SHOW", name] => row(out, &[Some(self.state.settings.get(name).map_or("30s", |it| it))]),
            ["SET", name, "=", value] => {
                self.state.settings.insert(name.into(), value.into());
                "SET"
            }
            [verb @ ("LISTEN" | "UNLISTEN"), channel] => {
                let channel = channel.trim_start_matches("U&").trim_matches('"');
                self.state.channels.retain(|known| known != channel && channel != "*");
                self.state.channels.extend((verb == "LISTEN").then(|| channel.into()));
                if verb == "LISTEN" { "LISTEN" } else { "UNLISTEN" }
            }
            ["DISCARD", "ALL"] if self.status == Status::Idle => {
                (self.state, self.has_lock, self.drawn) = Default::default();
                self.statements.retain(|name, _| name.is_empty());
                self.commit();
                "DISCARD ALL"
            }
            ["DISCARD", "SEQUENCES"] => {
                self.drawn = None;
                "DISCARD SEQUENCES"
            }
            ["DISCARD", "PLANS"] => "DISCARD PLANS",
            ["DISCARD", "TEMP"] => "DISCARD TEMP",
            ["CLOSE", "ALL"] => "CLOSE CURSOR ALL",
            ["SET", "SESSION", "AUTHORIZATION", "DEFAULT"] => "SET",
            ["RESET", "ALL"] => {
                self.state.settings.clear();
                "RESET"
            }
            ["DEALLOCATE", "ALL"] => {
                self.statements.retain(|name, _| name.is_empty());
                "DEALLOCATE ALL"
            }
            ["DEALLOCATE", name] if self.statements.remove(name.as_bytes()).is_some() => "DEALLOCATE",
            ["DEALLOCATE", _] => return Err(error("26000", "prepared statement does not exist")),
            ["DISCARD", "ALL"] => return Err(error("25001", "DISCARD ALL cannot run inside a transaction block")),
            _ => panic!("the model does not know {sql:?}"),
        }))
    }

    fn call(&mut self, function: &str, number: Option<u32>) -> Result<(), Notice> {
        let mut set = |name: &str| self.state.settings.insert(name.into(), number.unwrap().to_string());
        match function {
            "late" if !self.database.borrow().has_late_function => return Err(error("42883", "no such function")),
            "set_tenant" | "late" => drop(set(TENANT)),
            "hide" => drop(set(HIDDEN)),
            "lock_job" | "pg_advisory_lock" => self.has_lock = true,
            "pg_advisory_unlock_all" => self.has_lock = false,
            "lastval" => {
                let (client, _) = self.drawn.ok_or_else(|| error("55000", "lastval is not yet defined"))?;
                assert_eq!(client, self.client, "it got another client's value");
            }
            _ => {}
        }
        Ok(())
    }

    pub fn tenant(&self) -> Option<u32> {
        number(self.state.settings.get(TENANT)?)
    }

    fn answer_survey(&mut self, sql: &str, out: &mut Buffer) -> Result<bool, Notice> {
        let mut database = self.database.borrow_mut();
        let Some(rows) = database.survey(sql) else { return Ok(false) };
        database.survey_queries += 1;
        if database.hides_catalog && sql.contains("pg_proc") {
            return Err(error("42501", "permission denied for table pg_proc"));
        }
        for columns in rows {
            row(out, &columns.iter().map(|column| column.as_deref().map(<[u8]>::to_vec)).collect::<Vec<_>>());
        }
        Ok(true)
    }

    /// Runs `sql` if it is a part of an internal query, and says whether it was.
    fn answer_riprap(&mut self, sql: &str, out: &mut Buffer) -> bool {
        let settings = &mut self.state.settings;
        let mut tell = |kind: &str, name: &str, value: Option<&String>| {
            row(out, &[Some(kind.to_owned()), Some(hex::encode(name)), value.map(hex::encode)]);
        };
        if sql.contains("pg_current_xact_id_if_assigned") {
            let names = sql.split("current_setting(E'").skip(1).map(|rest| rest.split_once('\'').unwrap().0);
            let values = names.map(|name| settings.get(name).map(|value| value.clone().into_bytes()));
            let storage = &mut self.database.borrow_mut().storage;
            let mark = storage.mark(&self.work);
            let id = sql.contains("pg_current_xact_id()").then(|| Some(storage.assign_id(&mut self.work)));
            row(out, &mark.into_iter().chain(id).chain(values).collect::<Vec<_>>());
        } else if sql.contains("'riprap.") {
            // The settings for one Parse, which change nothing here.
        } else if sql.starts_with("SELECT ARRAY[") {
            for call in sql.split("set_config(E'").skip(1) {
                let (name, rest) = call.split_once("', ").unwrap();
                match rest.strip_prefix("E'").and_then(|rest| rest.split_once('\'')) {
                    Some((value, _)) => settings.insert(name.into(), value.into()),
                    None => settings.remove(name),
                };
            }
        } else if sql.starts_with("SELECT 'listed'") {
            LISTED.iter().for_each(|name| tell("listed", name, settings.get(*name)));
        } else if let Some(kind) =
            ["unlisted", "guessed"].iter().find(|kind| sql.starts_with(&format!("SELECT '{kind}'")))
        {
            sql.contains(TENANT).then(|| tell(kind, TENANT, settings.get(TENANT)));
        } else if sql.starts_with("SELECT 'channel'") {
            self.state.channels.iter().for_each(|channel| tell("channel", channel, None));
        } else if sql.starts_with("SELECT 'pin'") {
            (self.has_lock && sql.contains("pg_locks")).then(|| tell("pin", "advisory_lock", None));
        } else if sql.starts_with("DO $$") {
            self.drawn.take_if(|(_, is_in_transaction)| !*is_in_transaction);
        } else if sql.starts_with("WITH target") {
            numbered::columns(!self.database.borrow().allows_duplicate_ids)
                .iter()
                .for_each(|column| _ = row(out, column));
        } else if sql.starts_with("WITH RECURSIVE drawn") {
            let after = |text| number(sql.rsplit_once(text).unwrap().1).unwrap() as usize;
            for _ in 0..after("LIMIT") {
                let value = self.database.borrow_mut().storage.draw();
                row(out, &[Some(value.to_string())]);
                if value >= after("(value, ") {
                    break;
                }
            }
        } else if sql.contains("WITH RECURSIVE") {
            let writes = sql.contains("decode('66'") && !self.database.borrow().hides_writes;
            row(out, &[Some(if writes { "t" } else { "f" })]);
        } else {
            return sql.starts_with("SET LOCAL");
        }
        true
    }

    fn note(&mut self, number: u32) {
        assert_eq!(number / 1000, self.client, "another client's statement ran");
        for owner in [TENANT, HIDDEN].iter().filter_map(|name| super::number(self.state.settings.get(*name)?)) {
            assert_eq!(owner / 1000, self.client, "it ran with another client's setting");
        }
        self.database.borrow_mut().ran.push(number);
    }

    pub fn insert(&mut self, number: u32) -> Result<(), Notice> {
        if self.is_read_only {
            return Err(error("25006", "cannot write in a read-only transaction"));
        }
        self.database.borrow_mut().storage.write(&mut self.work, number);
        Ok(())
    }

    /// The row's id is the last string in `sql`, if it has one.
    fn insert_returning(&mut self, sql: &str, out: &mut Buffer) -> Result<&'static str, Notice> {
        let number = number(sql).unwrap();
        self.insert(number)?;
        let mut database = self.database.borrow_mut();
        let id = sql.rsplit('\'').nth(1).map_or_else(|| database.storage.draw(), |id| id.parse().unwrap());
        let is_taken = self.work.ids.contains(&id) || database.storage.committed_ids().contains(&id);
        if is_taken && !database.allows_duplicate_ids {
            return Err(error("23505", "duplicate key"));
        }
        self.work.ids.push(id);
        self.work.values.push((number, id));
        row(out, &[Some(number.to_string()), Some(id.to_string())]);
        Ok("INSERT 0 1")
    }

    pub fn commit(&mut self) {
        self.database.borrow_mut().storage.commit(std::mem::take(&mut self.work));
        self.drawn = self.drawn.map(|(client, _)| (client, false));
        (self.before, self.status, self.is_read_only) = (self.state.clone(), Status::Idle, false);
    }

    pub fn fail(&mut self) {
        self.work = Work::default();
        self.state = self.before.clone();
        if self.status == Status::InBlock {
            self.status = Status::Failed;
        }
    }

    /// Sends a ParameterStatus if one is due.
    pub fn report(&mut self, out: &mut Buffer) {
        let strings = self.state.settings.get(STRINGS).cloned();
        if strings != self.reported_strings {
            let value = strings.as_deref().unwrap_or("on");
            write(out, b'S', &[STRINGS.as_bytes(), b"\0", value.as_bytes(), b"\0"]);
            self.reported_strings = strings;
        }
    }
}

/// Sends a row, and gives the tag of a statement that has only that one.
fn row(out: &mut Buffer, columns: &[Option<impl AsRef<[u8]>>]) -> &'static str {
    let mut body = (columns.len() as u16).to_be_bytes().to_vec();
    for column in columns {
        body.extend(column.as_ref().map_or(-1, |text| text.as_ref().len() as i32).to_be_bytes());
        body.extend(column.iter().flat_map(|text| text.as_ref()));
    }
    write(out, b'D', &[&body]);
    "SELECT 1"
}
