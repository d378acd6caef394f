//! Shares a process's traffic in one direction among its files.
//!
//! A file whose position advanced gets exactly those bytes. What remains went to `pread` and
//! `pwrite`, to files that were open only briefly, or to pipes and sockets. Files get the remainder
//! only as far as it cannot have gone elsewhere.

use super::counters::Traffic;

/// What is known of one file's use, in one direction and interval.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Evidence {
    /// How far the file's position advanced, in bytes.
    pub(super) advance: u64,
    /// Whether other processes may move the same position, as they do that of the job's log.
    pub(super) is_shared: bool,
    /// The size of one operation, if known.
    pub(super) call_bytes: Option<u64>,
    /// How strong the evidence is that the file had I/O which did not move its position, as with
    /// `pread`. Such I/O is divided among the files in proportion to their weights.
    pub(super) weight: f64,
    /// The most I/O beyond `advance` that is plausible. This limit applies only if the process may
    /// also have used pipes or sockets.
    pub(super) plausible_bytes: u64,
    /// The most I/O beyond `advance` that is possible, if that is known.
    pub(super) possible_bytes: Option<u64>,
    /// Whether the file was open, with a position that stayed still.
    pub(super) is_still: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Share {
    pub(super) bytes: u64,
    pub(super) calls: f64,
    pub(super) is_estimate: bool,
}

/// What is known of the traffic that did not go to files.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct OtherTraffic {
    pub(super) is_possible: bool,
    /// The bytes of the threads that were seen in calls on pipes and sockets.
    pub(super) seen_bytes: u64,
}

/// The size that is assumed for a read or write when nothing shows its real size. This is the size
/// of a stdio buffer.
pub(super) const TYPICAL_CALL_BYTES: u64 = 8192;
/// The least unexplained traffic that is charged to open files which show no sign of use. Smaller
/// amounts are ignored, because every program reads a little from libraries and settings, and
/// closes them before they can be seen.
const MIN_UNSEEN_BYTES: u64 = 64 << 10;

/// Returns a share for each of `files`.
pub(super) fn share_out(total: Traffic, other: OtherTraffic, files: &[Evidence]) -> Vec<Share> {
    let mut files = files.to_vec();
    let mut shares = vec![Share::default(); files.len()];
    let left = charge_advances(total, &mut files, &mut shares);
    // Ignore a remainder of up to 2%. Positions and counters are read at slightly different
    // moments, so they never quite agree.
    if left > total.bytes / 50 {
        charge_remainder(total, left, other, &mut files, &mut shares);
    }
    for (file, share) in files.iter().zip(&mut shares).filter(|(_, share)| share.bytes > 0) {
        let fraction = (share.bytes as f64 / total.bytes.max(1) as f64).min(1.0);
        share.calls = match file.call_bytes {
            Some(size) if fraction < 0.999 => {
                (share.bytes as f64 / size.max(1) as f64).min(total.calls as f64)
            }
            _ => total.calls as f64 * fraction,
        }
        .max(1.0);
    }
    shares
}

/// Charges each file with the distance that its position advanced. Returns the bytes that are left
/// unexplained.
fn charge_advances(total: Traffic, files: &mut [Evidence], shares: &mut [Share]) -> u64 {
    let mut left = total.bytes;
    for is_shared in [false, true] {
        let all = files.iter_mut().zip(shares.iter_mut());
        for (file, share) in all.filter(|(it, _)| it.is_shared == is_shared && it.advance > 0) {
            if is_shared {
                share.bytes = file.advance.min(left);
                share.is_estimate = share.bytes < file.advance;
            } else if file.advance <= left + total.bytes / 4 {
                share.bytes = file.advance;
            } else {
                // The process moved fewer bytes than that, so this was a seek.
                file.weight += 1.0;
                file.plausible_bytes =
                    total.calls.saturating_mul(file.call_bytes.unwrap_or(TYPICAL_CALL_BYTES));
            }
            left = left.saturating_sub(share.bytes);
        }
    }
    left
}

fn charge_remainder(
    total: Traffic,
    left: u64,
    other: OtherTraffic,
    files: &mut [Evidence],
    shares: &mut [Share],
) {
    let unexplained_storage = total.storage_bytes.saturating_sub(total.bytes - left).min(left);
    let remainder = left.saturating_sub(other.seen_bytes);
    if files.iter().all(|file| file.weight == 0.0) && remainder >= MIN_UNSEEN_BYTES {
        files.iter_mut().filter(|file| file.is_still).for_each(|file| file.weight = 1.0);
    }
    let all_weights: f64 = files.iter().map(|file| file.weight).sum();
    for (file, share) in files.iter().zip(shares).filter(|(file, _)| file.weight > 0.0) {
        let part_of = |bytes: u64| (bytes as f64 * file.weight / all_weights) as u64;
        let mut bytes = part_of(remainder);
        if other.is_possible {
            bytes = bytes.min(file.plausible_bytes.max(part_of(unexplained_storage)));
        }
        bytes = bytes.min(file.possible_bytes.unwrap_or(bytes));
        share.bytes += bytes;
        share.is_estimate |= bytes > 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn bytes(total: u64, storage_bytes: u64, has_pipe: bool, files: &[Evidence]) -> Vec<u64> {
        let other = OtherTraffic { is_possible: has_pipe, seen_bytes: 0 };
        let shares = share_out(Traffic { bytes: total, calls: 10, storage_bytes }, other, files);
        shares.iter().map(|share| share.bytes).collect()
    }

    #[test]
    fn a_still_file_gets_only_what_no_pipe_can_explain() {
        let still = [Evidence { is_still: true, ..Evidence::default() }];
        assert_eq!(bytes(MIB, 0, false, &still), [MIB]);
        assert_eq!(bytes(MIB, 0, true, &still), [0]);
        assert_eq!(bytes(MIB, 4096, true, &still), [4096]);
    }

    #[test]
    fn a_still_file_is_charged_from_64_kib() {
        let still = [Evidence { is_still: true, ..Evidence::default() }];
        assert_eq!([65_535, 65_536].map(|total| bytes(total, 0, false, &still)[0]), [0, 65_536]);
    }

    #[test]
    fn seeks_and_other_processes_writes_are_not_counted() {
        let moved = |advance, is_shared| Evidence { advance, is_shared, ..Evidence::default() };
        assert_eq!(bytes(MIB, 0, false, &[moved(1 << 40, false)]), [MIB]);
        let log_and_own = [moved(9 * MIB, true), moved(MIB, false)];
        assert_eq!(bytes(MIB + 10, 0, false, &log_and_own), [10, MIB]);
    }

    #[test]
    fn many_small_calls_elsewhere_do_not_shrink_a_file_s_operations() {
        let total = Traffic { bytes: 101 * MIB, calls: 100_000, storage_bytes: 0 };
        let file = Evidence { advance: 100 * MIB, call_bytes: Some(MIB), ..Evidence::default() };
        assert_eq!(share_out(total, OtherTraffic::default(), &[file])[0].calls, 100.0);
    }
}
