//! Makes up what a client sends.

use fastrand::Rng;

use super::script::*;

pub struct Generator {
    pub rng: Rng,
    /// That of its latest statement.
    pub number: u32,
}

impl Generator {
    fn name(&mut self) -> &'static str {
        self.rng.choice(["", "", "a", "b", "c"]).unwrap()
    }

    /// A statement that writes nothing, and so may run any number of times.
    fn statement(&mut self) -> String {
        self.number += 1;
        let sql = self.rng.choice([
            "BEGIN",
            "BEGIN",
            "BEGIN READ WRITE",
            "COMMIT",
            "COMMIT",
            "COMMIT",
            "ROLLBACK",
            "ROLLBACK",
            "SELECT #",
            "SELECT # FROM t",
            "SELECT #, total FROM t",
            "SELECT # FROM missing",
            "SELECT # FROM locked",
            "SELECT # FROM large",
            "SELECT pg_sleep(#)",
            "COPY t TO STDOUT",
            "SET app.tenant = #",
            "SELECT set_tenant(#)",
            "SELECT hide(#)",
            "SELECT late(#)",
            "SELECT lock_job(#)",
            "SELECT pg_advisory_unlock_all()",
            "SELECT lastval()",
            "LISTEN c",
            "UNLISTEN *",
            "DEALLOCATE a",
            "DEALLOCATE ALL",
            "RESET ALL",
        ]);
        sql.unwrap().replace('#', &self.number.to_string())
    }

    fn write(&mut self) -> String {
        self.number += 1;
        let sql = self.rng.choice(["INSERT INTO t VALUES (#)", "INSERT INTO numbered VALUES (#)", "SELECT f(#)"]);
        sql.unwrap().replace('#', &self.number.to_string())
    }

    fn extended(&mut self) -> Script {
        let name = self.name();
        match self.rng.u8(..12) {
            0 | 1 => parse(name, &self.statement()),
            2 | 3 => rerun(name),
            4 => describe(name),
            5 => close(name),
            6 => flush(),
            7..=9 => run(&self.statement()),
            _ => {
                let (sql, number) = (self.write(), self.number.to_string());
                let value = padded(&number, if self.rng.u8(..8) == 0 { LARGE } else { 4 });
                parse("", &sql.replace(&number, "$1")) + bind_with("", &value) + execute(&sql)
            }
        }
    }

    /// Messages that are due exactly one ReadyForQuery.
    pub fn request(&mut self) -> Script {
        let length = self.rng.choice([1, 1, 1, 2, 4]).unwrap();
        match self.rng.u8(..20) {
            0 => {
                self.number += 1;
                let mut copy = query(&format!("COPY t FROM STDIN -- {}", self.number));
                let (good, length) = (self.number.to_string(), self.rng.choice([4, LARGE]).unwrap());
                if self.rng.bool() {
                    copy = copy + copy_data("bad");
                }
                copy + copy_data(&padded(&good, length)) + copy_done()
            }
            1 => query(self.rng.choice(["", "DISCARD ALL", LONG_RESET]).unwrap()),
            2..=10 => {
                let sql = |_| {
                    if self.rng.u8(..3) == 0 { self.write() } else { self.statement() }
                };
                query(&(0..length).map(sql).collect::<Vec<_>>().join("; "))
            }
            _ => (0..length).fold(Script::default(), |all, _| all + self.extended()) + sync(),
        }
    }

    /// Messages in no order that makes sense, and bytes that are no message.
    pub fn junk(&mut self) -> Script {
        match self.rng.u8(..40) {
            0 => raw(&[self.rng.choice(*b"QPBDECSdX?").unwrap(), 0, 0, 0, self.rng.u8(..9), 0, 0]),
            1 => terminate(),
            2 | 3 => function_call(),
            4 | 5 => copy_done(),
            6 | 7 => run("COPY t FROM STDIN"),
            8 | 9 => bind(self.name()),
            10 | 11 => execute(""),
            12..=22 => self.request(),
            _ => self.extended(),
        }
    }
}
