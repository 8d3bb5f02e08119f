//! Set cover: the fewest sets that together hold every element.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
};

/// Up to this many sets, every smallest cover is found. Each element is in six sets at most, so that is quick.
const EXACT_UP_TO: usize = 3;

pub struct SetCover {
    /// For each set, its elements.
    pub sets: Vec<Vec<u32>>,
    /// For each element, the sets that hold it.
    pub holders: Vec<Vec<u32>>,
}

pub type Cover = BTreeSet<u32>;

struct Search<'a> {
    problem: &'a SetCover,
    /// For each element, how many chosen sets hold it.
    held: Vec<u32>,
    chosen: Cover,
}

impl SetCover {
    /// Returns the smallest covers. If those are large, it returns a good cover and the covers that differ
    /// from it by one set.
    pub fn covers(&self) -> BTreeSet<Cover> {
        let mut search = Search { problem: self, held: vec![0; self.holders.len()], chosen: Cover::new() };
        let mut found = BTreeSet::new();
        for size in 1..=EXACT_UP_TO {
            search.complete(size, 0, &mut found);
            if !found.is_empty() {
                return found;
            }
        }
        search.choose_greedily();
        // With many causes, their number matters most, and listing alternatives for each would take quadratic
        // time.
        if search.chosen.len() <= 4 * EXACT_UP_TO {
            for set in search.chosen.clone() {
                search.remove(set);
                search.complete(1, 0, &mut found);
                search.add(set);
            }
        }
        found.insert(search.chosen);
        found
    }
}

impl Search<'_> {
    /// Adds every cover that takes at most `more` further sets. All elements before `from` are held.
    fn complete(&mut self, more: usize, from: usize, found: &mut BTreeSet<Cover>) {
        let Some(open) = (from..self.held.len()).find(|element| self.held[*element] == 0) else {
            found.insert(self.chosen.clone());
            return;
        };
        for set in self.problem.holders[open].iter().filter(|_| more > 0) {
            self.add(*set);
            self.complete(more - 1, open + 1, found);
            self.remove(*set);
        }
    }

    fn choose_greedily(&mut self) {
        // On a tie the smaller set wins, because it assumes less.
        let entry = |search: &Self, set: u32| (search.gain(set), Reverse(search.elements(set).len()), set);
        let mut queue: BinaryHeap<_> =
            (0..self.problem.sets.len() as u32).map(|set| entry(self, set)).collect();
        while let Some(stale @ (_, _, set)) = queue.pop() {
            match entry(self, set) {
                (0, _, _) => {}
                fresh if fresh == stale => self.add(set),
                fresh => queue.push(fresh),
            }
        }
        for set in self.chosen.clone() {
            if self.elements(set).iter().all(|element| self.held[*element as usize] > 1) {
                self.remove(set);
            }
        }
    }

    fn gain(&self, set: u32) -> usize {
        self.elements(set).iter().filter(|element| self.held[**element as usize] == 0).count()
    }

    fn elements(&self, set: u32) -> &[u32] {
        &self.problem.sets[set as usize]
    }

    fn add(&mut self, set: u32) {
        self.chosen.insert(set);
        self.problem.sets[set as usize].iter().for_each(|element| self.held[*element as usize] += 1);
    }

    fn remove(&mut self, set: u32) {
        self.chosen.remove(&set);
        self.problem.sets[set as usize].iter().for_each(|element| self.held[*element as usize] -= 1);
    }
}
