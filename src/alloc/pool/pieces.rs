//! The pieces that chunks are cut into, and the index of the free ones. It calls no driver.

use std::collections::BTreeMap;
use std::ops::Range;

use slab::Slab;

use crate::order::fence::Epoch;

pub type PieceId = usize;
pub type ChunkId = usize;
/// A request is served from the chunks of one group.
pub type Group = u32;
/// The driver's id of a stream.
pub type LaneId = u64;

/// The free of a piece, whose earlier work may still be running.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pending {
    pub lane: LaneId,
    pub epoch: Epoch,
}

#[derive(Debug, Clone)]
pub struct Piece {
    pub range: Range<usize>,
    pub chunk: ChunkId,
    group: Group,
    before: Option<PieceId>,
    after: Option<PieceId>,
    is_free: bool,
    /// With `None` the piece is clean, and any stream may use it. A taken piece keeps what it had.
    pub pending: Option<Pending>,
}

/// The lane, the group, the size and the address. So a search finds the best fit, and the lowest.
type Key = (LaneId, Group, usize, usize);
const CLEAN: LaneId = LaneId::MAX;
/// A search looks at this many pieces, or runs of adjacent ones, that are large enough.
const SEARCH_DEPTH: usize = 8;

impl Piece {
    fn lane(&self) -> LaneId {
        self.pending.map_or(CLEAN, |pending| pending.lane)
    }

    fn key(&self) -> Key {
        (self.lane(), self.group, self.range.len(), self.range.start)
    }
}

/// No two clean pieces touch. A chunk's first piece keeps its id.
pub struct Pieces {
    all: Slab<Piece>,
    free: BTreeMap<Key, PieceId>,
}

impl std::ops::Index<PieceId> for Pieces {
    type Output = Piece;

    fn index(&self, id: PieceId) -> &Piece {
        &self.all[id]
    }
}

impl Pieces {
    pub const fn new() -> Pieces {
        Pieces {
            all: Slab::new(),
            free: BTreeMap::new(),
        }
    }

    /// Gives the chunk's one piece, which is clean.
    pub fn add_chunk(&mut self, chunk: ChunkId, group: Group, range: Range<usize>) -> PieceId {
        let id = self.all.insert(Piece {
            range,
            chunk,
            group,
            before: None,
            after: None,
            is_free: true,
            pending: None,
        });
        self.free.insert(self.all[id].key(), id);
        id
    }

    /// Whether the chunk that starts with `first` is one clean piece.
    pub fn is_idle(&self, first: PieceId) -> bool {
        let piece = &self.all[first];
        piece.is_free && piece.pending.is_none() && piece.after.is_none()
    }

    pub fn is_taken(&self, id: PieceId, range: &Range<usize>) -> bool {
        let piece = self.all.get(id);
        piece.is_some_and(|piece| !piece.is_free && piece.range == *range)
    }

    /// Gives the taken piece that holds `address`, in the chunk that starts with `first`.
    pub fn taken_around(&self, first: PieceId, address: usize) -> Option<Range<usize>> {
        let ids = std::iter::successors(Some(first), |&id| self.all[id].after);
        let piece = ids
            .map(|id| &self.all[id])
            .find(|it| it.range.contains(&address))?;
        (!piece.is_free).then(|| piece.range.clone())
    }

    pub fn group_of(&self, id: PieceId) -> Group {
        self.all[id].group
    }

    /// Gives the start of each piece that was taken.
    pub fn remove_chunk(&mut self, first: PieceId) -> Vec<usize> {
        let (mut next, mut taken) = (Some(first), Vec::new());
        while let Some(piece) = next.map(|id| self.all.remove(id)) {
            match piece.is_free {
                true => _ = self.free.remove(&piece.key()),
                false => taken.push(piece.range.start),
            }
            next = piece.after;
        }
        taken
    }

    fn list(
        &self,
        lane: LaneId,
        group: Group,
        least: usize,
    ) -> impl DoubleEndedIterator<Item = (usize, PieceId)> {
        let keys = (lane, group, least, 0)..=(lane, group, usize::MAX, 0);
        self.free.range(keys).map(|(key, &id)| (key.2, id))
    }

