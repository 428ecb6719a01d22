"""One ordering and prefetching core, and the feeds built on it."""
