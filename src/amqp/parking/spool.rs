//! A queue of messages that is kept in memory while it is small, and otherwise in a temporary file with no name.

use std::io::{self, Read, Seek, SeekFrom, Write};

use tempfile::SpooledTempFile;

use super::rotation::Taken;
use crate::amqp::broker::{BATCH, BATCH_BYTES};
use crate::amqp::message::{Message, Origin};

const IN_MEMORY: usize = 2 * BATCH_BYTES;

#[derive(Debug, thiserror::Error)]
#[error("a temporary file failed ({0}); set TMPDIR to a folder that has room")]
pub struct SpoolError(#[from] io::Error);

pub struct Spool {
    file: SpooledTempFile,
    /// Where the oldest message starts.
    start: u64,
    length: usize,
}

impl Default for Spool {
    fn default() -> Self {
        Self { file: SpooledTempFile::new(IN_MEMORY), start: 0, length: 0 }
    }
}

impl Spool {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Stores a message with a number, such as its delivery tag.
    pub fn push(&mut self, number: u64, message: &Message) -> Result<(), SpoolError> {
        let Origin { exchange, routing_key } = message.origin();
        let mut record = number.to_be_bytes().to_vec();
        for part in [exchange, routing_key, message.header(), message.body()] {
            record.extend((part.len() as u64).to_be_bytes());
            record.extend_from_slice(part);
        }
        self.file.seek(SeekFrom::End(0))?;
        self.file.write_all(&record)?;
        self.length += 1;
        Ok(())
    }

    /// Removes up to `most` of the oldest messages, and no more than a batch.
    pub fn take(&mut self, most: usize) -> Result<Vec<Taken>, SpoolError> {
        let (mut taken, first) = (Vec::new(), self.file.seek(SeekFrom::Start(self.start))?);
        while taken.len() < most.min(BATCH) && self.length > 0 && self.start - first < BATCH_BYTES as u64 {
            let number = self.number()?;
            let [exchange, routing_key, header, body] = [self.part()?, self.part()?, self.part()?, self.part()?];
            let origin = Origin { exchange: &exchange, routing_key: &routing_key };
            let mut message = Message::new(origin, &header, body.len() as u64, None);
            message.extend(&body);
            taken.push((number, message));
            (self.start, self.length) = (self.file.stream_position()?, self.length - 1);
        }
        if self.is_empty() {
            *self = Self::default();
        }
        Ok(taken)
    }

    fn number(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.file.read_exact(&mut bytes)?;
        Ok(u64::from_be_bytes(bytes))
    }

    fn part(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.number()? as usize];
        self.file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_back_in_order_a_batch_at_a_time_from_memory_or_a_file() {
        let mut spool = Spool::default();
        for number in 0..5 {
            let mut message = Message::new(Origin { exchange: b"x", routing_key: b"" }, b"header", 0, None);
            message.extend(&vec![number; BATCH_BYTES / 2]);
            spool.push(number.into(), &message).unwrap();
        }
        assert!(spool.file.is_rolled());
        let batches = [1, 9, 9, 9].map(|most| {
            Vec::from_iter(spool.take(most).unwrap().iter().map(|(number, message)| (*number, message.body()[0])))
        });
        assert_eq!(batches, [vec![(0, 0)], vec![(1, 1), (2, 2)], vec![(3, 3), (4, 4)], vec![]]);
    }
}
