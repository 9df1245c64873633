//! A buddy tree over a power-of-two range of offsets.

#[derive(Debug)]
pub struct Buddy {
    root: Node,
    size: usize,
}

#[derive(Debug, PartialEq)]
enum Node {
    Free,
    Taken,
    Split {
        largest_free: usize,
        halves: Box<[Node; 2]>,
    },
}

impl Buddy {
    pub fn new(size: usize) -> Buddy {
        assert!(size.is_power_of_two());
        Buddy {
            root: Node::Free,
            size,
        }
    }

    pub fn largest_free(&self) -> usize {
        self.root.largest_free(self.size)
    }

    /// Takes a block of `size` rounded up to a power of two, and gives its offset, which is aligned to that.
    pub fn take(&mut self, size: usize) -> Option<usize> {
        let block = size.checked_next_power_of_two()?;
        (block <= self.largest_free()).then(|| self.root.take(self.size, block))
    }

    pub fn give_back(&mut self, offset: usize) {
        self.root.give_back(self.size, offset);
    }
}

impl Node {
    fn largest_free(&self, size: usize) -> usize {
        match self {
            Node::Free => size,
            Node::Taken => 0,
            Node::Split { largest_free, .. } => *largest_free,
        }
    }

    fn take(&mut self, size: usize, block: usize) -> usize {
        if size == block {
            *self = Node::Taken;
            return 0;
        }
        let half = size / 2;
        let mut halves = self.take_halves();
        let [left, right] = halves.each_ref().map(|node| node.largest_free(half));
        // The tighter half that fits keeps large blocks whole; a tie goes to the lower address.
        let side = usize::from(left < block || (block..left).contains(&right));
        let offset = side * half + halves[side].take(half, block);
        *self = Node::joining(halves, half);
        offset
    }

    fn give_back(&mut self, size: usize, offset: usize) {
        if !matches!(self, Node::Split { .. }) {
            *self = Node::Free;
            return;
        }
        let half = size / 2;
        let mut halves = self.take_halves();
        halves[offset / half].give_back(half, offset % half);
        *self = Node::joining(halves, half);
    }

    fn take_halves(&mut self) -> Box<[Node; 2]> {
        match std::mem::replace(self, Node::Taken) {
            Node::Split { halves, .. } => halves,
            _ => Box::new([Node::Free, Node::Free]),
        }
    }

    fn joining(halves: Box<[Node; 2]>, half: usize) -> Node {
        match &*halves {
            [Node::Free, Node::Free] => Node::Free,
            [left, right] => Node::Split {
                largest_free: left.largest_free(half).max(right.largest_free(half)),
                halves,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SIZE: usize = 64;

    #[test]
    fn a_small_block_goes_to_the_tighter_half() {
        let mut tree = Buddy::new(SIZE);
        assert_eq!([32, 16].map(|size| tree.take(size)), [Some(0), Some(32)]);
        tree.give_back(0);
        assert_eq!([1, 32].map(|size| tree.take(size)), [Some(48), Some(0)]);
    }

    #[test]
    fn sizes_beyond_the_tree_do_not_wrap() {
        let mut tree = Buddy::new(SIZE);
        assert_eq!([65, usize::MAX].map(|size| tree.take(size)), [None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]

        #[test]
        fn agrees_with_a_bitmap(steps in prop::collection::vec((any::<bool>(), 1..20usize), 0..100)) {
            let mut tree = Buddy::new(SIZE);
            let mut used = [false; SIZE];
            let mut live: Vec<(usize, usize)> = Vec::new();
            for (frees, number) in steps {
                if frees && !live.is_empty() {
                    let (offset, block) = live.swap_remove(number % live.len());
                    tree.give_back(offset);
                    used[offset..offset + block].fill(false);
                    continue;
                }
                let block = number.next_power_of_two();
                let fits = used.chunks(block).any(|chunk| !chunk.contains(&true));
                let taken = tree.take(number);
                prop_assert_eq!(taken.is_some(), fits);
                if let Some(offset) = taken {
                    prop_assert_eq!(offset % block, 0);
                    prop_assert!(!used[offset..offset + block].contains(&true));
                    used[offset..offset + block].fill(true);
                    live.push((offset, block));
                }
            }
            live.into_iter().for_each(|(offset, _)| tree.give_back(offset));
            prop_assert_eq!(tree.root, Node::Free);
        }
    }
}
