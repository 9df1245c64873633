//! What each site holds on each device: now, at the device's peak, and whether it keeps growing.
//!
//! Each block counts in two accounts, that of its stack and that of its site. A leak at one stack thus
//! shows even if the site's other stacks come and go.

use std::cmp::Reverse;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::growth::{Highs, Moment, Progress, Trend};
use super::site::Site;
use super::stacks::{CallStack, NO_STACK, SiteIndex, Stacks};

/// Beyond this many accounts, a new stack counts only in its site's account, and a new site as having
/// no stack.
const MAX_STACK_ACCOUNTS: usize = 1 << 17;
/// Of one trace's sites, this many keep a stack to show.
const SHOWN_STACKS: usize = 200;
/// A rising number of blocks counts as growth from this many.
const MIN_RISING_BLOCKS: u64 = 16;

/// The number of new peaks that a place has reached. An account that finds this changed knows that its
/// own bytes are those of the latest peak, so a new peak need not visit every account.
pub type PeakCount = u64;

/// The sorts of memory that have tables of their own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Memory {
    /// The program's buffers on a device.
    Buffers,
    /// Pinned and registered host memory.
    Pinned,
    /// What the driver takes on a device for contexts, modules and kernels' stacks.
    Driver,
}

/// One sort of memory on one device. Each place has a level and a peak of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub memory: Memory,
    pub device: i32,
}

impl Place {
    /// The one place of all pinned host memory.
    pub const PINNED: Place = Place {
        memory: Memory::Pinned,
        device: -1,
    };

    /// Gives the place of the program's buffers on `device`.
    pub fn on(device: i32) -> Place {
        Place {
            memory: Memory::Buffers,
            device,
        }
    }
}

/// Names an account of one [`Holders`].
#[derive(Clone, Copy)]
pub struct AccountIndex(u32);

impl AccountIndex {
    /// The account of a cached block whose allocation is not in the trace. It must not be passed to
    /// [`Holders`].
    pub const NONE: AccountIndex = AccountIndex(u32::MAX);
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Holder {
    Site(SiteIndex),
    Stack(u32),
}

/// What one stack or one site holds in one place.
struct Account {
    holder: Holder,
    place: Place,
    /// For a stack's account, the account of its site, which changes with it.
    site: Option<AccountIndex>,
    bytes: u64,
    blocks: u64,
    at_peak: u64,
    peaks: PeakCount,
    highs: Highs,
    /// The highs of the number of blocks, which show a leak that an earlier, larger block hides.
    block_highs: Highs,
    /// What the account had grown to when a context's end took its blocks.
    grown_earlier: u64,
}

/// What one site holds in one place, once the trace is read. Sizes are those that were asked for.
#[derive(Debug)]
pub struct Holding {
    pub site: Rc<Site>,
    pub place: Place,
    pub at_peak: u64,
    pub at_end: u64,
    pub blocks: u64,
    /// What the site had grown to; 0 unless it keeps growing.
    pub grown: u64,
    /// Whether the site rose to the end, but too briefly for that to be called growth.
    pub is_undecided: bool,
    /// The site's stack that grew, or else that held the most.
    pub stack: CallStack,
}

/// The accounts of one trace. Each change takes the current [`PeakCount`] of the account's place.
#[derive(Default)]
pub struct Holders {
    accounts: Vec<Account>,
    indexes: FxHashMap<(Holder, Place), AccountIndex>,
}

/// What the accounts of one site's stacks add up to.
#[derive(Clone, Default)]
struct StackSums {
    trend: Trend,
    /// The id of the stack that grew the most, or else that held the most.
    heaviest: u32,
    /// What that stack grew to, and what it held.
    weight: (u64, u64),
}

impl StackSums {
    fn add(&mut self, stack: u32, account: &Account, progress: &Progress) {
        let trend = account.trend(progress);
        self.trend.grown = self.trend.grown.saturating_add(trend.grown);
        self.trend.is_undecided |= trend.is_undecided;
        let weight = (trend.grown, account.at_peak.max(account.bytes));
        if (weight, stack) > (self.weight, self.heaviest) {
            (self.weight, self.heaviest) = (weight, stack);
        }
    }
}

impl Account {
    fn trend(&self, progress: &Progress) -> Trend {
        let mut trend = self.highs.trend(self.bytes, progress);
        let blocks = self.block_highs.trend(self.blocks, progress);
        if trend.grown == 0 && blocks.grown.min(self.blocks) >= MIN_RISING_BLOCKS {
            trend.grown = self.bytes;
        }
        trend.grown = trend.grown.max(self.grown_earlier);
        trend
    }

