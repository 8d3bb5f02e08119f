//! NWPD's `.records` files: a marker byte, a little-endian length, and a small protobuf message, over and over.

const STRING: u8 = 1;
const OBSERVATION: u8 = 2;
const FILE_OPENED: u8 = 127;
/// This is 2100-01-01. A later time means that the record is damaged.
const MAX_TIME_MS: u64 = 4_102_444_800_000;

#[derive(Debug, PartialEq)]
pub enum Record<'a> {
    /// Assigns a number to a string, for the rest of the file.
    Text {
        id: u64,
        text: &'a str,
    },
    Observation(Observation),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Observation {
    pub job: u64,
    pub src: u64,
    pub dest: u64,
    pub time_ms: i64,
    pub duration_ms: u64,
    pub ok: bool,
}

/// Calls `visit` for each record. An error has the offset from which the file could not be read.
pub fn read<'a>(
    file: &'a [u8],
    mut visit: impl FnMut(Record<'a>) -> Result<(), &'static str>,
) -> Result<(), (usize, &'static str)> {
    let mut rest = file;
    while !rest.is_empty() {
        let failed_here = |problem| (file.len() - rest.len(), problem);
        let ([marker, low, high], after) =
            rest.split_first_chunk().ok_or_else(|| failed_here("it is truncated"))?;
        let (message, after) = after
            .split_at_checked(u16::from_le_bytes([*low, *high]).into())
            .ok_or_else(|| failed_here("it is truncated"))?;
        if *marker != FILE_OPENED {
            record(*marker, message)
                .ok_or("a record is damaged")
                .and_then(&mut visit)
                .map_err(failed_here)?;
        }
        rest = after;
    }
    Ok(())
}

fn record(marker: u8, mut message: &[u8]) -> Option<Record<'_>> {
    // Protobuf leaves out a field that is zero.
    let mut numbers = [0; 8];
    let mut text = &[][..];
    while !message.is_empty() {
        let key = varint(&mut message)?;
        let value = varint(&mut message)?;
        match (key & 7, numbers.get_mut(usize::try_from(key >> 3).ok()?)) {
            (0, Some(field)) => *field = value,
            (0, None) => {}
            (2, _) => text = message.split_off(..usize::try_from(value).ok()?)?,
            _ => return None,
        }
    }
    let [_, first, src, dest, time_ms, duration_ms, ok, _] = numbers;
    match marker {
        STRING => Some(Record::Text { id: first, text: str::from_utf8(text).ok()? }),
        OBSERVATION if (1..MAX_TIME_MS).contains(&time_ms) => Some(Record::Observation(Observation {
            job: first,
            src,
            dest,
            time_ms: time_ms as i64,
            duration_ms,
            ok: ok != 0,
        })),
        _ => None,
    }
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
pub mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn numbers(values: &[u64]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (mut value, field) in values.iter().copied().zip(1u8..).filter(|(value, _)| *value != 0) {
            bytes.push(field << 3);
            while value > 127 {
                bytes.push(value as u8 | 128);
                value >>= 7;
            }
            bytes.push(value as u8);
        }
        bytes
    }

    fn framed(marker: u8, message: &[u8]) -> Vec<u8> {
        [&[marker][..], &(message.len() as u16).to_le_bytes(), message].concat()
    }

    /// A file of (job, source, destination, time in ms, ok).
    pub fn file(observations: &[(&str, &str, &str, u64, bool)]) -> Vec<u8> {
        let mut bytes = framed(FILE_OPENED, b"00:00:00");
        let mut texts = Vec::new();
        for (job, src, dest, time_ms, ok) in observations {
            let [job, src, dest] = [job, src, dest].map(|text| {
                if !texts.contains(&text) {
                    texts.push(text);
                    bytes.extend(framed(
                        STRING,
                        &[&numbers(&[texts.len() as u64])[..], &[0x12, text.len() as u8], text.as_bytes()]
                            .concat(),
                    ));
                }
                1 + texts.iter().position(|known| *known == text).unwrap() as u64
            });
            bytes.extend(framed(OBSERVATION, &numbers(&[job, src, dest, *time_ms, 2, (*ok).into(), 5_000])));
        }
        bytes
    }

    fn observations(file: &[u8]) -> (usize, bool) {
        let mut count = 0;
        let whole = read(file, |record| {
            count += usize::from(matches!(record, Record::Observation(_)));
            Ok(())
        });
        (count, whole.is_ok())
    }

    #[test]
    fn a_file_that_is_cut_anywhere_loses_only_its_tail() {
        let one = file(&[("j", "a", "b", 1, true)]);
        let two = file(&[("j", "a", "b", 1, true), ("j", "a", "b", 2, false)]);
        assert_eq!(observations(&two), (2, true));
        assert!((one.len() + 1..two.len()).all(|length| observations(&two[..length]) == (1, false)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn damage_never_costs_the_records_before_it(marker in 0..4u8, damage: Vec<u8>) {
            let damaged = [file(&[("j", "a", "b", 1, true)]), framed(marker, &damage), damage].concat();
            prop_assert!(observations(&damaged).0 >= 1);
        }
    }
}
