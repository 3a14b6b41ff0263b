//! The values of `synchronous_commit`.

/// What a commit waits for before the server acknowledges it, from least to most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SynchronousCommit {
    Off,
    Local,
    RemoteWrite,
    #[default]
    On,
    RemoteApply,
}

impl SynchronousCommit {
    /// Reads a value that the server has accepted. Those that it does not list here are ways to write `off`.
    pub fn parse(value: &[u8]) -> Self {
        let is = |name: &str| value.eq_ignore_ascii_case(name.as_bytes());
        let named = [Self::On, Self::Local, Self::RemoteWrite, Self::RemoteApply].into_iter().find(|it| is(it.name()));
        named.unwrap_or_else(|| if ["true", "yes", "1"].into_iter().any(is) { Self::On } else { Self::Off })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Local => "local",
            Self::RemoteWrite => "remote_write",
            Self::On => "on",
            Self::RemoteApply => "remote_apply",
        }
    }

    pub fn waits_for_disk(self) -> bool {
        self > Self::Off
    }

    /// It does so only where `synchronous_standby_names` is set.
    pub fn waits_for_standby(self) -> bool {
        self > Self::Local
    }
}
