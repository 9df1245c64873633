//! The free ranges, in a B-tree ordered by offset.
//!
//! For each child and each alignment in use, a branch records the longest *aligned* request that
//! fits below that child. First fit is then one descent. The longest hole alone would not do: a
//! search would have to visit every hole that is long enough but starts at the wrong place.

const MAX_ENTRIES: usize = if cfg!(test) { 8 } else { 32 };
/// A node's fewest entries are well under half of its most, so that the next call does not undo a split.
const MIN_ENTRIES: usize = MAX_ENTRIES / 4;
/// A split leaves room for this many more entries, or the next insertion would have to move the node.
const SPARE_ENTRIES: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hole {
    pub start: u64,
    pub end: u64,
}

impl Hole {
    fn aligned_start(self, alignment: u64) -> u64 {
        (self.start + (alignment - 1)) & !(alignment - 1)
    }

    fn room(self, alignment: u64) -> u64 {
        self.end.saturating_sub(self.aligned_start(alignment))
    }
}

/// A set of free ranges, no two of which touch.
#[derive(Debug)]
pub struct Holes {
    root: Node,
    /// The alignments asked for so far. Each has a column in every branch.
    alignments: Vec<u64>,
}

impl Holes {
    pub fn new(end: u64) -> Holes {
        Holes {
            root: Node::Leaf(vec![Hole { start: 0, end }]),
            alignments: Vec::new(),
        }
    }

    /// The size of the largest request that would fit at `alignment`.
    pub fn longest(&mut self, alignment: u64) -> u64 {
        let column = self.column(alignment);
        self.root.room(column, alignment)
    }

    /// Cuts an aligned range out of the first hole with room, and gives its start. The padding stays free.
    pub fn take(&mut self, size: u64, alignment: u64) -> Option<u64> {
        let column = self.column(alignment);
        let mut taken = None;
        self.edit(
            |branch| branch.room[column].iter().position(|&room| room >= size),
            |holes, _| {
                let index = holes.iter().position(|hole| hole.room(alignment) >= size)?;
                let hole = holes[index];
                let start = hole.aligned_start(alignment);
                cut(holes, index, start, start + size);
                taken = Some(start);
                Some(Effect::Shrank(hole))
            },
        );
        taken
    }

    /// Adds `hole`, merged with its neighbours. Gives false, with nothing changed, if it overlaps one.
    pub fn add(&mut self, hole: Hole) -> bool {
        let (mut overlaps, mut touches_next_leaf) = (false, false);
        self.edit_at(hole.start, |holes, next_leaf| {
            // Counting fetches the cache lines together; a binary search would wait for each.
            let index = holes.iter().filter(|old| old.start <= hole.start).count();
            let next_start = holes.get(index).map_or(next_leaf, |next| next.start);
            overlaps = next_start < hole.end || (index > 0 && holes[index - 1].end > hole.start);
            touches_next_leaf = !overlaps && hole.end == next_leaf;
            (!overlaps && !touches_next_leaf).then(|| Effect::Grew(merge(holes, index, hole)))
        });
        if !touches_next_leaf {
            return !overlaps;
        }
        let mut end = hole.end;
        self.edit_at(hole.end, |holes, _| {
            end = holes[0].end;
            Some(Effect::Shrank(holes.remove(0)))
        });
        self.add(Hole { end, ..hole })
    }

    /// Gives the column of `alignment`, which its first use fills in with one pass over the holes.
    fn column(&mut self, alignment: u64) -> usize {
        let known = self.alignments.iter().position(|&other| other == alignment);
        known.unwrap_or_else(|| {
            let column = self.alignments.len();
            self.alignments.push(alignment);
            self.root.add_column(column, alignment);
            column
        })
    }

    /// Edits the leaf with the last hole that starts at or before `offset`, or else the first leaf.
    fn edit_at(&mut self, offset: u64, change: impl Change) {
        let choose = |branch: &Branch| Some(branch.starts[1..].partition_point(|&s| s <= offset));
        self.edit(choose, change);
    }

