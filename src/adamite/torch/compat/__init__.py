"""Everything that rests on more of torch than its public API."""
