#[cfg(loom)]
pub mod model;

use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::pools::RecordId;
use super::tree::{Tree, TreeWriter, overlap};
use super::*;
use crate::driver::Device;
use crate::driver::pointer::Location;

fn plain(range: Range<usize>) -> Entry {
    Entry::live(range, Location::on(Device(3)), Kind::Malloc)
}

/// Ranges of every scale, crowded around the boundary between two regions.
fn ranges() -> impl Strategy<Value = Range<usize>> {
    (0..27u32, any::<u32>(), 0..26u32, any::<u32>()).prop_map(|(spread, at, scale, size)| {
        let start = (1 << 32) - (1 << spread) + at as usize % (2 << spread);
        start..start + 1 + size as usize % (1 << scale)
    })
}

#[test]
fn the_tree_agrees_with_a_list() {
    static TREE: Tree = Tree::new();
    let writer = std::cell::RefCell::new(TreeWriter::new());
    let mut runner = TestRunner::new(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::with_cases(200)
    });
    let steps = prop::collection::vec((ranges(), any::<bool>()), 1..60);
    let outcome = runner.run(&steps, |steps| {
        let writer = &mut *writer.borrow_mut();
        let mut model: Vec<Range<usize>> = Vec::new();
        for (key, (range, keep)) in steps.iter().enumerate() {
            while let Some(id) = TREE.first_in(writer, range) {
                TREE.remove(writer, id);
            }
            model.retain(|other| !overlap(other, range));
            if *keep {
                TREE.insert(writer, RecordId::of_key(key), &plain(range.clone()));
                model.push(range.clone());
            }
            for address in steps
                .iter()
                .flat_map(|(r, _)| [r.start - 1, r.start, r.end - 1, r.end])
            {
                let expected = model.iter().find(|r| r.contains(&address)).cloned();
                prop_assert_eq!(TREE.read(address), Ok(expected.map(plain)));
            }
            let first = steps[0].0.start;
            let found = TREE.find(writer, first).map(|(_, entry)| entry);
            prop_assert_eq!(Ok(found), TREE.read(first));
        }
        while let Some(id) = TREE.first_in(writer, &(0..usize::MAX)) {
            TREE.remove(writer, id);
        }
        prop_assert_eq!(writer.nodes.len(), 0);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn addresses_and_devices_beyond_the_packing_are_not_recorded() {
    static TREE: Tree = Tree::new();
    let (writer, id) = (&mut TreeWriter::new(), RecordId(1));
    assert_eq!(
        TREE.insert(writer, id, &plain(1 << 56..(1 << 56) + 8)),
        None
    );
    let far = Entry::live(8..16, Location::on(Device(254)), Kind::Malloc);
    assert_eq!(TREE.insert(writer, id, &far), None);
    assert_eq!(TREE.read(usize::MAX), Ok(None));
}

pub fn buffer(range: Range<usize>) -> Buffer {
    Buffer::new(range, Location::on(Device(0)), Kind::Malloc)
}

#[test]
fn a_freed_range_is_unknown_until_it_comes_back() {
    let range = |index: usize| 0x5000_0000 + 512 * index..0x5000_0200 + 512 * index;
    let all = range(0).start..range(99).end;
    let is_ours = |(_, buffer): &(_, Buffer)| overlap(&buffer.entry.range, &all);
    let known = || writer::WRITER.lock().buffers().filter(is_ours).count();
    for count in [1, 3, 40, 3] {
        (0..count).for_each(|index| insert(&buffer(range(index))).unwrap());
        assert_eq!(known(), count);
        for range in (0..count).map(range) {
            assert_eq!(find(range.start), Some(buffer(range.clone()).entry));
            departing(range.clone(), || {});
            assert_eq!(find(range.start), None);
            assert!(matches!(claim_recorded(range.start, 0), Claimed::Unknown));
        }
        assert_eq!(known(), 0);
    }
}

#[test]
fn every_kind_and_state_survives_its_tag() {
    use Kind::*;
    for kind in [
        Pageable, Pinned, Malloc, Managed, Pooled, Graph, Vmm, Nccl, Gsan, Foreign,
    ] {
        for state in [State::Live, State::Cached, State::Freeing] {
            let entry = Entry {
                kind,
                state,
                ..plain(8..16)
            };
            assert_eq!(Entry::from_tag(8..16, entry.tag()), entry);
        }
    }
}

#[test]
fn a_second_free_is_known_by_the_driver_id_that_the_first_gave() {
    let described = |driver_id| Buffer {
        driver_id,
        ..buffer(0xb000..0xb100)
    };
    insert(&described(0)).unwrap();
    let Claimed::Won(first) = claim_recorded(0xb000, 77) else {
        panic!("a live buffer can be claimed");
    };
    assert!(claim_described(described(77)).is_none());
    first.complete();
    assert!(claim_described(described(77)).is_none());

    let unrecorded = claim_described(described(78));
    unrecorded.expect("it is another buffer").cancel();
    assert_eq!(find(0xb000), None);
}

#[test]
fn an_owners_buffer_has_a_new_id_each_time_and_hides_the_rest_of_its_block() {
    let ownership = Ownership {
        owner: OwnerId(7),
        slot: 3,
    };
    let mut ids = [0; 2];
    for id in &mut ids {
        insert(&buffer(0xd000..0xd100).owned(ownership)).unwrap();
        *id = buffer_at(0xd000).unwrap().own_id;
    }
    assert!(ids[0] != 0 && ids[0] != ids[1]);
    let whole_block = || Ok(Answer::Buffer(buffer(0xd000..0xd200)));
    assert_eq!(find_or_learn(0xd100, whole_block), Ok(None));
    assert_eq!(buffer_at(0xd000).unwrap().ownership, Some(ownership));
}