    /// Descends through the children that `choose` names, changes that leaf and repairs the tree.
    fn edit(&mut self, choose: impl Choose, change: impl Change) {
        self.root
            .edit(&self.alignments, u64::MAX, choose, change, &mut None);
        if self.root.len() > MAX_ENTRIES {
            let mut branch = Branch {
                room: vec![Vec::new(); self.alignments.len()],
                ..Branch::default()
            };
            let old_root = std::mem::replace(&mut self.root, Node::Leaf(Vec::new()));
            branch.insert(0, old_root, &self.alignments);
            branch.reshape(0, &self.alignments);
            self.root = Node::Branch(branch);
        } else if let Node::Branch(branch) = &mut self.root
            && branch.children.len() == 1
        {
            self.root = branch.remove(0);
        }
    }
}

trait Choose: Fn(&Branch) -> Option<usize> {}
impl<F: Fn(&Branch) -> Option<usize>> Choose for F {}

/// A change gets a leaf and the start of the next leaf, and gives `None` if it has changed nothing.
trait Change: FnOnce(&mut Vec<Hole>, u64) -> Option<Effect> {}
impl<F: FnOnce(&mut Vec<Hole>, u64) -> Option<Effect>> Change for F {}

/// What a change did below a node. Knowing that, most repairs need not read all of a child's entries.
enum Effect {
    /// This hole is new, or has replaced holes inside it.
    Grew(Hole),
    /// This hole has lost some or all of its bytes.
    Shrank(Hole),
}

fn cut(holes: &mut Vec<Hole>, index: usize, start: u64, end: u64) {
    let hole = holes[index];
    match (hole.start < start, end < hole.end) {
        (false, false) => drop(holes.remove(index)),
        (false, true) => holes[index].start = end,
        (true, false) => holes[index].end = start,
        (true, true) => {
            holes[index].end = start;
            holes.insert(index + 1, Hole { start: end, ..hole });
        }
    }
}

/// Puts `hole` at `index`, and returns what it has become.
fn merge(holes: &mut Vec<Hole>, index: usize, hole: Hole) -> Hole {
    let joins_previous = index > 0 && holes[index - 1].end == hole.start;
    let joins_next = holes.get(index).is_some_and(|next| next.start == hole.end);
    match (joins_previous, joins_next) {
        (false, false) => holes.insert(index, hole),
        (false, true) => holes[index].start = hole.start,
        (true, false) => holes[index - 1].end = hole.end,
        (true, true) => holes[index - 1].end = holes.remove(index).end,
    }
    holes[index - usize::from(joins_previous)]
}

#[derive(Debug)]
enum Node {
    Leaf(Vec<Hole>),
    Branch(Branch),
}

impl Node {
    fn len(&self) -> usize {
        match self {
            Node::Leaf(holes) => holes.len(),
            Node::Branch(branch) => branch.children.len(),
        }
    }

    fn start(&self) -> u64 {
        match self {
            Node::Leaf(holes) => holes[0].start,
            Node::Branch(branch) => branch.starts[0],
        }
    }

    fn room(&self, column: usize, alignment: u64) -> u64 {
        match self {
            Node::Leaf(holes) => holes.iter().fold(0, |a, hole| a.max(hole.room(alignment))),
            Node::Branch(branch) => branch.room[column].iter().fold(0, |a, &room| a.max(room)),
        }
    }

    /// Leaves `effect` empty if the parent's records of this node still hold.
    fn edit(
        &mut self,
        alignments: &[u64],
        next_start: u64,
        choose: impl Choose,
        change: impl Change,
        effect: &mut Option<Effect>,
    ) {
        match self {
            Node::Leaf(holes) => *effect = change(holes, next_start),
            Node::Branch(branch) => {
                let Some(index) = choose(branch) else { return };
                let next_start = *branch.starts.get(index + 1).unwrap_or(&next_start);
                branch.children[index].edit(alignments, next_start, choose, change, effect);
                effect.take_if(|effect| !branch.repair(index, effect, alignments));
            }
        }
    }

    fn add_column(&mut self, column: usize, alignment: u64) {
        if let Node::Branch(branch) = self {
            let room = branch.children.iter_mut().map(|child| {
                child.add_column(column, alignment);
                child.room(column, alignment)
            });
            branch.room.push(room.collect());
        }
    }

    fn split_off_half(&mut self) -> Node {
        fn half<T>(entries: &mut Vec<T>) -> Vec<T> {
            let upper = entries.split_off(entries.len() / 2);
            entries.shrink_to(entries.len() + SPARE_ENTRIES);
            upper
        }
        match self {
            Node::Leaf(holes) => Node::Leaf(half(holes)),
            Node::Branch(branch) => Node::Branch(Branch {
                starts: half(&mut branch.starts),
                room: branch.room.iter_mut().map(half).collect(),
                children: half(&mut branch.children),
            }),
        }
    }

