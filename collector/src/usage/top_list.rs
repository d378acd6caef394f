//! Finds the first few of very many items without holding them all.

use std::cmp::Ordering;

pub(super) struct TopList<T, Order> {
    items: Vec<T>,
    count: usize,
    order: Order,
    /// Whether `items[count]` is known not to be among the first, so that any item after it can be
    /// refused with one comparison.
    has_cutoff: bool,
    offered: usize,
}

impl<T: Copy, Order: Fn(&T, &T) -> Ordering> TopList<T, Order> {
    pub(super) fn new(count: usize, order: Order) -> Self {
        Self { items: Vec::new(), count, order, has_cutoff: false, offered: 0 }
    }

    pub(super) fn offer(&mut self, item: &T) {
        self.offered += 1;
        if self.has_cutoff && (self.order)(item, &self.items[self.count]).is_ge() {
            return;
        }
        self.items.push(*item);
        // Pruning only when the list has doubled keeps the cost for each item constant.
        if self.items.len() / 2 > self.count {
            self.items.select_nth_unstable_by(self.count, &self.order);
            self.items.truncate(self.count + 1);
            self.has_cutoff = true;
        }
    }

    /// How many items have been offered, whether or not they were kept.
    pub(super) fn offered(&self) -> usize {
        self.offered
    }

    pub(super) fn into_sorted(mut self) -> Vec<T> {
        self.items.sort_unstable_by(&self.order);
        self.items.truncate(self.count);
        self.items
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_list_is_the_start_of_all_the_items_in_order(mut items: Vec<u8>, count in 0..40_usize) {
            let mut list = TopList::new(count, u8::cmp);
            for item in &items {
                list.offer(item);
                prop_assert!(list.items.len() <= 2 * count + 1);
            }
            prop_assert_eq!(list.offered(), items.len());
            items.sort();
            items.truncate(count);
            prop_assert_eq!(list.into_sorted(), items);
        }
    }
}
