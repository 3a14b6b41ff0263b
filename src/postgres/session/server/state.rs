//! The parts of a session that belong to its server connection.

use std::sync::Arc;
use std::time::Instant;

use super::bounds::LiftedBounds;
use super::dirty::DirtyState;
use super::latest_sql::LatestSql;
use super::leftovers::Leftovers;
use super::marks::Marks;
use super::meter::Meter;
use super::owner::Owner;
use super::pipeline::Pipeline;
use super::recording::Recording;
use super::statements::ServerStatements;
use super::survey::SurveyState;
use crate::postgres::continuity::Backend;
use crate::postgres::defaults::Defaults;
use crate::postgres::notifications::Sender;
use crate::postgres::session::loss::Checkout;
use crate::postgres::session::sequences::DrawnValues;
use crate::postgres::session::state::{Reported, SettingValue, Settings};

/// Plain data, which the types that handle messages and replies read and update.
pub struct ServerState {
    pub pipeline: Pipeline,
    pub statements: ServerStatements,
    pub dirty: DirtyState,
    pub pid: i32,
    /// When the server started, in any form that differs after a restart.
    pub server_start: Box<[u8]>,
    /// `None` if the server cannot tell what became of a transaction.
    pub backend: Option<Backend>,
    pub opened: Instant,
    pub latest_sql: LatestSql,
    pub marks: Marks,
    pub meter: Meter,
    pub recording: Recording,
    /// The settings that were read before a commit, until a state sync has read them after it.
    pub committed_settings: Vec<SettingValue>,
    pub defaults: Arc<Defaults>,
    pub settings: Settings,
    pub reported: Reported,
    pub leftovers: Leftovers,
    pub owner: Owner,
    pub survey: SurveyState,
    pub drawn: DrawnValues,
    pub lifted_bounds: Option<Box<LiftedBounds>>,
    /// While the client's transaction may notify.
    pub sender: Option<Sender>,
    /// While the connection is being set up, and none of the client's bytes has been sent.
    pub checkout: Option<Checkout>,
    /// When the server last sent something, or was given something to do.
    pub last_activity: Instant,
    /// When a wait between transactions ends.
    pub wake_at: Option<Instant>,
}

impl ServerState {
    pub fn new(pid: i32, server_start: &[u8], reported: Reported, defaults: Arc<Defaults>, now: Instant) -> Self {
        Self {
            pipeline: Pipeline::default(),
            statements: ServerStatements::default(),
            dirty: DirtyState::default(),
            pid,
            server_start: server_start.into(),
            backend: None,
            opened: now,
            latest_sql: LatestSql::default(),
            marks: Marks::default(),
            meter: Meter::default(),
            recording: Recording::default(),
            committed_settings: Vec::new(),
            defaults,
            settings: Settings::default(),
            reported,
            leftovers: Leftovers::default(),
            owner: Owner::default(),
            survey: SurveyState::default(),
            drawn: DrawnValues::default(),
            lifted_bounds: None,
            sender: None,
            checkout: None,
            last_activity: now,
            wake_at: None,
        }
    }

    pub fn discarded_plans(&mut self) {
        self.leftovers.discarded_plans();
        self.statements.discarded_plans();
    }
}
