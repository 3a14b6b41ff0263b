//! One statement: its first word selects the state machine that parses the rest.

use super::calls::Evaluation;
use super::command::Command;
use super::copy::CopyCommand;
use super::database::{Action, Database};
use super::definition::Definition;
use super::findings::{Findings, Place};
use super::language::Language;
use super::next::Next;
use super::query::Query;
use super::setting::Setting;
use super::token::Token;
use super::transaction::Transaction;
use super::{Kind, Name, Use};

#[derive(Default)]
enum Grammar {
    #[default]
    Start,
    Transaction(Transaction),
    Setting(Setting),
    Query(Query),
    Copy(CopyCommand),
    Definition(Definition),
    Database(Database),
    Command(Command),
    Do(Language),
    /// Names functions without calling them, as `GRANT` does.
    NoCalls,
    /// Only function calls matter in the rest of the statement.
    Rest(Kind),
}

#[derive(Default)]
pub struct Statement {
    grammar: Grammar,
    /// `grammar` is reading a statement inside this one.
    inner: bool,
    prepared: bool,
    /// It has no expressions, and fires nothing that an earlier statement has not queued.
    is_inert: bool,
    /// These two are reported only at its end, since in PL/pgSQL its first word may turn out to be a variable.
    writes: bool,
    locks: bool,
}

impl Statement {
    pub fn push(&mut self, token: Token<'_>, depth: u32, found: &mut Findings) {
        let next = match &mut self.grammar {
            Grammar::Start => return self.start(token, found),
            Grammar::Query(query) => return query.push(token, found),
            Grammar::Transaction(transaction) => return transaction.push(token),
            Grammar::Setting(setting) => return setting.push(token, found),
            Grammar::Copy(copy) => return copy.push(token, depth, found),
            Grammar::Database(database) => return database.push(token),
            Grammar::Definition(definition) => definition.push(token, depth, found),
            Grammar::Command(command) => command.push(token, depth, found),
            Grammar::Do(_) if token == Token::PLACEHOLDER => return found.unknown_setting(),
            Grammar::Do(language) => return language.push(token),
            Grammar::NoCalls | Grammar::Rest(_) => return,
        };
        match next {
            Next::Stay => {}
            Next::Rest(kind) => self.grammar = Grammar::Rest(kind),
            Next::Database(action) => self.grammar = Grammar::Database(Database::new(action)),
            Next::Inner | Next::InnerFromHere | Next::PreparedBody => {
                self.grammar = Grammar::Start;
                self.inner = true;
                self.prepared |= matches!(next, Next::PreparedBody);
                if matches!(next, Next::InnerFromHere) {
                    self.start(token, found);
                }
            }
        }
    }

