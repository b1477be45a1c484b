//! A map for ids that the core gives out itself. With a million entries a tree's look-ups are most of a task's cost.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hash, Hasher};

/// Its order means nothing, but is the same in every run.
pub(crate) type ById<Id, T> = HashMap<Id, T, BuildHasherDefault<IdHasher>>;

/// Unlike a tree, it would keep the room of the longest queue that it has ever held.
pub(crate) fn shrink_if_sparse<Id: Eq + Hash, T>(map: &mut ById<Id, T>) {
    if map.capacity() > map.len().max(64) * 8 {
        map.shrink_to(map.len() * 2);
    }
}

#[derive(Default)]
pub(crate) struct IdHasher(u64);

impl Hasher for IdHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_u64((*byte).into()));
    }

    fn write_u64(&mut self, id: u64) {
        // Folded, as the ids of guests may differ only in their high bits.
        let product = u128::from(self.0 ^ id) * 0x9e37_79b9_7f4a_7c15;
        self.0 = product as u64 ^ (product >> 64) as u64;
    }

    fn write_i64(&mut self, id: i64) {
        self.write_u64(id.cast_unsigned());
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
