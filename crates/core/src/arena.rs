//! Jobs that run here and jobs of cluster queues compete for different room, so each kind has its own line.

use std::ops::{Index, IndexMut};

use qyard_model::QueueId;

use crate::Core;
use crate::ready::Gate;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arena {
    Local,
    Cluster,
}

impl Arena {
    pub(crate) const BOTH: [Self; 2] = [Self::Local, Self::Cluster];
}

#[derive(Default)]
pub(crate) struct PerArena<T>([T; 2]);

impl<T> Index<Arena> for PerArena<T> {
    type Output = T;

    fn index(&self, arena: Arena) -> &T {
        &self.0[arena as usize]
    }
}

impl<T> IndexMut<Arena> for PerArena<T> {
    fn index_mut(&mut self, arena: Arena) -> &mut T {
        &mut self.0[arena as usize]
    }
}

impl Core {
    pub(crate) fn arena(&self, queue: QueueId) -> Arena {
        let is_spread = self.config.queues.get(&queue).is_some_and(|queue| queue.spread.is_some());
        if is_spread { Arena::Cluster } else { Arena::Local }
    }

    pub(crate) fn open(&mut self, gate: &Gate) {
        Arena::BOTH.into_iter().for_each(|arena| self.ready[arena].open(gate.clone()));
    }
}
