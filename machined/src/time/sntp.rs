//! SNTP packets (RFC 4330). Times are nanoseconds since 1970.

use super::SECOND;
use super::floor::EARLIEST;

pub const PACKET_BYTES: usize = 48;
const VERSION: u8 = 4;
const CLIENT: u8 = 3;
const SERVER: u8 = 4;
/// From 1900, where NTP counts from, to 1970.
const UNIX_EPOCH_SECONDS: i64 = 2_208_988_800;
/// Of a server from its own source.
const LARGEST_ERROR: i64 = 5 * SECOND;

/// Stands in for our time, which the server only echoes. A forger has to guess it.
pub type Nonce = [u8; 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    /// What to add to our clock.
    pub offset: i64,
    /// The round trip. The offset is right to within half of it.
    pub delay: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it asks for fewer requests")]
    SlowDown,
    #[error("it denies access")]
    Denied,
    #[error("it is not synchronised itself")]
    Unsynchronised,
    #[error("its reply holds impossible times")]
    Impossible,
}

pub fn request(nonce: Nonce) -> [u8; PACKET_BYTES] {
    let mut packet = [0; PACKET_BYTES];
    packet[0] = VERSION << 3 | CLIENT;
    packet[40..].copy_from_slice(&nonce);
    packet
}

/// The seconds wrap in 2036, so they are read as the 68 years from [`EARLIEST`].
fn timestamp(seconds: u32, fraction: u32) -> Option<i64> {
    let since_earliest = (i64::from(seconds) - UNIX_EPOCH_SECONDS - EARLIEST / SECOND).rem_euclid(1 << 32);
    let is_set = (seconds, fraction) != (0, 0);
    (is_set && since_earliest < 1 << 31)
        .then(|| EARLIEST + since_earliest * SECOND + ((i64::from(fraction) * SECOND) >> 32))
}

/// `None` for a packet that is no reply to this request, which left at `sent` and was answered `round_trip` later.
pub fn reply(packet: &[u8], nonce: Nonce, sent: i64, round_trip: i64) -> Option<Result<Sample, Refusal>> {
    let packet = packet.first_chunk::<PACKET_BYTES>()?;
    let (leap, version, mode, stratum) = (packet[0] >> 6, packet[0] >> 3 & 7, packet[0] & 7, packet[1]);
    if mode != SERVER || !(3..=VERSION).contains(&version) || packet[24..32] != nonce {
        return None;
    }
    let word = |index: usize| u32::from_be_bytes(packet.as_chunks().0[index]);
    let error = ((i64::from(word(1)) / 2 + i64::from(word(2))) * SECOND) >> 16;
    let times = timestamp(word(8), word(9)).zip(timestamp(word(10), word(11)));
    Some(match (stratum, &packet[12..16], times) {
        (0, b"RATE", _) => Err(Refusal::SlowDown),
        (0, b"DENY" | b"RSTR", _) => Err(Refusal::Denied),
        _ if leap == 3 || !(1..=15).contains(&stratum) || error > LARGEST_ERROR => Err(Refusal::Unsynchronised),
        // A coarse clock can show more time at the server than the round trip took.
        (.., Some((received, answered))) if (0..=round_trip + SECOND / 50).contains(&(answered - received)) => {
            let offset = received.midpoint(answered) - (sent + round_trip / 2);
            Ok(Sample { offset, delay: (round_trip - (answered - received)).max(0) })
        }
        _ => Err(Refusal::Impossible),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::udp::tests::damaged;

    const NONCE: Nonce = *b"12345678";
    const YEAR_2030: i64 = 1_893_456_000;

    /// From a server that took half a second.
    fn answer(unix_seconds: i64) -> Vec<u8> {
        let seconds = &(unix_seconds + UNIX_EPOCH_SECONDS).to_be_bytes()[4..];
        [&[0x24, 2][..], &[0; 22], &NONCE, seconds, &[0; 4], seconds, &[0x80, 0, 0, 0]].concat()
    }

    #[test]
    fn the_offset_is_right_from_a_dead_clock_and_past_2036() {
        for (ours, theirs) in [(YEAR_2030, YEAR_2030), (0, YEAR_2030), (4_102_444_800, YEAR_2030), (0, 2_200_000_000)] {
            let expected = Sample { offset: (theirs - ours) * SECOND - SECOND / 4, delay: SECOND / 2 };
            assert_eq!(reply(&answer(theirs), NONCE, ours * SECOND, SECOND), Some(Ok(expected)));
        }
    }

    #[test]
    fn forged_refusing_and_impossible_replies_give_no_time() {
        let changed = |changes: &[(usize, &[u8])]| {
            let mut packet = answer(YEAR_2030);
            changes.iter().for_each(|(at, bytes)| packet[*at..at + bytes.len()].copy_from_slice(bytes));
            reply(&packet, NONCE, 0, SECOND).map(Result::unwrap_err)
        };
        assert_eq!([changed(&[(24, b"x")]), changed(&[(0, &[0x23])]), changed(&[(0, &[0x0c])])], [None; 3]);
        assert_eq!(changed(&[(0, &[0xe4, 0]), (12, b"RATE")]), Some(Refusal::SlowDown));
        assert_eq!(changed(&[(1, &[0]), (12, b"RSTR")]), Some(Refusal::Denied));
        assert_eq!(changed(&[(1, &[0]), (12, b"DENY"), (24, b"x")]), None);
        for change in [(0, &[0xe4][..]), (1, &[0]), (1, &[16]), (8, &[0, 6])] {
            assert_eq!(changed(&[change]), Some(Refusal::Unsynchronised));
        }
        for change in [(32, &[0; 16][..]), (36, &[0xff]), (41, &[0xff])] {
            assert_eq!(changed(&[change]), Some(Refusal::Impossible));
        }
        assert_eq!(reply(&answer(1), NONCE, 0, SECOND), Some(Err(Refusal::Impossible)));
    }

    #[test]
    fn damaged_replies_never_panic_and_never_give_a_time_before_the_earliest() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..100_000 {
            let (packet, sent) = (damaged(&answer(YEAR_2030), &mut random), random.i64(0..8_000_000_000 * SECOND));
            if let Some(Ok(sample)) = reply(&packet, NONCE, sent, SECOND) {
                assert!(packet[24..32] == NONCE && sample.delay >= 0 && sent + sample.offset + SECOND >= EARLIEST);
                taken += 1;
            }
        }
        assert!(taken > 1000);
    }
}