    /// Takes the best fit among the clean pieces and those that `lane` has freed.
    #[inline]
    pub fn take(
        &mut self,
        lane: LaneId,
        group: Group,
        size: usize,
        is_allowed: impl Fn(ChunkId) -> bool,
    ) -> Option<PieceId> {
        let fit = |lane| {
            let larger = self.free.range((lane, group, size, 0)..).take(SEARCH_DEPTH);
            let mut listed = larger.take_while(|(key, _)| (key.0, key.1) == (lane, group));
            let (key, &id) = listed.find(|&(_, &id)| is_allowed(self.all[id].chunk))?;
            Some((key.2, id))
        };
        let (_, id) = match fit(lane) {
            Some(own) if own.0 == size => own,
            Some(own) => fit(CLEAN).filter(|clean| clean.0 < own.0).unwrap_or(own),
            None => fit(CLEAN)?,
        };
        self.take_front(id, size);
        Some(id)
    }

    /// The rest of the free piece stays as it was.
    #[inline]
    pub fn take_front(&mut self, id: PieceId, size: usize) {
        let piece = &mut self.all[id];
        self.free.remove(&piece.key());
        let mut rest = piece.clone();
        (piece.is_free, piece.range.end) = (false, piece.range.start + size);
        (rest.before, rest.range.start) = (Some(id), piece.range.end);
        if !rest.range.is_empty() {
            let (key, after) = (rest.key(), rest.after);
            let rest = self.all.insert(rest);
            self.all[id].after = Some(rest);
            if let Some(after) = after {
                self.all[after].before = Some(rest);
            }
            self.free.insert(key, rest);
        }
    }

    /// Frees a taken piece. It joins the neighbours that are as clean, or that its lane has freed
    /// from `joins_since` on: older ones would otherwise never get to be clean.
    #[inline]
    pub fn give(&mut self, mut id: PieceId, pending: Option<Pending>, joins_since: Epoch) {
        let joins = |all: &Slab<Piece>, other: &PieceId| {
            let other = &all[*other];
            other.is_free
                && match (other.pending, pending) {
                    (Some(theirs), Some(ours)) => {
                        theirs.lane == ours.lane && theirs.epoch >= joins_since
                    }
                    (theirs, ours) => theirs == ours,
                }
        };
        if let Some(after) = self.all[id].after.filter(|it| joins(&self.all, it)) {
            self.free.remove(&self.all[after].key());
            self.extend(id, after);
        }
        if let Some(before) = self.all[id].before.filter(|it| joins(&self.all, it)) {
            self.free.remove(&self.all[before].key());
            self.extend(before, id);
            id = before;
        }
        let piece = &mut self.all[id];
        (piece.is_free, piece.pending) = (true, pending);
        self.free.insert(piece.key(), id);
    }

    /// Neither piece is in the index.
    #[inline]
    fn extend(&mut self, id: PieceId, next: PieceId) {
        let Piece { range, after, .. } = self.all.remove(next);
        let piece = &mut self.all[id];
        (piece.range.end, piece.after) = (range.end, after);
        if let Some(after) = after {
            self.all[after].before = Some(id);
        }
    }

    /// Gives what `lane` freed before `epoch` to another lane, or makes it clean. Says whether
    /// there was any.
    pub fn pass_on(&mut self, lane: LaneId, epoch: Epoch, to: Option<Pending>) -> bool {
        let listed = self.free.range((lane, 0, 0, 0)..(lane + 1, 0, 0, 0));
        let is_older = |id: &PieceId| self.all[*id].pending.is_some_and(|it| it.epoch < epoch);
        let older: Vec<PieceId> = listed.map(|(_, &id)| id).filter(is_older).collect();
        for &id in &older {
            self.free.remove(&self.all[id].key());
            self.give(id, to, to.map_or(epoch, |to| to.epoch));
        }
        !older.is_empty()
    }