    /// Notes the account's bytes as those at the peak, if the place has had a new peak since the last
    /// change.
    fn catch_up(&mut self, peaks: PeakCount) {
        if self.peaks != peaks {
            (self.at_peak, self.peaks) = (self.bytes, peaks);
        }
    }
}

impl Holders {
    /// Gives the account for blocks from `stack` in `place`, and opens it if it is new.
    pub fn account(&mut self, stack: u32, site: SiteIndex, place: Place) -> AccountIndex {
        if let Some(&index) = self.indexes.get(&(Holder::Stack(stack), place)) {
            return index;
        }
        let has_room = self.accounts.len() < MAX_STACK_ACCOUNTS;
        let is_known = self.indexes.contains_key(&(Holder::Site(site), place));
        let site = if has_room || is_known { site } else { NO_STACK };
        let of_site = self.open(Holder::Site(site), place, None);
        if !has_room || site == NO_STACK {
            return of_site;
        }
        self.open(Holder::Stack(stack), place, Some(of_site))
    }

    fn open(&mut self, holder: Holder, place: Place, site: Option<AccountIndex>) -> AccountIndex {
        *self.indexes.entry((holder, place)).or_insert_with(|| {
            self.accounts.push(Account {
                holder,
                place,
                site,
                bytes: 0,
                blocks: 0,
                at_peak: 0,
                peaks: 0,
                highs: Highs::default(),
                block_highs: Highs::default(),
                grown_earlier: 0,
            });
            AccountIndex(self.accounts.len() as u32 - 1)
        })
    }

    /// Applies `change` to the account, and to its site's account if it is a stack's.
    fn change(&mut self, index: AccountIndex, peaks: PeakCount, change: impl Fn(&mut Account)) {
        let mut next = Some(index);
        while let Some(AccountIndex(index)) = next {
            let account = &mut self.accounts[index as usize];
            account.catch_up(peaks);
            change(account);
            next = account.site;
        }
    }

    /// Adds a block of `bytes`, which was allocated at the moment `now`.
    pub fn add(&mut self, index: AccountIndex, bytes: u64, peaks: PeakCount, now: Moment) {
        self.change(index, peaks, |account| {
            account.bytes += bytes;
            account.blocks += 1;
            account.highs.note_unless_slight(account.bytes, now);
            account.block_highs.note_unless_slight(account.blocks, now);
        });
    }

    /// Judges the account as if the run had ended with `progress`. Call this before a context's end takes one of
    /// its blocks, since that does not mend a leak.
    pub fn judge_now(&mut self, index: AccountIndex, peaks: PeakCount, progress: &Progress) {
        self.change(index, peaks, |account| {
            account.grown_earlier = account.trend(progress).grown
        });
    }

    /// Removes a block of `bytes` that was added earlier. `end` is the last allocation or launch.
    pub fn subtract(&mut self, index: AccountIndex, bytes: u64, peaks: PeakCount, end: Moment) {
        self.change(index, peaks, |account| {
            account.highs.note_free(account.bytes, account.blocks, end);
            account.bytes -= bytes;
            account.blocks -= 1;
        });
    }

    /// Takes `bytes` from one of the account's blocks, which stays.
    pub fn shrink(&mut self, index: AccountIndex, bytes: u64, peaks: PeakCount) {
        self.change(index, peaks, |account| account.bytes -= bytes);
    }

    /// Gives a holding for each site and place, with the growing first and then the largest. `peaks`
    /// gives each place's final count.
    pub fn finish(
        mut self,
        peaks: impl Fn(Place) -> PeakCount,
        progress: &Progress,
        stacks: &Stacks,
    ) -> Vec<Holding> {
        let mut sums = vec![StackSums::default(); self.accounts.len()];
        for account in &mut self.accounts {
            account.catch_up(peaks(account.place));
            if let (Holder::Stack(stack), Some(AccountIndex(site))) = (account.holder, account.site)
            {
                sums[site as usize].add(stack, account, progress);
            }
        }
        let mut holdings = Vec::new();
        for (account, sums) in self.accounts.iter().zip(sums) {
            let Holder::Site(site) = account.holder else {
                continue;
            };
            // Allocations with no stack come from any number of lines, so their sum has no trend.
            let whole = match site {
                NO_STACK => Trend::default(),
                _ => account.trend(progress),
            };
            let grown = whole.grown.max(sums.trend.grown);
            let holding = Holding {
                site: stacks.sites[site as usize].clone(),
                place: account.place,
                at_peak: account.at_peak,
                at_end: account.bytes,
                blocks: account.blocks,
                grown,
                is_undecided: grown == 0 && (whole.is_undecided || sums.trend.is_undecided),
                stack: CallStack::default(),
            };
            holdings.push((holding, sums.heaviest));
        }
        holdings.sort_by_key(|(holding, _)| {
            Reverse((holding.grown, holding.at_peak.max(holding.at_end)))
        });
        for (holding, stack) in holdings.iter_mut().take(SHOWN_STACKS) {
            holding.stack = stacks.call_stack(*stack);
        }
        holdings.into_iter().map(|(holding, _)| holding).collect()
    }
}
