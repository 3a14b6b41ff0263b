//! Reads a text file, however it was saved. Any such file may hold a secret, so its text is wiped when dropped.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use zeroize::Zeroizing;

const MAX_SIZE: u64 = 64 << 20;

/// UTF-16 with a byte-order mark becomes UTF-8. Other bytes stay as they are, since a name need not be UTF-8.
pub fn read(path: &Path) -> io::Result<Zeroizing<Vec<u8>>> {
    let file = File::open(path)?;
    // Growing would leave copies behind that nothing wipes.
    let mut text = Zeroizing::new(Vec::with_capacity(file.metadata()?.len().min(MAX_SIZE) as usize));
    let decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    match decoder.take(MAX_SIZE + 1).read_to_end(&mut text)? as u64 {
        ..=MAX_SIZE => Ok(text),
        _ => Err(io::Error::other("it is larger than 64 MiB")),
    }
}

/// As [`read`], for a file that must be Unicode.
pub fn read_to_string(path: &Path) -> io::Result<Zeroizing<String>> {
    match str::from_utf8(&read(path)?) {
        Ok(text) => Ok(Zeroizing::new(text.to_owned())),
        Err(_) => Err(io::Error::other("it is not in UTF-8; save it as UTF-8")),
    }
}

/// Each line with its number. Joining files can leave a byte-order mark at the start of any line.
pub fn lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let lines = text.split(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    let lines = lines.flat_map(|line| line.split(|&byte| byte == b'\r'));
    (1..).zip(lines.map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)))
}
