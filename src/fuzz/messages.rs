//! The socket's requests, sent to this process's own service, and its replies, sent to this
//! process's importer by a listener that relays the service and changes what it says.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use super::exporter::*;
use super::runner::{Damage, Fuzzer};
use crate::capi::native::status::GPUMEM_ERR_INTERNAL;
use crate::ipc::import;
use proptest::prelude::*;
use rustix::net::{accept, bind, listen};
use rustix::rand::{GetRandomFlags, getrandom};

const SUBSCRIBE: u8 = 1;
const FETCH: u8 = 2;
const DESCRIBE: u8 = 3;
const REQUEST_SIZE: usize = 80;
const REPLY_SIZE: usize = 152;
/// These bytes are the outcome, and a segment's id and size.
const REPLY_HEADER: usize = 24;
const GRANTED: u8 = 1;

fn request(operation: u8, exported: &Exported) -> Vec<u8> {
    let mut header = [0; HANDLE_IN_REQUEST];
    header[0] = operation;
    [&header[..], &exported.handle].concat()
}

#[test]
#[ignore = "needs a process of its own and the simulator: `make test-rust`"]
fn the_service_grants_nothing_without_the_whole_handle() {
    let fuzzer = Fuzzer::new();
    let exported = Exported::new(&fuzzer);
    let serves = || exported.ask(&request(FETCH, &exported), None).1.is_some();
    let unwanted = File::open("/dev/null").unwrap();
    assert!(serves());
    let descriptors = open_descriptors();
    let requests = (
        SUBSCRIBE..=DESCRIBE,
        Damage::several(0..REQUEST_SIZE),
        any::<bool>(),
    );
    fuzzer.run(requests, |(operation, damage, with_descriptor)| {
        let original = request(operation, &exported);
        let sent = Damage::apply(&damage, &original);
        let (reply, fd) = exported.ask(&sent, with_descriptor.then(|| unwanted.as_fd()));
        let length = if sent.len() == REQUEST_SIZE {
            REPLY_SIZE
        } else {
            0
        };
        prop_assert_eq!(reply.len(), length);
        let granted = reply.first() == Some(&GRANTED);
        if sent == original {
            prop_assert!(granted && fd.is_some() == (operation != DESCRIBE));
        } else if !exported.is_named_by(sent.get(HANDLE_IN_REQUEST..).unwrap_or_default()) {
            prop_assert!(!granted && fd.is_none());
        }
        Ok(())
    });
    assert!(serves());
    eventually("no descriptor leaks", || open_descriptors() <= descriptors);
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Descriptor {
    Kept,
    Dropped,
    Replaced,
}

/// What happens to the reply to one operation.
#[derive(Debug, Clone)]
struct Fault {
    operation: u8,
    damage: Vec<Damage>,
    descriptor: Descriptor,
}

fn faults() -> impl Strategy<Value = Fault> {
    use Descriptor::*;
    let descriptor = prop::sample::select(&[Kept, Kept, Kept, Dropped, Replaced][..]);
    let operation = prop::sample::select(&[SUBSCRIBE, FETCH, FETCH][..]);
    let damage =
        prop_oneof![3 => Damage::several(0..REPLY_HEADER), 1 => Damage::several(0..REPLY_SIZE)];
    (operation, damage, descriptor).prop_map(|(operation, damage, descriptor)| Fault {
        operation,
        damage,
        descriptor,
    })
}

/// Answers the requests on each connection, until one that says nothing.
fn relay(listener: &OwnedFd, exported: &Exported, fault: &Fault) {
    let mut subscriptions = Vec::new();
    loop {
        let client = accept(listener).unwrap();
        let mut asked = receive_message(&client).0;
        if asked.is_empty() {
            return;
        }
        while let Some(&operation) = asked.first() {
            asked[HANDLE_IN_REQUEST..].copy_from_slice(&exported.handle);
            let (mut reply, mut fd) = exported.ask(&asked, None);
            if operation == fault.operation {
                reply = Damage::apply(&fault.damage, &reply);
                fd = match fault.descriptor {
                    Descriptor::Kept => fd,
                    Descriptor::Dropped => None,
                    Descriptor::Replaced => Some(File::open("/dev/null").unwrap().into()),
                };
            }
            send_message(&client, &reply, fd.as_ref().map(AsFd::as_fd));
            if operation == SUBSCRIBE {
                subscriptions.push(client);
                break;
            }
            asked = receive_message(&client).0;
        }
    }
}

fn visit_through_relay(exported: &Exported, fault: &Fault) -> Result<usize, i32> {
    let mut handle = exported.handle;
    getrandom(&mut handle[EXPORTER_ID], GetRandomFlags::empty()).unwrap();
    let listener = new_socket();
    bind(&listener, &address_of(&handle)).unwrap();
    listen(&listener, 4).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| relay(&listener, exported, fault));
        let outcome = visit(handle);
        rustix::net::connect(new_socket(), &address_of(&handle)).unwrap();
        outcome.map(|mapped| mapped.len())
    })
}

#[test]
#[ignore = "needs a process of its own and the simulator: `make test-rust`"]
fn a_changed_reply_maps_the_whole_buffer_or_nothing() {
    let fuzzer = Fuzzer::new();
    let exported = Exported::new(&fuzzer);
    let whole = Ok(exported.buffer.len());
    let none = Fault {
        operation: FETCH,
        damage: Vec::new(),
        descriptor: Descriptor::Kept,
    };
    let is_unmapped = || {
        import::trim();
        import::counts().idle + import::counts().in_use == 0
    };
    assert_eq!(visit_through_relay(&exported, &none), whole);
    eventually("the mapping ends", is_unmapped);
    let descriptors = open_descriptors();
    fuzzer.run(faults(), |fault| {
        let outcome = visit_through_relay(&exported, &fault);
        prop_assert_ne!(outcome, Err(GPUMEM_ERR_INTERNAL));
        if fault.descriptor != Descriptor::Kept {
            prop_assert!(outcome.is_err());
        } else if fault.damage.is_empty() || outcome.is_ok() {
            prop_assert_eq!(outcome, whole);
        }
        Ok(())
    });
    assert_eq!(visit_through_relay(&exported, &none), whole);
    eventually("no mapping leaks", is_unmapped);
    eventually("no descriptor leaks", || open_descriptors() <= descriptors);
}
