//! riprap's memory and descriptors over a long run.

use super::Riprap;

/// What the allocator and the pools may add without a leak.
const SPARE_KILOBYTES: u64 = 4096;
const SPARE_DESCRIPTORS: usize = 16;

#[derive(Default)]
pub struct Footprints(Vec<(u64, usize)>);

impl Footprints {
    pub fn sample(&mut self, riprap: &Riprap) {
        self.0.push(riprap.footprint());
    }

    /// Compares the last quarter of the samples with the second. The first is the warm-up.
    pub fn assert_flat(&self) {
        let quarter = self.0.len() / 4;
        assert_ne!(quarter, 0, "too few samples");
        let peak = |of: &[(u64, usize)]| of.iter().fold((0, 0), |peak, it| (it.0.max(peak.0), it.1.max(peak.1)));
        let (early, late) = (peak(&self.0[quarter..2 * quarter]), peak(&self.0[3 * quarter..]));
        println!("peak (kB, descriptors): {early:?} in the second quarter, {late:?} in the last");
        println!("by twentieths: {:?}", Vec::from_iter(self.0.chunks(self.0.len().div_ceil(20)).map(peak)));
        assert!(late.0 < early.0 + SPARE_KILOBYTES && late.1 < early.1 + SPARE_DESCRIPTORS, "riprap grows");
    }
}
