//! Aligned columns that can be printed in instalments, for watches.

use super::escape_line;

const GAP: usize = 3;

pub struct Table {
    widths: Vec<usize>,
    rows: Vec<Vec<String>>,
    has_items: bool,
}

impl Table {
    pub fn new<H: AsRef<str>>(headings: impl IntoIterator<Item = H>) -> Table {
        let mut table = Table { widths: Vec::new(), rows: Vec::new(), has_items: false };
        table.push(headings);
        Table { has_items: false, ..table }
    }

    pub fn push<C: AsRef<str>>(&mut self, cells: impl IntoIterator<Item = C>) {
        let row: Vec<_> = cells.into_iter().map(|cell| escape_line(cell.as_ref()).into_owned()).collect();
        self.widths.resize(self.widths.len().max(row.len()), 0);
        for (width, cell) in self.widths.iter_mut().zip(&row) {
            *width = cell.chars().count().max(*width);
        }
        self.rows.push(row);
        self.has_items = true;
    }

    pub fn has_items(&self) -> bool {
        self.has_items
    }

    /// The rows pushed since the last call. Columns never shrink.
    pub fn take(&mut self) -> String {
        let mut text = String::new();
        for row in self.rows.drain(..) {
            let mut line = String::new();
            for (cell, width) in row.iter().zip(&self.widths) {
                line += cell;
                line += &" ".repeat(width + GAP - cell.chars().count());
            }
            text += line.trim_end();
            text.push('\n');
        }
        text
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn later_rows_keep_the_columns_and_stay_on_one_line() {
        let mut table = super::Table::new(["ID", "STATE"]);
        table.push(["zoë-1", ""]);
        assert_eq!(table.take(), "ID      STATE\nzoë-1\n");
        table.push(["a", "one\ntwo"]);
        assert_eq!(table.take(), "a       one\\u000atwo\n");
    }
}
