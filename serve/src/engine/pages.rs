//! Who holds each page of the cache, and which prefixes the full ones hold.
//!
//! A full page is known by its tokens and by the page before it. It stays known after its last user
//! has gone, until its room is needed.

use std::collections::{BTreeMap, HashMap};

use tensorweld::models::decoder::PAGE;

/// The stamp of the page before, or zero, and a page's own tokens. Stamps are never used again, so
/// equal keys mean equal prefixes.
type Key = (u64, [u32; PAGE]);

#[derive(Clone, Default)]
struct Page {
    users: usize,
    key: Option<Key>,
    stamp: u64,
    released: u64,
}

/// One sequence's pages, in order.
#[derive(Default)]
pub struct Table {
    pub pages: Vec<usize>,
    /// How many of them have been offered to others, and the stamp by which the last one is known.
    published: (usize, u64),
}

pub struct Pages {
    pages: Vec<Page>,
    blank: Vec<usize>,
    known: HashMap<Key, usize>,
    /// The known pages that have no user, by when they were released.
    idle: BTreeMap<u64, usize>,
    clock: u64,
    shares: bool,
}

impl Pages {
    pub fn new(count: usize, shares: bool) -> Pages {
        let (pages, blank) = (vec![Page::default(); count], (0..count).rev().collect());
        Pages { pages, blank, known: HashMap::new(), idle: BTreeMap::new(), clock: 0, shares }
    }

    pub fn used(&self) -> usize {
        self.pages.len() - self.available()
    }

    fn available(&self) -> usize {
        self.blank.len() + self.idle.len()
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Pages for all of `tokens`, and how many of those they hold already, unless fewer than `spare`
    /// would be left. The last token is never among those, since its logits are needed.
    pub fn open(&mut self, tokens: &[u32], spare: usize) -> Option<(Table, usize)> {
        let mut table = Table::default();
        for own in tokens[..tokens.len() - 1].as_chunks().0 {
            let Some(&page) = self.known.get(&(table.published.1, *own)) else { break };
            table.pages.push(page);
            table.published = (table.pages.len(), self.pages[page].stamp);
        }
        let in_use = table.pages.iter().filter(|&&page| self.pages[page].users > 0).count();
        if tokens.len().div_ceil(PAGE) - in_use + spare > self.available() {
            return None;
        }
        for &page in &table.pages {
            self.pages[page].users += 1;
            self.idle.remove(&self.pages[page].released);
        }
        let filled = table.pages.len() * PAGE;
        self.grow(&mut table, tokens.len()).then_some((table, filled))
    }

    /// Gives `table` room for this many positions, if there is any.
    pub fn grow(&mut self, table: &mut Table, positions: usize) -> bool {
        while table.pages.len() * PAGE < positions {
            let Some(page) = self.blank.pop().or_else(|| Some(self.idle.pop_first()?.1)) else {
                return false;
            };
            let old =
                std::mem::replace(&mut self.pages[page], Page { users: 1, ..Page::default() });
            old.key.and_then(|key| self.known.remove(&key));
            table.pages.push(page);
        }
        true
    }

    /// Offers the pages that `tokens` fill to later sequences.
    pub fn publish(&mut self, table: &mut Table, tokens: &[u32]) {
        if !self.shares {
            return;
        }
        for own in tokens.as_chunks().0.iter().skip(table.published.0) {
            let (key, page) = ((table.published.1, *own), table.pages[table.published.0]);
            // Another sequence may have computed the same meanwhile.
            let first = *self.known.entry(key).or_insert(page);
            if first == page {
                (self.pages[page].key, self.pages[page].stamp) = (Some(key), self.tick());
            }
            table.published = (table.published.0 + 1, self.pages[first].stamp);
        }
    }

    pub fn close(&mut self, table: Table) {
        // The last is reused first, since a page is of no use without those before it.
        for number in table.pages.into_iter().rev() {
            let now = self.tick();
            let page = &mut self.pages[number];
            page.users -= 1;
            match (page.users, page.key) {
                (1.., _) => {}
                (0, None) => self.blank.push(number),
                (0, Some(_)) => {
                    page.released = now;
                    self.idle.insert(now, number);
                }
            }
        }
    }
}
