//! What happens to a queue's failed messages, and `[[amqp.queues]]`, which overrides it by name.

use super::Tier;
use crate::config::Glob;
use crate::config::dependency::ensure_defined;
use crate::config::read::{Section, choice};

#[derive(Clone, Debug)]
pub struct Retries {
    pub max_waiting: usize,
    /// 0 is off.
    pub max_crashes: usize,
    pub dead_letter_suffix: String,
    pub on_reject: OnReject,
    pub patient: Tier,
    pub quick: Tier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnReject {
    Park,
    Retry,
    Forward,
}

choice!(OnReject { Park = "park", Retry = "retry", Forward = "forward" });

impl Retries {
    pub(super) fn read(section: &mut Section, base: &Self) -> Self {
        let max_waiting = section.or("max_waiting", base.max_waiting);
        let max_crashes = section.or("max_crashes", base.max_crashes);
        section.ensure(!matches!(max_crashes, 1 | 2), "max_crashes", "write 3 or more, or 0 to turn it off");
        Self {
            max_waiting,
            max_crashes,
            dead_letter_suffix: section.or("dead_letter_suffix", base.dead_letter_suffix.clone()),
            on_reject: section.or("on_reject", base.on_reject),
            patient: section.section("patient", |tier| Tier::read(tier, base.patient)),
            quick: section.section("quick", |tier| Tier::read(tier, base.quick)),
        }
    }
}

impl Default for Retries {
    fn default() -> Self {
        Self {
            max_waiting: 100,
            max_crashes: 5,
            dead_letter_suffix: ".dlq".to_owned(),
            on_reject: OnReject::Park,
            patient: Tier::PATIENT,
            quick: Tier::QUICK,
        }
    }
}

#[derive(Clone, Debug)]
pub struct QueueRule {
    /// The key `match`.
    pub pattern: Glob,
    pub depends_on: Vec<String>,
    pub ordered: bool,
    pub retry: bool,
    pub replay_when_healthy: Option<AutomaticReplay>,
    pub retries: Retries,
}

/// The bounds of `replay_when_healthy`.
#[derive(Clone, Copy, Debug)]
pub struct AutomaticReplay {
    /// The key `replay_rate`: the most messages a second.
    pub rate: u32,
    pub max_replays: u32,
}

impl AutomaticReplay {
    fn read(section: &mut Section) -> Option<Self> {
        let is_on = section.or("replay_when_healthy", false);
        let rate = section.within("replay_rate", 10_usize, 1..=100_000) as u32;
        let max_replays = section.within("max_replays", 3_usize, 1..=1000) as u32;
        is_on.then_some(Self { rate, max_replays })
    }
}

impl QueueRule {
    pub(super) fn read(section: &mut Section, base: &Retries, dependencies: &[&str]) -> Self {
        let rule = Self {
            pattern: section.required("match"),
            depends_on: section.or("depends_on", Vec::new()),
            ordered: section.or("ordered", false),
            retry: section.or("retry", true),
            replay_when_healthy: AutomaticReplay::read(section),
            retries: section.overrides(|section| Retries::read(section, base)),
        };
        let fix = "riprap parks nothing under retry = false, and so replays nothing; remove one of the two";
        section.ensure(rule.retry || rule.replay_when_healthy.is_none(), "replay_when_healthy", fix);
        for name in &rule.depends_on {
            ensure_defined(section, "depends_on", name, dependencies);
        }
        rule
    }
}
