//! Fits the headline, the troubles and the sections into a terminal of any size.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Row, Table, TableState};
use serde_json::Value;

use super::sections::{self, HOLDERS, Section};
use super::selection::Selection;
use super::snapshot::Snapshot;
use crate::admin::{duration, items};
use crate::cli::admin::troubles::heading;
use crate::cli::terminal::{escape, text};
use crate::health::peers::NoAnswer;

/// A column's widths, unless it is the last. Columns narrow towards the second before any is dropped.
const MAX_WIDTH: usize = 40;
const NARROW_WIDTH: usize = 19;
/// What the last column would like to have.
const LAST_WIDTH: usize = 30;
const SPACING: usize = 2;

pub fn draw(frame: &mut Frame, url: &str, snapshot: &Snapshot, selection: &Selection) {
    let height = usize::from(frame.area().height);
    let mut top = verdict(url, snapshot);
    top.truncate((height / 4).max(1));
    let (footer, is_question) = selection.footer();
    let lengths = [top.len(), height.saturating_sub(top.len() + 1), usize::from(height > 1)];
    let [head, body, foot] = Layout::vertical(lengths.map(length)).areas(frame.area());
    frame.render_widget(Paragraph::new(top), head);
    frame.render_widget(if is_question { footer.bold().reversed() } else { footer.into() }, foot);

    let sections = sections::all(snapshot);
    let heights = share(&Vec::from_iter(sections.iter().map(|it| it.rows().len())), body.height.into());
    let style = if snapshot.failure().is_some() { Style::new().dim() } else { Style::new() };
    for (section, &area) in sections.iter().zip(&*Layout::vertical(heights.into_iter().map(length)).split(body)) {
        let chosen = (section.title() == HOLDERS).then(|| selection.row(&Vec::from_iter(snapshot.holders())));
        draw_section(frame, area, section, chosen, style);
    }
}

/// The headline, and a line for each trouble.
fn verdict(url: &str, snapshot: &Snapshot) -> Vec<Line<'static>> {
    let (status, place) = (snapshot.status(), escape(url.trim_start_matches("http://")));
    if let Some((why, age)) = snapshot.failure() {
        let (headline, next) = match why {
            NoAnswer::WrongToken => ("The token was refused", "Quit, and start again with the new token"),
            _ => ("No answer from riprap", "Asking again every second"),
        };
        let detail = format!("{place}: {}. {next}.", escape(&why.to_string()));
        return vec![format!("{headline}. What follows is {} old", duration(age)).red().bold().into(), detail.into()];
    }
    let clients = |protocol: &str| snapshot.replicas().filter_map(|it| it[protocol]["clients"].as_u64()).sum::<u64>();
    let (replicas, clients) = (snapshot.replicas().count(), clients("postgres") + clients("amqp"));
    let about = format!("   {place}   replicas: {replicas}   clients: {clients}");
    let headline = Line::from(vec![text(&status["headline"]).fg(colour(&status["severity"])).bold(), about.dim()]);
    let troubles = items(&status["troubles"]).map(|trouble| {
        let facts = items(&trouble["affected"]).chain([&trouble["cause"]]).filter(|it| it.is_string());
        let facts = facts.map(|fact| format!(". {}", text(fact))).collect::<String>();
        Line::from(vec!["● ".fg(colour(&trouble["severity"])), heading(status, trouble).into(), facts.into()])
    });
    [headline].into_iter().chain(troubles).collect()
}

fn colour(severity: &Value) -> Color {
    match severity.as_str() {
        Some("ok") => Color::Green,
        Some("down") => Color::Red,
        Some("warning") => Color::Yellow,
        _ => Color::Reset,
    }
}

/// The lines for sections with these numbers of `rows`. Each has a title, and a header if it has a row.
fn share(rows: &[usize], mut free: usize) -> Vec<usize> {
    let mut heights = vec![0; rows.len()];
    let mut grow = |height: &mut usize, lines: usize| {
        let fits = lines <= free;
        if fits {
            (*height, free) = (*height + lines, free - lines);
        }
        fits
    };
    // A section with rows shows its first before an empty one shows its title.
    for (has_rows, lines) in [(true, 3), (false, 1)] {
        heights
            .iter_mut()
            .zip(rows)
            .filter(|(_, rows)| (**rows > 0) == has_rows)
            .for_each(|(it, _)| _ = grow(it, lines));
    }
    let mut has_grown = true;
    while std::mem::take(&mut has_grown) {
        for (height, rows) in heights.iter_mut().zip(rows) {
            has_grown |= (3..rows + 2).contains(height) && grow(height, 1);
        }
    }
    heights.iter_mut().for_each(|height| _ = *height > 0 && grow(height, 1));
    heights
}

fn draw_section(frame: &mut Frame, area: Rect, section: &Section, chosen: Option<usize>, style: Style) {
    let (rows, room) = (section.rows(), usize::from(area.height).saturating_sub(2));
    let count = match rows.len() {
        0 => ": none".into(),
        all if all > room => format!(": {room} of {all}"),
        _ => String::new(),
    };
    let [title, area] = Layout::vertical([Constraint::Length(1), Constraint::Fill(1)]).areas(area);
    frame.render_widget(Line::from(vec![section.title().bold(), count.into()]).style(style), title);
    if rows.is_empty() {
        return;
    }
    let row = |cells: &'_ [String]| Row::new(cells.to_vec());
    let table = Table::new(rows.iter().map(|cells| row(cells)), widths(section, area.width.into()))
        .header(row(section.header()).dim())
        .column_spacing(SPACING as u16)
        .row_highlight_style(Style::new().reversed())
        .style(style);
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(chosen));
}

/// Of the columns that fit. The last takes what is left.
fn widths(section: &Section, total: usize) -> Vec<Constraint> {
    let cells = |column: usize| section.rows().iter().filter_map(move |row| row.get(column));
    let widest = |(column, name)| cells(column).chain([name]).map(|cell| Span::raw(cell).width()).max();
    let wanted = Vec::from_iter(section.header().iter().enumerate().filter_map(widest));
    let Some((&last, others)) = wanted.split_last() else { return Vec::new() };
    let fits =
        |most: &usize| others.iter().map(|it| it.min(most) + SPACING).sum::<usize>() + last.min(LAST_WIDTH) <= total;
    let most = (NARROW_WIDTH..=MAX_WIDTH).rev().find(fits).unwrap_or(NARROW_WIDTH);
    let mut free = total;
    let take = |width: usize| {
        let width = width.min(free);
        free = free.saturating_sub(width + SPACING);
        (width > 0).then(|| length(width))
    };
    others.iter().map(|width| most.min(*width)).chain([total]).map_while(take).collect()
}

fn length(lines: usize) -> Constraint {
    Constraint::Length(lines.try_into().unwrap_or(u16::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sections_share_any_height_and_a_long_one_leaves_room_for_the_others() {
        let rows = [2, 100, 0, 1];
        assert_eq!(share(&rows, 20), [4, 12, 1, 3]);
        assert_eq!(share(&rows, 7), [3, 3, 1, 0]);
        assert!((0..200).all(|height| share(&rows, height).iter().sum::<usize>() <= height));
    }
}
