//! One intercepted call: its typed arguments, and the way on to the driver.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Acquire};

use crate::base::error::Error;
use crate::driver::api::Out;
use crate::driver::loader::Unobserved;
use crate::driver::{StreamRef, sys};
use crate::lifecycle::pressure::{self, Request};
use crate::lifecycle::readings;
use crate::order::frees;

/// The arguments of an entry point, as `driver::api` declares them.
pub trait Arguments: Copy {
    /// # Safety
    /// `function` is a C function with these parameters, and the arguments are valid for it.
    unsafe fn pass_to(self, function: usize) -> i32;

    /// Gives the address of a C function that has these parameters and passes them to `R`.
    fn function<R: Receiver<Self>>() -> usize;
}

/// The code that takes one entry point's calls, with their arguments as a tuple.
pub trait Receiver<A> {
    fn receive(arguments: A) -> i32;
}

macro_rules! tuples {
    () => { tuples!(@one); };
    ($first:ident $($rest:ident)*) => { tuples!(@one $first $($rest)*); tuples!($($rest)*); };
    (@one $($name:ident)*) => {
        #[allow(non_snake_case)]
        impl<$($name: Copy),*> Arguments for ($($name,)*) {
            #[inline(always)]
            unsafe fn pass_to(self, function: usize) -> i32 {
                let ($($name,)*) = self;
                // SAFETY: the caller's promise.
                unsafe { std::mem::transmute::<usize, extern "C" fn($($name),*) -> i32>(function)($($name),*) }
            }

            fn function<R: Receiver<Self>>() -> usize {
                extern "C" fn receive<R: Receiver<($($name,)*)>, $($name),*>($($name: $name),*) -> i32 {
                    R::receive(($($name,)*))
                }
                receive::<R, $($name),*> as *const () as usize
            }
        }
    };
}
tuples!(A B C D E F G H I J K);

/// One call of the program's while it is being handled. A handler forwards it, or gives its own code.
pub struct Call<A> {
    pub arguments: A,
    /// Whether stream 0 means this thread's own default stream, and not the legacy one.
    pub is_per_thread: bool,
    /// Holds the address of the driver's own pointer to this function.
    pub driver_slot: &'static AtomicUsize,
    pub unobserved: Unobserved,
    /// The code of the last forwarded call, which is returned if the handler then panics.
    pub outcome: Cell<Option<i32>>,
}

impl<A: Arguments> Call<A> {
    /// Calls the driver with `arguments`, through whatever a profiler has put in the driver's slot.
    #[inline(always)]
    pub fn forward_with(&self, arguments: A) -> i32 {
        // SAFETY: the slot is the driver's for this entry point, and was set before the handler
        // could be reached. Only a handler has the program's pointers to build arguments from.
        let code = self.unobserved.during(|| unsafe {
            arguments.pass_to((self.driver_slot.load(Acquire) as *const usize).read_volatile())
        });
        self.outcome.set(Some(code));
        code
    }

    /// Calls the driver with the program's own arguments, and gives its code.
    #[inline]
    pub fn forward(&self) -> i32 {
        self.forward_with(self.arguments)
    }

    /// As [`Self::forward`], with any code but success as the error.
    #[inline(always)]
    pub fn try_forward(&self) -> Result<(), i32> {
        result_of(self.forward())
    }

    /// Gives what the driver's last call wrote to `place`, or `None` if that call failed. `place` must be an
    /// argument that a successful call always writes.
    #[inline(always)]
    pub fn written<T>(&self, place: Out<T>) -> Option<T> {
        match self.outcome.get() {
            // SAFETY: a call that succeeds has written its results, and this one is still being handled.
            Some(sys::CUDA_SUCCESS) => unsafe { place.read() },
            _ => None,
        }
    }

    /// Forwards the call, and runs `then` if it succeeds.
    #[inline(always)]
    pub fn forward_then(&self, then: impl FnOnce()) -> i32 {
        code_of(self.try_forward().map(|()| then()))
    }

    /// Forwards a call in which the driver may wait for the GPU, and hold up other threads meanwhile.
    pub fn forward_waiting(&self) -> i32 {
        frees::admit(|| self.forward())
    }

    /// As [`Self::forward_waiting`], for a call that takes device memory too.
    pub fn forward_making_room(&self) -> i32 {
        making_room(Request::default(), || {
            self.measured(|| self.forward_waiting())
        })
    }

    /// Runs `forward`, and has a trace record what the driver takes or returns for itself meanwhile.
    #[inline]
    pub fn measured(&self, forward: impl FnOnce() -> i32) -> i32 {
        readings::measure(std::ptr::from_ref(self.driver_slot).addr(), forward)
    }

    /// Forwards a call that creates something, and on success passes what it wrote to `place` on to `then`.
    /// If the device is full, the caches give way and the call is repeated.
    #[inline(always)]
    pub fn creating<T>(&self, place: Out<T>, then: impl FnOnce(T)) -> i32 {
        self.allocating(Request::default(), place, then)
    }

    /// As [`Self::creating`], for a call that names a size.
    #[inline(always)]
    pub fn allocating<T>(&self, request: Request, place: Out<T>, then: impl FnOnce(T)) -> i32 {
        let code = making_room(request, || self.forward());
        if let Some(created) = self.written(place) {
            then(created);
        }
        code
    }

    /// Forwards an allocation with other `arguments`, and gives the address that it wrote to `place`.
    #[inline(always)]
    pub fn create(&self, place: Out<usize>, arguments: A) -> Option<usize> {
        self.forward_with(arguments);
        self.written(place)
    }

    /// Answers an allocation with the address from `serve`, or gives `None` for the driver to answer.
    #[inline(always)]
    pub fn answer(&self, place: Out<usize>, serve: impl FnOnce() -> Option<usize>) -> Option<i32> {
        if place.is_null() {
            return None;
        }
        let address = serve()?;
        // SAFETY: the call is still being handled.
        unsafe { place.write(address) };
        Some(sys::CUDA_SUCCESS)
    }

    /// Gives `stream`, with stream 0 replaced by the default stream that it stands for in this call.
    pub fn resolve(&self, stream: StreamRef) -> StreamRef {
        StreamRef(match stream.0 {
            0 if self.is_per_thread => sys::CU_STREAM_PER_THREAD,
            0 => sys::CU_STREAM_LEGACY,
            handle => handle,
        })
    }
}

#[inline(always)]
pub fn result_of(code: i32) -> Result<(), i32> {
    match code {
        sys::CUDA_SUCCESS => Ok(()),
        code => Err(code),
    }
}

#[inline(always)]
pub fn code_of(result: Result<(), i32>) -> i32 {
    result.err().unwrap_or(sys::CUDA_SUCCESS)
}

/// Runs `forward`, and again after the caches have given way if the device was full.
#[inline(always)]
pub fn making_room(request: Request, forward: impl Fn() -> i32) -> i32 {
    match forward() {
        sys::CUDA_ERROR_OUT_OF_MEMORY => retry_with_room(request, &forward),
        code => code,
    }
}

#[cold]
fn retry_with_room(request: Request, forward: &dyn Fn() -> i32) -> i32 {
    let attempt = || match forward() {
        code @ sys::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::Driver { call: "", code }),
        // The first failure spoiled the capture, and is the one that the program should see.
        sys::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => Ok(sys::CUDA_ERROR_OUT_OF_MEMORY),
        code => Ok(code),
    };
    pressure::retry_with_room(request, attempt).unwrap_or(sys::CUDA_ERROR_OUT_OF_MEMORY)
}