    fn start(&mut self, token: Token<'_>, found: &mut Findings) {
        let word = match token {
            Token::Word(word) => word,
            Token::Symbol(b'(') => return self.grammar = Grammar::Query(Query::default()),
            Token::PLACEHOLDER if found.place == Place::Dynamic => return,
            _ => return self.grammar = Grammar::Rest(Kind::Other),
        };
        match word {
            b"begin" | b"start" | b"commit" | b"end" | b"rollback" | b"abort" | b"savepoint" | b"release" | b"set"
            | b"reset" | b"show" | b"listen" | b"unlisten" | b"notify" | b"close" | b"discard" | b"deallocate" => {
                self.is_inert = true;
            }
            b"create" | b"alter" | b"drop" | b"grant" | b"revoke" | b"comment" | b"security" | b"import" => {
                found.imply(Name::DDL, Use::Call);
            }
            b"refresh" | b"reindex" => {
                [Name::DDL, Name::MAINTENANCE].into_iter().for_each(|it| found.imply(it, Use::Call))
            }
            b"analyze" | b"analyse" | b"vacuum" | b"cluster" => found.imply(Name::MAINTENANCE, Use::Call),
            _ => {}
        }
        self.locks |= word == b"lock";
        self.writes |= match word {
            b"create" | b"alter" | b"drop" | b"grant" | b"revoke" | b"comment" | b"security" | b"import" => true,
            b"refresh" | b"reindex" | b"analyze" | b"analyse" | b"vacuum" | b"cluster" => true,
            b"truncate" | b"reassign" => true,
            b"call" | b"do" | b"execute" => found.place == Place::Request,
            _ => false,
        };
        self.grammar = match word {
            b"select" | b"values" | b"table" | b"with" | b"insert" | b"update" | b"delete" | b"merge" => {
                let mut query = Query::default();
                query.push(token, found);
                Grammar::Query(query)
            }
            b"begin" => Grammar::Transaction(Transaction::begin()),
            b"start" => Grammar::Transaction(Transaction::start()),
            b"commit" | b"end" | b"rollback" | b"abort" => Grammar::Transaction(Transaction::end(word)),
            b"set" => Grammar::Setting(Setting::default()),
            b"reset" => Grammar::Setting(Setting::reset()),
            b"show" => Grammar::Rest(Kind::Session),
            b"unlisten" | b"close" => {
                if word == b"unlisten" {
                    found.change_channels();
                }
                found.unpin();
                Grammar::Rest(Kind::Session)
            }
            b"copy" => Grammar::Copy(CopyCommand::default()),
            b"create" => Grammar::Definition(Definition::new(Action::Create)),
            b"alter" => Grammar::Definition(Definition::new(Action::Alter)),
            b"refresh" => Grammar::Command(Command::Refresh),
            b"drop" => {
                found.unpin();
                Grammar::Definition(Definition::new(Action::Drop))
            }
            b"do" => Grammar::Do(Language::default()),
            b"call" | b"vacuum" | b"cluster" => Grammar::Rest(Kind::Stepwise),
            b"reindex" => Grammar::Command(Command::Reindex),
            b"grant" | b"revoke" | b"comment" | b"security" => Grammar::NoCalls,
            b"listen" => Grammar::Command(Command::Listen),
            b"notify" => Grammar::Command(Command::Notify),
            b"load" => Grammar::Command(Command::Load),
            b"discard" => Grammar::Command(Command::Discard),
            b"declare" => Grammar::Command(Command::Declare),
            b"prepare" => Grammar::Command(Command::Prepare),
            b"execute" => Grammar::Command(Command::Execute),
            b"deallocate" => Grammar::Command(Command::Deallocate),
            b"explain" => Grammar::Command(Command::Explain),
            _ => Grammar::Rest(Kind::Other),
        };
    }

    pub fn finish(self, found: &mut Findings) -> Kind {
        let kind = match self.grammar {
            Grammar::Start => Kind::Empty,
            Grammar::Transaction(transaction) => transaction.kind(),
            Grammar::Setting(setting) => setting.finish(found),
            Grammar::Query(query) => query.kind(),
            Grammar::Copy(copy) => copy.kind(),
            Grammar::Definition(definition) => definition.finish(found),
            Grammar::Database(database) => database.finish(found),
            Grammar::Command(command) => command.finish(found),
            Grammar::Do(_) => Kind::Stepwise,
            Grammar::NoCalls => Kind::Other,
            Grammar::Rest(kind) => kind,
        };
        found.facts.may_write |= self.writes || kind == Kind::Write;
        found.facts.locks |= self.locks;
        if self.inner { Kind::Other } else { kind }
    }

    pub fn evaluation(&self) -> Evaluation {
        match &self.grammar {
            Grammar::Definition(definition) => definition.evaluation(),
            Grammar::NoCalls | Grammar::Database(_) => Evaluation::Never,
            _ if self.prepared => Evaluation::Prepared,
            _ => Evaluation::Now,
        }
    }

    pub fn is_do(&self) -> bool {
        matches!(self.grammar, Grammar::Do(_))
    }

    pub fn is_foreign_do(&self) -> bool {
        matches!(self.grammar, Grammar::Do(Language::Other))
    }

    /// Whether a string here is the body of a routine.
    pub fn expects_body(&self) -> bool {
        matches!(&self.grammar, Grammar::Definition(definition) if definition.expects_body())
    }

    pub fn runs_code(&self) -> bool {
        !self.is_inert
    }

    pub fn in_routine_body(&self) -> bool {
        matches!(&self.grammar, Grammar::Definition(definition) if definition.in_routine_body())
    }
}
