//! A row of a job's matrix as text: about a byte for each edge, so that every pair of 100 nodes fits in a diff.

use std::sync::LazyLock;

use super::EdgeStatus;

const NOT_PROBED: char = '-';
const LATENCY_LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const LOWEST_US: f64 = 10.0;
const RATIO: f64 = 1.25;
/// Shorter runs of one symbol are written out, because a count would not save space.
const MIN_RUN: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cell {
    pub status: EdgeStatus,
    /// The latency is kept only for an edge that is ok, and only to within 12%.
    pub latency_us: Option<u32>,
}

/// `cells` are in order of column. Those left out were not probed.
pub fn encode(cells: impl IntoIterator<Item = (usize, Cell)>) -> String {
    let mut runs: Vec<(char, usize)> = Vec::new();
    let mut next = 0;
    for (column, cell) in cells {
        runs.extend((column > next).then(|| (NOT_PROBED, column - next)));
        match (runs.last_mut(), symbol(cell)) {
            (Some((last, length)), symbol) if *last == symbol => *length += 1,
            (_, symbol) => runs.push((symbol, 1)),
        }
        next = column + 1;
    }
    let write = |(symbol, length): (char, usize)| match length {
        ..MIN_RUN => symbol.to_string().repeat(length),
        _ => format!("{length}{symbol}"),
    };
    runs.into_iter().map(write).collect()
}

/// Returns the probed cells among the first `columns`. An unknown symbol is treated as not probed.
pub fn decode(row: &str, columns: usize) -> Vec<(usize, Cell)> {
    symbols(row, columns).filter_map(|(column, symbol)| Some((column, symbol.cell()?))).collect()
}

/// Whether no edge of the row failed or was degraded.
pub fn is_clean(row: &str) -> bool {
    !row.bytes().any(|byte| byte == b'!' || byte == b'~')
}

/// As `decode`, but cheap enough for a year of sweeps.
pub fn symbols(row: &str, columns: usize) -> impl Iterator<Item = (usize, Symbol)> {
    let (mut next, mut count) = (0usize, 0usize);
    row.chars().flat_map(move |letter| {
        let (start, symbol) = (next, Symbol::of(letter));
        match letter.to_digit(10) {
            Some(digit) => count = count.saturating_mul(10).saturating_add(digit as usize),
            None => (next, count) = (next.saturating_add(count.max(1)).min(columns), 0),
        }
        (start..if symbol == Symbol::NOT_PROBED { start } else { next }).map(move |column| (column, symbol))
    })
}

/// A cell in one byte. A worse cell is a greater one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Symbol(u8);

impl Symbol {
    pub const NOT_PROBED: Self = Self(0);
    const NOT_RUN: Self = Self(1);
    /// The levels of latency follow this.
    pub const OK: Self = Self(2);
    const DEGRADED: Self = Self(3 + LATENCY_LETTERS.len() as u8);
    pub const FAILED: Self = Self(Self::DEGRADED.0 + 1);

    #[inline]
    fn of(letter: char) -> Self {
        match letter {
            'a'..='z' => Self(letter as u8 - b'a' + 3),
            'A'..='Z' => Self(letter as u8 - b'A' + 3 + 26),
            '?' => Self::NOT_RUN,
            '.' => Self::OK,
            '~' => Self::DEGRADED,
            '!' => Self::FAILED,
            _ => Self::NOT_PROBED,
        }
    }

    #[inline]
    pub fn is_unclean(self) -> bool {
        self >= Self::DEGRADED
    }

    #[inline]
    pub fn without_latency(self) -> Self {
        if self > Self::OK && !self.is_unclean() { Self::OK } else { self }
    }

    #[inline]
    pub fn cell(self) -> Option<Cell> {
        static LATENCIES_US: LazyLock<Vec<u32>> = LazyLock::new(|| {
            (0..LATENCY_LETTERS.len())
                .map(|level| (LOWEST_US * RATIO.powi(level as i32)).round() as u32)
                .collect()
        });
        let (status, latency_us) = match self {
            Self::NOT_PROBED => return None,
            Self::NOT_RUN => (EdgeStatus::NotRun, None),
            Self::OK => (EdgeStatus::Ok, None),
            Self::DEGRADED => (EdgeStatus::Degraded, None),
            Self::FAILED => (EdgeStatus::Failed, None),
            Self(level) => (EdgeStatus::Ok, Some(LATENCIES_US[usize::from(level - 3)])),
        };
        Some(Cell { status, latency_us })
    }
}

fn symbol(cell: Cell) -> char {
    match (cell.status, cell.latency_us) {
        (EdgeStatus::NotRun, _) => '?',
        (EdgeStatus::Failed, _) => '!',
        (EdgeStatus::Degraded, _) => '~',
        (EdgeStatus::Ok, None) => '.',
        (EdgeStatus::Ok, Some(us)) => {
            let level = (f64::from(us) / LOWEST_US).log(RATIO).round().max(0.0) as usize;
            LATENCY_LETTERS.as_bytes()[level.min(LATENCY_LETTERS.len() - 1)].into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_reads_back_as_it_was_written() {
        let plain = |status| Cell { status, latency_us: None };
        let mut row = vec![(1, plain(EdgeStatus::Degraded)), (2, plain(EdgeStatus::NotRun))];
        row.extend((500..512).map(|column| (column, plain(EdgeStatus::Failed))));
        row.push((512, plain(EdgeStatus::Ok)));
        assert_eq!(encode(row.clone()), "-~?497-12!.");
        assert_eq!(decode("-~?497-12!.", 600), row);
    }

    #[test]
    fn latency_is_kept_to_within_twelve_percent() {
        for us in [10, 77, 450, 12_345, 800_000] {
            let row = encode([(0, Cell { status: EdgeStatus::Ok, latency_us: Some(us) })]);
            let read = decode(&row, 1)[0].1.latency_us.unwrap();
            assert!(read.abs_diff(us) * 100 <= us * 12, "{us} became {read}");
        }
    }

    #[test]
    fn a_damaged_row_cannot_outgrow_its_matrix() {
        assert_eq!(decode("é99999999999999999999999!!!", 3).len(), 2);
    }
}