    fn append(&mut self, sibling: Node) {
        match (self, sibling) {
            (Node::Leaf(holes), Node::Leaf(more)) => holes.extend(more),
            (Node::Branch(branch), Node::Branch(more)) => {
                branch.starts.extend(more.starts);
                branch.children.extend(more.children);
                for (column, more) in branch.room.iter_mut().zip(more.room) {
                    column.extend(more);
                }
            }
            _ => unreachable!("all leaves are at one depth"),
        }
    }
}

#[derive(Debug, Default)]
struct Branch {
    /// The start of each child's first hole.
    starts: Vec<u64>,
    /// The longest request that fits, by alignment and then by child.
    room: Vec<Vec<u64>>,
    children: Vec<Node>,
}

impl Branch {
    fn insert(&mut self, index: usize, child: Node, alignments: &[u64]) {
        self.starts.insert(index, child.start());
        for (column, &alignment) in alignments.iter().enumerate() {
            self.room[column].insert(index, child.room(column, alignment));
        }
        self.children.insert(index, child);
    }

    fn remove(&mut self, index: usize) -> Node {
        self.starts.remove(index);
        for column in &mut self.room {
            column.remove(index);
        }
        self.children.remove(index)
    }

    /// Updates the records of the child at `index` after a change, and says whether this branch has changed.
    #[inline(always)]
    fn repair(&mut self, index: usize, effect: &Effect, alignments: &[u64]) -> bool {
        let (Effect::Grew(hole) | Effect::Shrank(hole)) = effect;
        let child = &self.children[index];
        if !(MIN_ENTRIES..=MAX_ENTRIES).contains(&child.len()) {
            self.reshape(index, alignments);
            return true;
        }
        let mut changed = false;
        let mut update = |old: &mut u64, new| changed |= std::mem::replace(old, new) != new;
        update(&mut self.starts[index], child.start());
        for (column, &alignment) in alignments.iter().enumerate() {
            let (record, room) = (&mut self.room[column][index], hole.room(alignment));
            match effect {
                Effect::Grew(_) => update(record, room.max(*record)),
                _ if room > 0 && room == *record => update(record, child.room(column, alignment)),
                _ => {}
            }
        }
        changed
    }

    /// Joins a child with too few entries to a sibling, and splits one with too many.
    #[cold]
    fn reshape(&mut self, mut index: usize, alignments: &[u64]) {
        let mut child = self.remove(index);
        if child.len() < MIN_ENTRIES {
            let mut sibling = self.remove(index.saturating_sub(1));
            if index > 0 {
                std::mem::swap(&mut child, &mut sibling);
                index -= 1;
            }
            child.append(sibling);
        }
        if child.len() > MAX_ENTRIES {
            self.insert(index, child.split_off_half(), alignments);
        }
        self.insert(index, child, alignments);
    }
}

#[cfg(test)]
impl Holes {
    /// Checks the shape and every record. Returns the holes in order, and the tree's height.
    pub fn audit(&self) -> (Vec<Hole>, usize) {
        fn visit(node: &Node, alignments: &[u64]) -> (Vec<Hole>, usize) {
            assert!(node.len() <= MAX_ENTRIES);
            let branch = match node {
                Node::Leaf(holes) => return (holes.clone(), 1),
                Node::Branch(branch) => branch,
            };
            let (mut all, mut heights) = (Vec::new(), Vec::new());
            for (index, child) in branch.children.iter().enumerate() {
                assert!(child.len() >= MIN_ENTRIES);
                let (holes, height) = visit(child, alignments);
                assert_eq!(branch.starts[index], holes[0].start);
                for (column, &alignment) in alignments.iter().enumerate() {
                    let longest = holes.iter().map(|hole| hole.room(alignment)).max();
                    assert_eq!(Some(branch.room[column][index]), longest);
                }
                all.extend(holes);
                heights.push(height);
            }
            heights.dedup();
            assert_eq!(heights.len(), 1);
            (all, heights[0] + 1)
        }
        visit(&self.root, &self.alignments)
    }
}
