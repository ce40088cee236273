//! Reads the file that a Salt job keeps in the minion's `proc` folder while it runs.
//!
//! The file is a msgpack map, of which only `fun` and `pid` matter here. The other values, such as
//! the job's arguments, can be anything: strings that are not UTF-8, binary data, Salt's extension
//! types. They are skipped without being copied.
//!
//! The visitors are written out because a derived `Deserialize` would reject the whole file for one
//! key or function name of an unexpected type, and would take an integer key for a field's index.

use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// The decoder recurses, so this limit on nesting protects the thread's stack.
const MAX_DEPTH: usize = 200;

/// Returns the job's pid if `file` is complete and the job runs a `state` function.
pub fn state_run_pid(file: &[u8]) -> Option<u64> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(file);
    decoder.set_max_depth(MAX_DEPTH);
    let job = decoder.deserialize_map(JobVisitor).ok()?;
    let is_state_run = match job.fun? {
        // A compound job has a list of functions.
        Field::Array(functions) => functions.iter().any(Field::is_state_function),
        function => function.is_state_function(),
    };
    match job.pid? {
        Field::Unsigned(pid) if is_state_run => Some(pid),
        _ => None,
    }
}

#[derive(Default)]
struct Job<'a> {
    fun: Option<Field<'a>>,
    pid: Option<Field<'a>>,
}

struct JobVisitor;

impl<'de> Visitor<'de> for JobVisitor {
    type Value = Job<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map that describes a job")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Job<'de>, A::Error> {
        let mut job = Job::default();
        while let Some(key) = map.next_key()? {
            match key {
                Field::Bytes(b"fun") if job.fun.is_none() => job.fun = Some(map.next_value()?),
                Field::Bytes(b"pid") if job.pid.is_none() => job.pid = Some(map.next_value()?),
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(job)
    }
}

/// A key of the job's map, or the value of `fun` or `pid`. Any msgpack value decodes as one.
enum Field<'a> {
    /// A `str`, valid UTF-8 or not, or a `bin`.
    Bytes(&'a [u8]),
    Unsigned(u64),
    Array(Vec<Self>),
    Other,
}

impl Field<'_> {
    fn is_state_function(&self) -> bool {
        matches!(self, Self::Bytes(name) if name.starts_with(b"state"))
    }
}

impl<'de> Deserialize<'de> for Field<'de> {
    fn deserialize<D: Deserializer<'de>>(decoder: D) -> Result<Self, D::Error> {
        decoder.deserialize_any(FieldVisitor)
    }
}

struct FieldVisitor;

impl<'de> Visitor<'de> for FieldVisitor {
    type Value = Field<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any msgpack value")
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Field<'de>, E> {
        Ok(Field::Bytes(text.as_bytes()))
    }

    fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Field<'de>, E> {
        Ok(Field::Bytes(bytes))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Field<'de>, E> {
        Ok(Field::Unsigned(number))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Field<'de>, E> {
        Ok(number.try_into().map_or(Field::Other, Field::Unsigned))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Field<'de>, A::Error> {
        let items = std::iter::from_fn(|| array.next_element().transpose());
        items.collect::<Result<_, _>>().map(Field::Array)
    }

    fn visit_unit<E>(self) -> Result<Field<'de>, E> {
        Ok(Field::Other)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Field<'de>, E> {
        Ok(Field::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Field<'de>, E> {
        Ok(Field::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Field<'de>, A::Error> {
        IgnoredAny.visit_map(map).map(|_| Field::Other)
    }

    /// rmp-serde presents an extension type as a newtype.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, ext: D) -> Result<Field<'de>, D::Error> {
        IgnoredAny::deserialize(ext).map(|_| Field::Other)
    }
}

/// Builds job files for tests.
#[cfg(test)]
pub mod samples {
    pub fn encode(value: &(impl serde::Serialize + ?Sized)) -> Vec<u8> {
        rmp_serde::to_vec(value).unwrap()
    }

    /// A map of keys and values that are already encoded.
    pub fn map(entries: &[(&[u8], &[u8])]) -> Vec<u8> {
        let mut file = Vec::new();
        rmp::encode::write_map_len(&mut file, entries.len().try_into().unwrap()).unwrap();
        for (key, value) in entries {
            file.extend([*key, *value].concat());
        }
        file
    }

