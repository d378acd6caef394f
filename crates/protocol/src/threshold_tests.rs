//! Tests of the size limits of ids, lists and chunks, on both sides of each limit.

use crate::alert::AlertFilter;
use crate::config::hours::Hours;
use crate::ids::{JobId, RandomId, hosts};
use crate::job::resources::Array;
use crate::reservation::{Cadence, Repeat};
use crate::telemetry::metric::CORE_USED;
use crate::telemetry::sample::{Decoder, Encoder, Sample};

#[test]
fn an_array_and_a_host_list_may_have_100_000_members() {
    let is_array = |text: &str| text.parse::<Array>().is_ok();
    assert_eq!(["1-100000", "0-100000"].map(is_array), [true, false]);
    assert_eq!(["999999", "1000000"].map(is_array), [true, false]);
    let is_list = |text| hosts::expand_in_order(text).is_ok();
    assert_eq!(["n[1-100000]", "n[0-100000]"].map(is_list), [true, false]);
}

#[test]
fn the_last_task_of_an_array_round_trips_as_text_and_as_a_number() {
    let array = JobId::new(u32::MAX.into());
    let last = array.task(999_999);
    assert!(array < last && last < JobId::new(array.number() + 1));
    for id in [last, JobId::new(999_999_999_999), JobId::new(0).task(0)] {
        for text in [id.to_string(), id.to_numeric().to_string()] {
            assert_eq!(text.parse::<JobId>().unwrap(), id);
        }
    }
    assert!("1_1000000".parse::<JobId>().is_err());
}

#[test]
fn weekly_hours_may_have_32_windows() {
    let is_accepted = |periods| "mon 1-2;".repeat(periods).parse::<Hours>().is_ok();
    assert_eq!([32, 33].map(is_accepted), [true, false]);
}

/// Whether the last sample starts a new chunk. Each sample is given as a second and a number of
/// series.
fn last_begins_a_chunk(samples: impl IntoIterator<Item = (i64, u32)>) -> bool {
    let mut encoder = Encoder::new(RandomId(1));
    let mut decoder = Decoder::default();
    let mut index = 0;
    for (second, series) in samples {
        let values = (0..series).map(|cpu| (CORE_USED.labelled("cpu", cpu), second)).collect();
        let frame = encoder.encode(Sample { second, clock_ms: 0, values });
        let row = decoder.decode(&frame).unwrap();
        let known = Vec::from_iter(row.values.iter().copied().flatten());
        assert_eq!(known, vec![second; series as usize]);
        index = frame.index;
    }
    index == 0
}

#[test]
fn a_chunk_ends_at_300_frames_at_a_step_of_over_a_minute_or_when_most_series_have_ended() {
    let after_frames = |count| last_begins_a_chunk((0..=count).map(|n| (100 + n, 1)));
    assert_eq!([299, 300].map(after_frames), [false, true]);
    let after_step = |step: i64| last_begins_a_chunk([(100, 1), (100 + step, 1)]);
    assert_eq!([-1, 0, 60, 61].map(after_step), [true, false, false, true]);
    let after_shrinking = |(from, to)| last_begins_a_chunk([(100, from), (101, to)]);
    let series = [(1000, 1), (1001, 1), (2000, 1000), (2001, 1000)];
    assert_eq!(series.map(after_shrinking), [false, true, false, true]);
}

#[test]
fn a_page_has_up_to_100_000_past_alerts_and_any_number_of_firing_ones() {
    let page =
        |all, last| AlertFilter { all, last: Some(last), ..AlertFilter::default() }.page_size();
    assert_eq!([99_999, 100_000, 100_001].map(|last| page(true, last)), [99_999, 100_000, 100_000]);
    assert_eq!(page(false, 100_001), 100_001);
}

#[test]
fn a_reservation_may_repeat_400_times() {
    let first = (jiff::Timestamp::UNIX_EPOCH, jiff::Timestamp::from_second(60).unwrap());
    let periods = |times| {
        let repeat = Repeat {
            every: Cadence::Daily,
            times: Some(times),
            until: None,
            zone: Some("UTC".into()),
        };
        repeat.periods(first).map(|periods| periods.len()).ok()
    };
    assert_eq!([400, 401].map(periods), [Some(400), None]);
}
