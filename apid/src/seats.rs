//! A connection limit that cannot be used to keep anyone out: a newcomer always gets a seat, and when none is
//! free, whoever holds the most loses their oldest.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Mutex, PoisonError};

use tokio::sync::oneshot;

/// Resolves when the seat is taken away. Dropping it frees the seat.
pub type Seat = oneshot::Receiver<()>;

pub struct Seats<Holder> {
    limit: usize,
    /// Oldest first.
    taken: Mutex<Vec<(Holder, oneshot::Sender<()>)>>,
}

impl<Holder: Eq + Hash> Seats<Holder> {
    pub fn new(limit: usize) -> Self {
        Seats { limit, taken: Mutex::default() }
    }

    pub fn take(&self, holder: Holder) -> Seat {
        let (sender, seat) = oneshot::channel();
        let mut taken = self.taken.lock().unwrap_or_else(PoisonError::into_inner);
        taken.retain(|(_, sender)| !sender.is_closed());
        taken.push((holder, sender));
        if taken.len() > self.limit {
            let mut counts = HashMap::new();
            for (holder, _) in taken.iter() {
                *counts.entry(holder).or_insert(0) += 1;
            }
            let most = counts.values().max();
            if let Some(oldest) = taken.iter().position(|(holder, _)| counts.get(holder) == most) {
                taken.remove(oldest);
            }
        }
        seat
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_held(seat: &mut Seat) -> bool {
        seat.try_recv() == Err(oneshot::error::TryRecvError::Empty)
    }

    #[test]
    fn a_flood_pushes_out_only_its_own_oldest() {
        let seats = Seats::new(3);
        let mut owner = seats.take("owner");
        let mut flood: Vec<_> = (0..5).map(|_| seats.take("flood")).collect();
        assert!(is_held(&mut owner));
        assert_eq!(Vec::from_iter(flood.iter_mut().map(is_held)), [false, false, false, true, true]);
    }

    #[test]
    fn a_dropped_seat_is_free_again() {
        let seats = Seats::new(2);
        let mut first = seats.take(0);
        drop(seats.take(0));
        let _third = seats.take(0);
        assert!(is_held(&mut first));
    }
}
