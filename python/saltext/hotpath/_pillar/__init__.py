"""The pillar part: a master does only once the work that is the same for every minion's pillar."""
