"""Local and object storage: storage systems, locations, atomic outputs, scratch space, memory maps and prefetching."""
