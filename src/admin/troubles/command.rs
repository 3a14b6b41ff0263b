//! Commands that a shell runs as they are printed, whatever the names in them.

/// `riprap WORDS --flag=VALUE…`. The `=` keeps a value that starts with a dash from being read as a flag.
pub(super) fn command(words: &str, flags: &[(&str, &str)]) -> String {
    flags.iter().fold(format!("riprap {words}"), |line, (flag, value)| format!("{line} --{flag}={}", quote(value)))
}

/// Adds `flags`, which say how to reach riprap, ahead of a command's own flags and of any `--`.
pub fn with_flags(command: &str, flags: &str) -> String {
    let (words, rest) = command.split_at(command.find(" --").unwrap_or(command.len()));
    format!("{words} {flags}{rest}")
}

/// One word of a POSIX shell, on one line and with no character that is invisible or drives a terminal.
pub fn quote(word: &str) -> String {
    if !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:@,+".contains(&byte)) {
        return word.into();
    }
    let single = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    if !word.contains(is_invisible) {
        return single(word);
    }
    // A substitution drops final newlines, so they need `$'…'`, which dash alone has been slow to learn.
    let start = word.trim_end_matches('\n');
    let escape = |letter: char| match letter {
        '\\' => r"\\".into(),
        _ if is_invisible(letter) => letter.to_string().bytes().map(|byte| format!(r"\0{byte:03o}")).collect(),
        _ => letter.to_string(),
    };
    let escaped = single(&start.chars().map(escape).collect::<String>());
    format!(r#""$(printf %b {escaped})"{}"#, r"$'\n'".repeat(word.len() - start.len()))
}

fn is_invisible(letter: char) -> bool {
    letter.is_control()
        || (letter.is_whitespace() && letter != ' ')
        || matches!(letter, '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}')
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_back_each_name_from_one_printable_line() {
        let names = [
            "",
            "plain",
            "-x",
            "a  b",
            "it's",
            "\"$(id)\" `id` $HOME !! * ~ \\n %s",
            "é\u{a0}\u{202e}",
            "a\n\x1b[2J\\c'1",
        ];
        let cases = names.map(|name| ("sh", name)).into_iter().chain(names.map(|name| ("bash", name)));
        for (shell, name) in cases.chain([("bash", "end\n\n")]) {
            let quoted = quote(name);
            assert!(!quoted.contains(is_invisible), "{quoted}");
            let output = Command::new(shell).args(["-c", &format!("printf '<%s>' {quoted}")]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("<{name}>"), "{shell}: {quoted}");
        }
    }

    #[test]
    fn the_address_goes_ahead_of_the_names() {
        assert_eq!(with_flags("riprap kill 7", "--admin=a"), "riprap kill 7 --admin=a");
        assert_eq!(with_flags(&command("clients", &[("user", "a --b")]), "-f"), "riprap clients -f --user='a --b'");
    }
}
