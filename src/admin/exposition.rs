//! Prometheus's text format, for series that last one scrape. A recorder cannot withdraw a series, and pools and queues
//! come and go.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use crate::health::histogram::Histogram;

/// Values that are given the same name and labels add up.
#[derive(Default)]
pub struct Exposition(BTreeMap<(&'static str, &'static str), BTreeMap<Labels, Value>>);

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(String);

enum Value {
    Number(f64),
    Histogram(Box<Histogram>),
}

impl Labels {
    pub fn with(&self, name: &str, value: &str) -> Self {
        // The format has no escape for other control characters, and some parsers end a line at them.
        let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let value = value.replace(char::is_control, "\u{fffd}");
        Self(format!("{}{}{name}=\"{value}\"", self.0, if self.0.is_empty() { "" } else { "," }))
    }
}

impl Exposition {
    pub fn counter(&mut self, name: &'static str, labels: &Labels, value: f64) {
        self.combine(name, "counter", labels, |sum| sum + value);
    }

    pub fn gauge(&mut self, name: &'static str, labels: &Labels, value: f64) {
        self.combine(name, "gauge", labels, |sum| sum + value);
    }

    /// A gauge that keeps the largest of its values.
    pub fn max_gauge(&mut self, name: &'static str, labels: &Labels, value: f64) {
        self.combine(name, "gauge", labels, |largest| largest.max(value));
    }

    pub fn histogram(&mut self, name: &'static str, labels: &Labels, histogram: &Histogram) {
        let series = self.0.entry((name, "histogram")).or_default().entry(labels.clone());
        if let Value::Histogram(sum) = series.or_insert_with(|| Value::Histogram(Box::default())) {
            sum.merge(histogram);
        }
    }

    fn combine(&mut self, name: &'static str, kind: &'static str, labels: &Labels, combine: impl FnOnce(f64) -> f64) {
        let series = self.0.entry((name, kind)).or_default().entry(labels.clone());
        if let Value::Number(number) = series.or_insert(Value::Number(0.0)) {
            *number = combine(*number);
        }
    }
}

impl Display for Exposition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((name, kind), series) in &self.0 {
            writeln!(f, "# TYPE {name} {kind}")?;
            for (Labels(labels), value) in series {
                match value {
                    Value::Number(number) => writeln!(f, "{name}{{{labels}}} {number}")?,
                    Value::Histogram(histogram) => {
                        for (bound, count) in histogram.buckets() {
                            let bound: &dyn Display = if bound.is_finite() { &bound } else { &"+Inf" };
                            writeln!(f, "{name}_bucket{{{labels},le=\"{bound}\"}} {count}")?;
                        }
                        writeln!(f, "{name}_sum{{{labels}}} {}", histogram.sum())?;
                        writeln!(f, "{name}_count{{{labels}}} {}", histogram.count())?;
                    }
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
