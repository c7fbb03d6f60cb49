"""Set-up scripts, the benchmark, and the code that it shares with the tests."""
