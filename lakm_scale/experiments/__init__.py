"""The paper's experiments, the demo, and tools that corrupt and evaluate clusterings."""
