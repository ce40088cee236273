//! Reference counts of commits, which show what an update drops without a walk of the history. No
//! I/O.
//!
//! A commit's count is its number of reachable children, plus one if any ref points to it. The
//! commit is reachable while its count is above zero. Nearly every count is one, so only the others
//! are stored: those of branch points, of tagged commits, and of dropped commits that are not yet
//! pruned.
//!
//! The counts decide only when to prune. A walk from the refs decides what is kept.

use std::collections::HashMap;
use std::fmt::Write;

use git2::Oid;

use crate::git::Result;
use crate::git::spec::digest;

const HEADER: &str = "hotpath-git-refcounts 1\n";

#[derive(Debug, Default)]
pub struct RefCounts(HashMap<Oid, u32>);

impl RefCounts {
    /// Counts a new tip. `is_counted` says whether the stored counts already cover a commit.
    pub fn add_tip(
        &mut self,
        tip: Oid,
        is_counted: impl Fn(Oid) -> bool,
        mut parents: impl FnMut(Oid) -> Result<Vec<Oid>>,
    ) -> Result<()> {
        let mut pending = vec![tip];
        while let Some(id) = pending.pop() {
            let count = self.0.entry(id).or_insert_with(|| is_counted(id).into());
            *count = count.saturating_add(1);
            if *count == 1 {
                pending.extend(parents(id)?);
            }
        }
        Ok(())
    }

    /// Stops counting a tip, and returns the commits that this leaves unreachable.
    pub fn remove_tip(
        &mut self,
        tip: Oid,
        mut parents: impl FnMut(Oid) -> Result<Vec<Oid>>,
    ) -> Result<Vec<Oid>> {
        let (mut pending, mut dropped) = (vec![tip], Vec::new());
        while let Some(id) = pending.pop() {
            let count = self.0.entry(id).or_insert(1);
            if *count == 1 {
                dropped.push(id);
                pending.extend(parents(id)?);
            }
            *count = count.saturating_sub(1);
        }
        Ok(dropped)
    }

    pub fn encode(&self) -> String {
        let mut text = HEADER.to_owned();
        for (id, count) in self.0.iter().filter(|&(_, &count)| count != 1) {
            let _ = writeln!(text, "{id} {count}");
        }
        digest::append_checksum(&text)
    }

    /// Returns `None` if the text is damaged or of another version.
    pub fn decode(text: &str) -> Option<Self> {
        let entry = |line: &str| {
            let (id, count) = line.split_once(' ')?;
            Some((id.parse().ok()?, count.parse().ok()?))
        };
        let lines = digest::strip_checksum(text)?.strip_prefix(HEADER)?.lines();
        lines.map(entry).collect::<Option<_>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    type Graph = HashMap<Oid, Vec<Oid>>;

    fn id(number: usize) -> Oid {
        format!("{:040x}", number + 1).parse().unwrap()
    }

    fn reachable(graph: &Graph, tips: &HashSet<Oid>) -> HashSet<Oid> {
        let (mut pending, mut seen): (Vec<_>, _) = (tips.iter().copied().collect(), tips.clone());
        while let Some(id) = pending.pop() {
            pending.extend(graph[&id].iter().filter(|&&parent| seen.insert(parent)));
        }
        seen
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn exactly_what_a_full_walk_would_drop_is_dropped_and_nothing_else_is_read(
            parents in prop::collection::vec(prop::collection::vec(any::<Index>(), 0..3), 1..30),
            updates in prop::collection::vec(prop::collection::vec(any::<Index>(), 0..4), 1..12),
        ) {
            let older = |number, picks: &[Index]| {
                picks.iter().filter(|_| number > 0).map(|pick| id(pick.index(number))).collect()
            };
            let numbered = parents.iter().enumerate();
            let graph: Graph = numbered.map(|(n, picks)| (id(n), older(n, picks))).collect();
            let mut stored = RefCounts::default().encode();
            let (mut old_tips, mut held) = (HashSet::new(), HashSet::new());
            for picks in updates {
                let tips: HashSet<_> = picks.iter().map(|pick| id(pick.index(graph.len()))).collect();
                let (was, is) = (reachable(&graph, &old_tips), reachable(&graph, &tips));
                let mut counts = RefCounts::decode(&stored).unwrap();
                let (mut dropped, mut reads) = (HashSet::new(), 0);
                let mut read = |id| {
                    reads += 1;
                    Ok(graph[&id].clone())
                };
                for &tip in tips.difference(&old_tips) {
                    counts.add_tip(tip, |id| held.contains(&id), &mut read).unwrap();
                }
                for &tip in old_tips.difference(&tips) {
                    dropped.extend(counts.remove_tip(tip, &mut read).unwrap());
                }
                prop_assert_eq!(dropped, &was - &is);
                prop_assert_eq!(reads, was.symmetric_difference(&is).count());
                held.extend(is);
                (stored, old_tips) = (counts.encode(), tips);
            }
        }

        #[test]
        fn any_text_is_read_or_refused(body in "([0-9a-fé]{0,41} ?-?[0-9]{0,11}\n?){0,3}") {
            let without_checksum = format!("{HEADER}{body}");
            RefCounts::decode(&digest::append_checksum(&without_checksum));
            prop_assert!(RefCounts::decode(&without_checksum).is_none());
        }
    }
}
