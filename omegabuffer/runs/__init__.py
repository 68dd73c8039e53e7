"""Run directories, as `train`, `stream` and the benchmarks write them, and statistics over their seeds.

A run directory contains `settings.json` and one results table: `episodes.csv` for an agent, or `scores.csv`
for a stream. An agent's may also contain `checkpoint.pt`, `policy.pt` and `buffer.json`.
"""
