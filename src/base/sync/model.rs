//! Lets loom run code whose locks and atomics live in statics and in shared memory.
//!
//! Loom's own types can live in neither. The types here have the standard layout, and pass each operation to
//! a loom object chosen by their address. Their own memory stays zero, so every execution starts afresh.

use std::cell::{Cell, RefCell};
use std::sync::PoisonError;

use rustc_hash::FxHashMap as Map;

use super::mutex::Guard;
use super::rank::Rank;

/// The bound on preemptions, unless `LOOM_MAX_PREEMPTIONS` gives another.
const PREEMPTIONS: usize = 2;
const WORDS: usize = 48;
const LOCKS: usize = 2;

/// Loom's objects, all made before the first thread starts, because loom takes creation for a write.
struct Objects<T> {
    all: Vec<Box<T>>,
    used: usize,
    by_address: Map<usize, usize>,
}

thread_local! {
    // The threads of one execution all run on the test's own thread.
    static ALL_WORDS: RefCell<Objects<loom::sync::atomic::AtomicU64>> = RefCell::new(Objects::new(0));
    static ALL_LOCKS: RefCell<Objects<loom::sync::Mutex<()>>> = RefCell::new(Objects::new(0));
    static IS_SWAPPED: Cell<bool> = const { Cell::new(false) };
}

impl<T: Default> Objects<T> {
    fn new(count: usize) -> Self {
        Objects {
            all: (0..count).map(|_| Box::default()).collect(),
            used: 0,
            by_address: Map::default(),
        }
    }

    fn behind<'a, O>(&mut self, owner: &'a O) -> &'a T {
        let address = std::ptr::from_ref(owner).addr();
        let index = *self.by_address.entry(address).or_insert(self.used);
        self.used = self.used.max(index + 1);
        let object = self.all.get(index);
        let object = object.expect("not in `check`, or it needs more WORDS or LOCKS");
        // SAFETY: the box lasts until the next execution, and this one's threads end before that.
        unsafe { &*std::ptr::from_ref(&**object) }
    }
}

/// Runs `model` under each schedule within the bound, and with every stale read that its orderings allow.
pub fn check(model: impl Fn() + Send + Sync + 'static) {
    // The data behind a static lock is shared by all models.
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = ONE_AT_A_TIME.lock();
    let model = std::sync::Arc::new(model);
    // Loom remembers only a word's last load, and so can miss a race that the other order shows.
    for is_swapped in [false, true] {
        IS_SWAPPED.set(is_swapped);
        let (mut builder, model) = (loom::model::Builder::new(), model.clone());
        builder.preemption_bound.get_or_insert(PREEMPTIONS);
        builder.check(move || {
            ALL_WORDS.set(Objects::new(WORDS));
            ALL_LOCKS.set(Objects::new(LOCKS));
            model();
        });
    }
}

/// Runs `first` and `second` on two threads, and gives both results.
pub fn race<A, B>(first: impl FnOnce() -> A, second: impl FnOnce() -> B) -> (A, B) {
    let (mut a, mut b) = (None, None);
    let mut here: Box<dyn FnOnce() + '_> = Box::new(|| a = Some(first()));
    let mut there: Box<dyn FnOnce() + '_> = Box::new(|| b = Some(second()));
    if IS_SWAPPED.get() {
        std::mem::swap(&mut here, &mut there);
    }
    // SAFETY: the thread is joined below, and loom never resumes it after a panic.
    let there = unsafe { std::mem::transmute::<Box<dyn FnOnce() + '_>, Box<dyn FnOnce()>>(there) };
    let thread = loom::thread::spawn(there);
    here();
    thread.join().unwrap();
    a.zip(b).unwrap()
}

#[derive(Debug)]
pub struct Mutex<T>(std::sync::Mutex<T>);

pub type MutexGuard<'a, T> = Guard<std::sync::MutexGuard<'a, T>, loom::sync::MutexGuard<'a, ()>>;

impl<T> Mutex<T> {
    pub const fn new(_: Rank, value: T) -> Self {
        Mutex(std::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.guard(self.turns().lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Some(self.guard(self.turns().try_lock().ok()?))
    }

    fn turns(&self) -> &loom::sync::Mutex<()> {
        ALL_LOCKS.with_borrow_mut(|locks| locks.behind(self))
    }

    fn guard<'a>(&'a self, _held: loom::sync::MutexGuard<'a, ()>) -> MutexGuard<'a, T> {
        let inner = self.0.try_lock();
        let inner = inner.expect("an earlier model failed with this lock");
        Guard { inner, _held }
    }
}

pub mod atomic {
    use std::sync::atomic::Ordering::{self, SeqCst};

    pub use loom::sync::atomic::fence;

    use super::ALL_WORDS;

    pub type AtomicBool = Atomic<bool>;
    pub type AtomicU32 = Atomic<u32>;
    pub type AtomicU64 = Atomic<u64>;
    pub type AtomicUsize = Atomic<usize>;

    pub trait Word: Copy {
        fn widen(self) -> u64;
        fn narrow(word: u64) -> Self;
    }

    macro_rules! words {
        ($($type:ty: $narrow:expr),*) => {$(
            impl Word for $type {
                fn widen(self) -> u64 {
                    self as u64
                }

                fn narrow(word: u64) -> Self {
                    $narrow(word)
                }
            }
        )*};
    }
    words!(bool: |w| w != 0, u32: |w| w as u32, u64: |w| w, usize: |w| w as usize);

    /// An atomic whose operations loom schedules. Its initial value must be zero.
    #[repr(transparent)]
    #[derive(Default)]
    pub struct Atomic<T>(T);

    /// Loom weakens a `SeqCst` access to `AcqRel`, but honours a `SeqCst` fence.
    fn finish_write(order: Ordering) {
        if order == SeqCst {
            fence(SeqCst);
        }
    }

    impl<T: Word> Atomic<T> {
        pub const fn new(zero: T) -> Self {
            Atomic(zero)
        }

        fn word(&self) -> &loom::sync::atomic::AtomicU64 {
            assert_eq!(self.0.widen(), 0);
            ALL_WORDS.with_borrow_mut(|words| words.behind(self))
        }

        pub fn load(&self, order: Ordering) -> T {
            T::narrow(self.word().load(order))
        }

        pub fn store(&self, value: T, order: Ordering) {
            match order {
                // Loom would let a plain store land inside another thread's read-modify-write.
                SeqCst => _ = self.word().swap(value.widen(), order),
                _ => self.word().store(value.widen(), order),
            }
            finish_write(order);
        }

        pub fn fetch_update(
            &self,
            order: Ordering,
            failure: Ordering,
            mut change: impl FnMut(T) -> Option<T>,
        ) -> Result<T, T> {
            let change = |word| change(T::narrow(word)).map(T::widen);
            let outcome = self.word().fetch_update(order, failure, change);
            outcome
                .inspect(|_| finish_write(order))
                .map(T::narrow)
                .map_err(T::narrow)
        }
    }

    impl<T> Drop for Atomic<T> {
        /// Forgets loom's object, since the next atomic at this address is another one.
        fn drop(&mut self) {
            let address = std::ptr::from_ref(self).addr();
            ALL_WORDS.with_borrow_mut(|words| words.by_address.remove(&address));
        }
    }
}
