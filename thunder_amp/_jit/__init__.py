"""The compiled function: its options, its cache of traces, and what runs on each call."""