    /// The file of a job that runs `function`, which is already encoded.
    pub fn job_file(function: &[u8], pid: u32) -> Vec<u8> {
        map(&[(b"\xa3fun", function), (b"\xa3pid", &encode(&pid))])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::samples::{encode, job_file, map};
    use super::*;

    const FUN: (&[u8], &[u8]) = (b"\xa3fun", b"\xabstate.apply");
    const PID: (&[u8], &[u8]) = (b"\xa3pid", b"\x07");
    const ARG: &[u8] = b"\xa3arg";

    /// Encoded values of each msgpack type.
    const ODD_VALUES: [(&str, &[u8]); 16] = [
        ("str that is not UTF-8", b"\xa4caf\xe9"),
        ("str8 that is not UTF-8", b"\xd9\x02\xff\xfe"),
        ("bin", b"\xc4\x03\x00\xc1\xff"),
        ("fixext", b"\xd4\x4f\xff"),
        ("empty ext", b"\xc7\x00\x4e"),
        (
            "Salt's datetime ext",
            b"\xc7\x18\x4e20260101T00:00:00.000000",
        ),
        ("timestamp ext", b"\xd6\xff\x00\x00\x00\x01"),
        ("nil", b"\xc0"),
        ("bool", b"\xc3"),
        ("zero", b"\x00"),
        ("negative", b"\xff"),
        ("largest integer", b"\xcf\xff\xff\xff\xff\xff\xff\xff\xff"),
        ("float32", b"\xca\x7f\xc0\x00\x00"),
        ("float64", b"\xcb\x3f\xf0\x00\x00\x00\x00\x00\x00"),
        ("array", b"\x93\xa1\xff\xd4\x01\x00\x90"),
        ("map with odd keys", b"\x82\x91\x01\xa1\xff\xc0\x80"),
    ];

    /// A state run with one more entry, which comes first so that it must be skipped correctly.
    fn state_run_with(key: &[u8], value: &[u8]) -> Vec<u8> {
        map(&[(key, value), FUN, PID])
    }

    fn nested(opening: &[u8], depth: usize) -> Vec<u8> {
        [&opening.repeat(depth)[..], b"\xa1\xff"].concat()
    }

    #[test]
    fn a_state_run_is_known_by_any_of_its_functions() {
        let pid = |function: &[u8]| state_run_pid(&job_file(function, 7));
        assert_eq!(pid(&encode("state.apply")), Some(7));
        assert_eq!(pid(&encode(&["test.ping", "state.sls"])), Some(7));
        assert_eq!(pid(&encode("cmd.run")), None);
        assert_eq!(pid(b"\xc4\x09state.sls"), Some(7));
        assert_eq!(pid(b"\xa7state.\xff"), Some(7));
    }

    #[test]
    fn a_value_of_any_type_is_skipped_wherever_it_stands() {
        for (name, value) in ODD_VALUES {
            let functions = [b"\x92", value, FUN.1].concat();
            for file in [
                state_run_with(ARG, value),
                state_run_with(value, b"\xc0"),
                map(&[FUN, PID, (ARG, value)]),
                job_file(&functions, 7),
            ] {
                assert_eq!(state_run_pid(&file), Some(7), "{name}");
            }
            assert_eq!(state_run_pid(&job_file(value, 7)), None, "{name}");
        }
    }

    #[test]
    fn only_the_first_top_level_fun_and_pid_count() {
        let other = job_file(&encode("cmd.run"), 8);
        assert_eq!(state_run_pid(&state_run_with(ARG, &other)), Some(7));
        let repeated = map(&[FUN, PID, (FUN.0, b"\xc0"), (PID.0, b"\x08")]);
        assert_eq!(state_run_pid(&repeated), Some(7));
        let in_arguments = map(&[(ARG, &map(&[FUN, PID])), PID]);
        assert_eq!(state_run_pid(&in_arguments), None);
        assert_eq!(state_run_pid(&encode(&("state.apply", 7))), None);
    }

    #[test]
    fn the_pid_is_any_integer_that_is_not_negative() {
        let pid = |value: &[u8]| state_run_pid(&map(&[FUN, (PID.0, value)]));
        assert_eq!(pid(b"\xce\x00\x40\x00\x00"), Some(1 << 22));
        assert_eq!(pid(b"\xd1\x01\x00"), Some(256));
        assert_eq!(pid(b"\xff"), None);
        assert_eq!(pid(b"\xa17"), None);
        assert_eq!(state_run_pid(&map(&[FUN])), None);
    }

    #[test]
    fn nested_arguments_are_skipped_up_to_a_depth_that_the_stack_can_hold() {
        for opening in [&b"\x91"[..], b"\x81\xa1k"] {
            for (depth, expected) in [(MAX_DEPTH - 2, Some(7)), (1_000_000, None)] {
                let value = nested(opening, depth);
                assert_eq!(state_run_pid(&state_run_with(ARG, &value)), expected);
                assert_eq!(state_run_pid(&state_run_with(&value, b"\xc0")), expected);
            }
        }
    }

    #[test]
    fn huge_arguments_are_skipped() {
        let length = 1_u32 << 20;
        let body = vec![0xff; 1 << 20];
        // The headers of str32, bin32, array32 and ext32. The last has a type byte too.
        for (marker, ext_type) in [(0xdb, ""), (0xc6, ""), (0xdd, ""), (0xc9, "N")] {
            let value = [
                &[marker][..],
                &length.to_be_bytes(),
                ext_type.as_bytes(),
                &body,
            ];
            assert_eq!(
                state_run_pid(&state_run_with(ARG, &value.concat())),
                Some(7)
            );
        }
    }

    #[test]
    fn a_truncated_file_is_not_a_state_run() {
        let with_arguments = ODD_VALUES.map(|(_, value)| map(&[FUN, PID, (ARG, value)]));
        for file in with_arguments.iter().chain([&map(&[FUN, PID])]) {
            for length in 0..file.len() {
                assert_eq!(state_run_pid(&file[..length]), None);
            }
        }
        // Each header promises 4 billion bytes or items.
        for marker in [0xdb, 0xc6, 0xc9, 0xdd, 0xdf] {
            let header = [marker, 0xff, 0xff, 0xff, 0xff];
            assert_eq!(state_run_pid(&map(&[FUN, PID, (ARG, &header)])), None);
            assert_eq!(state_run_pid(&map(&[PID, (FUN.0, &header)])), None);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn arbitrary_bytes_as_arguments_never_change_the_pid(
            bytes in prop::collection::vec(any::<u8>(), 0..40),
        ) {
            let pid = state_run_pid(&map(&[FUN, PID, (ARG, &bytes)]));
            prop_assert!(matches!(pid, None | Some(7)));
        }
    }
}
