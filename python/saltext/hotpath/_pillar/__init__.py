"""The pillar part: a master compiles a pillar without repeating work that is the same for every minion."""
