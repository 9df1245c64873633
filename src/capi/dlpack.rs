//! The two callbacks of the Python package's DLPack capsules. They cannot be written in Python,
//! because they may run while an exception is being raised, or after the interpreter has ended.

use std::ffi::{c_char, c_int, c_void};

use crate::base::symbols::Library;

/// # Safety
/// The caller owns a reference to the Python object.
unsafe fn drop_reference(object: *mut c_void) -> Option<()> {
    // SAFETY: these are the signatures in `Python.h`, and the interpreter's lock is held as needed.
    unsafe {
        let is_running: extern "C" fn() -> c_int = Library::FIRST.function(c"Py_IsInitialized")?;
        let lock: extern "C" fn() -> c_int = Library::FIRST.function(c"PyGILState_Ensure")?;
        let unlock: extern "C" fn(c_int) = Library::FIRST.function(c"PyGILState_Release")?;
        let decrement: extern "C" fn(*mut c_void) = Library::FIRST.function(c"Py_DecRef")?;
        (is_running() != 0).then(|| {
            let state = lock();
            decrement(object);
            unlock(state);
        })
    }
}

/// The `deleter` of a DLPack tensor that a Python object keeps alive. It drops one reference.
///
/// # Safety
/// `tensor` is NULL, or the word before it is a `PyObject *` of which the caller owns a reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_dlpack_release(tensor: *mut c_void) {
    if !tensor.is_null() {
        // SAFETY: the caller's promise.
        unsafe { drop_reference(tensor.cast::<*mut c_void>().sub(1).read()) };
    }
}

/// The destructor of a Python capsule that holds such a tensor. It releases one that nobody took.
///
/// # Safety
/// `capsule` is NULL or such a capsule, and the caller holds the interpreter's lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_dlpack_drop_capsule(capsule: *mut c_void) {
    type Ask<T> = extern "C" fn(*mut c_void, *const c_char) -> T;
    // SAFETY: these are the signatures in `Python.h`, and the rest is the caller's promise.
    unsafe {
        if let Some(has_name) = Library::FIRST.function::<Ask<c_int>>(c"PyCapsule_IsValid")
            && let Some(content) = Library::FIRST.function::<Ask<*mut c_void>>(c"PyCapsule_GetPointer")
            // A consumer renames the capsule when it takes the tensor.
            && let Some(name) = [c"dltensor", c"dltensor_versioned"]
                .into_iter()
                .find(|name| has_name(capsule, name.as_ptr()) != 0)
        {
            gpumem_dlpack_release(content(capsule, name.as_ptr()));
        }
    }
}