    /// Finds adjacent free pieces that together hold `size`. Each is clean, or `is_usable` and of
    /// one of `lanes`.
    pub fn find_run(
        &self,
        lanes: &[LaneId],
        group: Group,
        size: usize,
        is_usable: impl Fn(Pending) -> bool,
        is_allowed: impl Fn(ChunkId) -> bool,
    ) -> Option<Vec<PieceId>> {
        let fits_in = |id: &PieceId| {
            let piece = &self.all[*id];
            piece.is_free && piece.pending.is_none_or(&is_usable)
        };
        let left = |id: PieceId| self.all[id].before.filter(fits_in);
        let run = |id| std::iter::successors(Some(id), |&id| self.all[id].after.filter(fits_in));
        // Only its first pending piece stands for a run, so that each is walked once.
        let start_of_run = |id| match left(id) {
            None => Some(id),
            Some(other) => {
                (self.all[other].pending.is_none() && left(other).is_none()).then_some(other)
            }
        };
        let length = |start| run(start).map(|id| self.all[id].range.len()).sum::<usize>();
        let pending = lanes
            .iter()
            .flat_map(|&lane| self.list(lane, group, 0).rev());
        let starts = pending
            .map(|(_, id)| id)
            .filter(fits_in)
            .filter_map(start_of_run);
        let fitting = starts
            .map(|start| (length(start), start))
            .filter(|&(length, start)| length >= size && is_allowed(self.all[start].chunk));
        let (_, start) = fitting.take(SEARCH_DEPTH).min()?;
        let end = self.all[start].range.start + size;
        Some(
            run(start)
                .take_while(|&id| self.all[id].range.start < end)
                .collect(),
        )
    }

    /// Takes `size` bytes from the start of a run that [`Self::find_run`] has just given.
    pub fn take_run(&mut self, run: &[PieceId], size: usize, pending: Pending) -> PieceId {
        let (first, end) = (run[0], self.all[run[0]].range.start + size);
        for &id in run {
            let range = &self.all[id].range;
            self.take_front(id, range.end.min(end) - range.start);
            if id != first {
                self.extend(first, id);
            }
        }
        self.all[first].pending = Some(pending);
        first
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::order::fence;

    const CHUNK: usize = 40;
    const LANES: LaneId = 3;

    #[derive(Debug, Clone, Copy, PartialEq)]
    enum Byte {
        Clean,
        Taken,
        Freed(Pending),
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// A model follows each byte. Sealing at every question means that none waits for too long.
        #[test]
        fn a_lane_gets_exactly_the_bytes_that_are_safe_for_it(
            steps in prop::collection::vec((0..8u8, 0..LANES, 1..20usize), 0..200),
        ) {
            let (mut pieces, mut bytes) = (Pieces::new(), [Byte::Clean; 2 * CHUNK]);
            let firsts = [0, 1].map(|at| pieces.add_chunk(at, 0, at * CHUNK..(at + 1) * CHUNK));
            let (mut live, mut sealed) = (Vec::new(), [fence::tick(); LANES as usize]);
            for (step, lane, size) in steps {
                let (now, seal) = (Pending { lane, epoch: fence::now() }, sealed[lane as usize]);
                let is_safe = |byte: &Byte| match *byte {
                    Byte::Freed(pending) => pending.lane == lane,
                    other => other == Byte::Clean,
                };
                match step {
                    0..3 => {
                        let taken = pieces.take(lane, 0, size, |_| true).or_else(|| {
                            let run = pieces.find_run(&[lane], 0, size, |it| it.lane == lane, |_| true)?;
                            Some(pieces.take_run(&run, size, now))
                        });
                        let mut places = bytes.chunks(CHUNK).flat_map(|chunk| chunk.windows(size));
                        prop_assert_eq!(taken.is_some(), places.any(|it| it.iter().all(is_safe)));
                        if let Some(id) = taken {
                            let place = &mut bytes[pieces[id].range.clone()];
                            prop_assert!(place.len() == size && place.iter().all(is_safe));
                            place.fill(Byte::Taken);
                            live.push(id);
                        }
                    }
                    3..6 if !live.is_empty() => {
                        let id = live.swap_remove(size % live.len());
                        bytes[pieces[id].range.clone()].fill(Byte::Freed(now));
                        pieces.give(id, Some(now), seal);
                    }
                    6 => sealed[lane as usize] = fence::tick(),
                    _ => {
                        pieces.pass_on(lane, seal, None);
                        for byte in &mut bytes {
                            if matches!(*byte, Byte::Freed(it) if it.lane == lane && it.epoch < seal) {
                                *byte = Byte::Clean;
                            }
                        }
                    }
                }
            }
            live.into_iter().for_each(|id| pieces.give(id, None, sealed[0]));
            (0..LANES).for_each(|lane| _ = pieces.pass_on(lane, fence::tick(), None));
            prop_assert!(firsts.iter().all(|&first| pieces.is_idle(first)));
        }
    }
}
