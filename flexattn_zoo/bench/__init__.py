"""The benchmarks behind `flexattn-zoo bench`: suites, their rows, and targets read from those."""
