"""How callbacks' hooks are called, and what they are given."""
