//! The SQLSTATEs that Postgres clients have lately been sent, by their address.

use std::net::IpAddr;
use std::time::Instant;

use hashlink::LruCache;
use parking_lot::Mutex;
use smallvec::SmallVec;

const MAX_ADDRESSES: usize = 4096;
/// For each address.
const MAX_CODES: usize = 4;
/// It only repeats that an earlier statement failed.
const IN_FAILED_TRANSACTION: Code = *b"25P02";

/// A SQLSTATE.
pub type Code = [u8; 5];
/// Distinct, and the latest first.
pub type Codes = SmallVec<[Code; MAX_CODES]>;

pub struct SqlErrors(Mutex<LruCache<IpAddr, Vec<(Code, Instant)>>>);

impl Default for SqlErrors {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_ADDRESSES)))
    }
}

impl SqlErrors {
    pub fn record(&self, address: IpAddr, code: Code, now: Instant) {
        if code == IN_FAILED_TRANSACTION {
            return;
        }
        let mut addresses = self.0.lock();
        let mut errors = addresses.remove(&address.to_canonical()).unwrap_or_default();
        errors.retain(|&(other, _)| other != code);
        errors.truncate(MAX_CODES - 1);
        errors.insert(0, (code, now));
        addresses.insert(address.to_canonical(), errors);
    }

    pub fn since(&self, address: IpAddr, since: Instant) -> Codes {
        let addresses = self.0.lock();
        let errors = addresses.peek(&address.to_canonical()).into_iter().flatten();
        errors.filter(|&&(_, at)| at >= since).map(|&(code, _)| code).collect()
    }
}
