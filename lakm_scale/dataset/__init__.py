"""An input as partitions of rows, and the passes that sample it, compute its quantiles and write its labels."""
