//! Aligned columns. All cells share one string, as a list can have a million rows.

use std::fmt::{Display, Write as _};
use std::io::{self, BufWriter, Write};

use anstyle::Style;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

const GAP: usize = 2;

pub(crate) struct Table {
    headings: &'static [&'static str],
    text: String,
    /// Where each cell ends in `text`.
    ends: Vec<usize>,
    widths: Vec<usize>,
    /// For each row, the style of its `STATE` cell.
    styles: Vec<Style>,
}

fn width(text: &str) -> usize {
    if text.is_ascii() { text.len() } else { text.width() }
}

impl Table {
    pub(crate) fn new(headings: &'static [&'static str]) -> Self {
        Self { headings, text: String::new(), ends: Vec::new(), widths: vec![0; headings.len()], styles: Vec::new() }
    }

    pub(crate) fn rows(&self) -> usize {
        self.styles.len()
    }

    /// The cells are printable already, one for each heading.
    pub(crate) fn add(&mut self, style: Style, cells: &[&dyn Display]) {
        for (cell, widest) in cells.iter().zip(&mut self.widths) {
            let start = self.text.len();
            let _ = write!(self.text, "{cell}");
            *widest = width(&self.text[start..]).max(*widest);
            self.ends.push(self.text.len());
        }
        self.styles.push(style);
    }

    /// Leaves the column out if all its cells say what goes without saying.
    pub(crate) fn drop_if_all(&mut self, heading: &str, usual: &str) {
        let column = self.headings.iter().position(|own| *own == heading);
        if let Some(column) = column.filter(|column| (1..=self.rows()).all(|row| self.cell(row, *column).0 == usual)) {
            self.widths[column] = 0;
        }
    }

    /// Columns with nothing in them are left out. On a terminal, the last is cut to fit.
    pub(crate) fn print(&self) -> io::Result<()> {
        let (room, has_colour) = (qyard_host::terminal::columns(io::stdout()), super::has_colour());
        let shown: Vec<usize> = (0..self.headings.len()).filter(|column| self.widths[*column] > 0).collect();
        let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
        let mut line = String::new();
        for row in 0..=self.rows() {
            line.clear();
            let mut used = 0;
            for &column in &shown {
                let (mut cell, style) = self.cell(row, column);
                if let Some(room) = room.filter(|_| Some(&column) == shown.last()) {
                    cell = cut(cell, room.saturating_sub(used).max(self.headings[column].len()));
                }
                if has_colour {
                    let _ = write!(line, "{style}{cell}{style:#}");
                } else {
                    line.push_str(cell);
                }
                let column_width = self.widths[column].max(self.headings[column].len()) + GAP;
                line.extend(std::iter::repeat_n(' ', column_width.saturating_sub(width(cell))));
                used += column_width;
            }
            out.write_all(line.trim_end().as_bytes())?;
            out.write_all(b"\n")?;
        }
        out.flush()
    }

    /// Row 0 is the headings.
    fn cell(&self, row: usize, column: usize) -> (&str, Style) {
        let Some(row) = row.checked_sub(1) else {
            return (self.headings[column], Style::new().bold());
        };
        let number = row * self.headings.len() + column;
        let start = number.checked_sub(1).map_or(0, |before| self.ends[before]);
        (
            &self.text[start..self.ends[number]],
            if self.headings[column] == "STATE" { self.styles[row] } else { Style::new() },
        )
    }
}

fn cut(text: &str, mut room: usize) -> &str {
    let overflows = |c: char| room.checked_sub(c.width().unwrap_or(0)).map(|left| room = left).is_none();
    &text[..text.find(overflows).unwrap_or(text.len())]
}
